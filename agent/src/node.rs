//! The agent's own Node.

use std::{pin::pin, sync::Arc};

use anyhow::{Result, bail};
use berth_api::{
    names::{INVENTORY_ANNOTATION, REQUESTS_ANNOTATION},
    report::describe,
};
use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

use crate::{
    agent::{Agent, patiently},
    publish::conditions,
    view::Node,
};

pub async fn follow(agent: Arc<Agent>) -> Result<()> {
    let config = watcher::Config::default().fields(&format!("metadata.name={}", agent.arguments.node_name));
    let mut nodes =
        pin!(watcher(Api::<core::Node>::all(agent.client.clone()), config).default_backoff().applied_objects());
    while let Some(node) = nodes.next().await {
        match node {
            Ok(node) => agent.edit_view(|view| view.node = Some(digest(node))),
            Err(error) => tracing::warn!(error = describe(&error), "cannot watch the Node"),
        }
    }
    bail!("the watch of the Node ended")
}

fn digest(core::Node { metadata, status, .. }: core::Node) -> Node {
    let status = status.unwrap_or_default();
    let annotations = metadata.annotations.into_iter().flatten();
    Node {
        name: metadata.name.unwrap_or_default(),
        uid: metadata.uid.unwrap_or_default(),
        labels: metadata.labels.unwrap_or_default(),
        annotations: annotations.filter(|(key, _)| key == INVENTORY_ANNOTATION || key == REQUESTS_ANNOTATION).collect(),
        conditions: status
            .conditions
            .into_iter()
            .flatten()
            .filter(|it| conditions::TYPES.contains(&&*it.type_))
            .collect(),
        addresses: status.addresses.iter().flatten().filter_map(|it| it.address.parse().ok()).collect(),
        resources: status.capacity.unwrap_or_default().into_keys().collect(),
    }
}

pub async fn patch_status(agent: &Agent, status: Value) -> Result<()> {
    let (nodes, patch) = (Api::<core::Node>::all(agent.client.clone()), Patch::Strategic(json!({ "status": status })));
    patiently(nodes.patch_status(&agent.arguments.node_name, &PatchParams::default(), &patch)).await.map(drop)
}
