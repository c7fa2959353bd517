//! Keeps the agent's labels on its Node.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use berth_api::report::describe;
use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::sleep;

use super::{RETRY, gpu_labels, topology};
use crate::{
    agent::{Agent, patiently},
    config::Topology,
    probes::Milestone,
    view::View,
};

/// When the GPU labels last changed, in Unix seconds.
const TIMESTAMP: &str = "nvidia.com/gfd.timestamp";

/// Every label that the agent owns. One without a value is to be absent.
pub type Labels = BTreeMap<String, Option<String>>;

pub async fn keep(agent: Arc<Agent>) -> Result<()> {
    let (nodes, mut views) = (Api::<Node>::all(agent.client.clone()), agent.views());
    loop {
        let changes = changes(&views.borrow_and_update(), &agent.config.topology, Timestamp::now());
        if let Some(changes) = changes {
            if !changes.is_empty() {
                let patch = Patch::Merge(json!({ "metadata": { "labels": changes } }));
                if let Err(error) =
                    patiently(nodes.patch_metadata(&agent.arguments.node_name, &PatchParams::default(), &patch)).await
                {
                    agent.report("LabellingFailed", Some(describe(&*error))).await;
                    sleep(RETRY).await;
                    continue;
                }
                tracing::info!(labels = changes.len(), "labelled the Node");
            }
            agent.readiness.reach(Milestone::Labelled);
        }
        views.changed().await?;
    }
}

/// The labels that differ from the Node's. `None` until all is known.
fn changes(view: &View, sources: &Topology, now: Timestamp) -> Option<Labels> {
    let (node, gpus) = (view.node.as_ref()?, view.gpus.as_ref()?);
    let differs = |key: &String, value: &mut Option<String>| node.labels.get(key) != value.as_ref();
    let mut changes = gpu_labels::of(view);
    changes.retain(differs);
    let stamp = node.labels.get(TIMESTAMP).filter(|_| changes.is_empty()).cloned();
    let stamp = stamp.or_else(|| Some(now.as_second().to_string())).filter(|_| !gpus.cards.is_empty());
    changes.insert(TIMESTAMP.into(), stamp);
    changes.extend(topology::labels(node, gpus, sources));
    changes.retain(differs);
    Some(changes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{testing::view, view::Gpus};

    #[test]
    fn labels_are_written_once_and_go_with_the_gpus() {
        let changes =
            |view: &View, second| changes(view, &Topology::default(), Timestamp::from_second(second).unwrap()).unwrap();
        let mut view = view();
        let first = changes(&view, 1000);
        insta::assert_json_snapshot!(first);

        view.node.as_mut().unwrap().labels =
            first.iter().map(|(key, value)| (key.clone(), value.clone().unwrap())).collect();
        assert_eq!(changes(&view, 2000), Labels::new());

        view.gpus = Some(Gpus::default());
        let last = changes(&view, 3000);
        assert!(first.keys().all(|key| last[key].is_none() == key.starts_with("nvidia.com/")), "{last:?}");
    }
}
