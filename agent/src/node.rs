//! The agent's own Node, and the pods that are bound to it.

use std::{pin::pin, sync::Arc};

use anyhow::{Result, bail};
use berth_api::report::describe;
use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api,
    api::ListParams,
    runtime::{WatchStreamExt, watcher},
};

use crate::{
    agent::{Agent, patiently},
    view::Node,
};

/// Those that have not ended.
pub async fn pods(agent: &Agent) -> Result<Vec<core::Pod>> {
    let fields = format!("spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed", agent.arguments.node_name);
    Ok(patiently(Api::all(agent.client.clone()).list(&ListParams::default().fields(&fields))).await?.items)
}

pub async fn follow(agent: Arc<Agent>) -> Result<()> {
    let name = &agent.arguments.node_name;
    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let mut nodes =
        pin!(watcher(Api::<core::Node>::all(agent.client.clone()), config).default_backoff().applied_objects());
    while let Some(node) = nodes.next().await {
        match node {
            Ok(core::Node { metadata, status, .. }) => {
                let addresses = status.and_then(|status| status.addresses).unwrap_or_default();
                let node = Node {
                    name: name.clone(),
                    uid: metadata.uid.unwrap_or_default(),
                    labels: metadata.labels.unwrap_or_default(),
                    addresses: addresses.iter().filter_map(|it| it.address.parse().ok()).collect(),
                };
                agent.edit_view(|view| view.node = Some(node));
            }
            Err(error) => tracing::warn!(error = describe(&error), "cannot watch the Node"),
        }
    }
    bail!("the watch of the Node ended")
}
