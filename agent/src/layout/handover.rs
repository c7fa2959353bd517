//! Hands idle GPUs between DRA and the device plugin, as the node's layout label asks.
//!
//! The scheduler and the kubelet give out a GPU before the agent hears of it. So a GPU is first withdrawn, then
//! confirmed idle once decisions in flight have had time to show, and only then offered on the other side. Should
//! one arrive later still, the ledger refuses it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Result;
use berth_api::{
    claim::{devices_in, takes},
    names::{GPU_DRIVER, LAYOUT_LABEL},
    report::describe,
};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use kube::{Api, api::ListParams};
use tokio::time::sleep;

use crate::{
    agent::{Agent, patiently},
    kubelet::pod_resources,
    ledger::Interface,
    publish::slices,
    view::{Driver, Node, View, gpu_name},
};

const SETTLE: Duration = Duration::from_secs(2);
/// Between looks at a GPU that is in use.
const POLL: Duration = Duration::from_secs(1);

type Uuids = BTreeSet<String>;

pub fn wanted(node: &Node) -> Result<Interface, String> {
    match node.labels.get(LAYOUT_LABEL).map(String::as_str) {
        None | Some("auto") => Ok(Interface::Dra),
        Some("device-plugin") => Ok(Interface::DevicePlugin),
        Some(other) => Err(format!("the label {LAYOUT_LABEL} is {other:?}; set it to auto or device-plugin")),
    }
}

pub async fn follow(agent: Arc<Agent>) -> Result<()> {
    let mut views = agent.views();
    loop {
        views.mark_unchanged();
        let wanted = wanted(&agent.node().await);
        agent.report("UnknownLayout", wanted.clone().err()).await;
        match wanted.ok().filter(|to| !leaving(&agent.view(), *to).is_empty()) {
            Some(to) => {
                let trouble = hand_over(&agent, to).await.err().map(|error| describe(&*error));
                agent.report("LayoutBlocked", trouble).await;
                sleep(POLL).await;
            }
            None => {
                agent.edit_view(|view| view.withdrawn.clear());
                views.changed().await?;
            }
        }
    }
}

fn leaving(view: &View, to: Interface) -> Uuids {
    view.cards().filter(|gpu| view.records.interfaces.get(&gpu.uuid) != Some(&to)).map(|gpu| gpu.uuid.clone()).collect()
}

async fn hand_over(agent: &Agent, to: Interface) -> Result<()> {
    agent.books().await.allocated.clear();
    // A GPU in use stays on offer: a kubelet that restarts fails the pods whose devices it is not shown.
    let idle = unused(agent, to, leaving(&agent.view(), to)).await?;
    agent.edit_view(|view| view.withdrawn.clone_from(&idle));
    if idle.is_empty() || to == Interface::DevicePlugin && !without(agent, &idle, &in_slices(agent).await?).eq(&idle) {
        return Ok(());
    }

    sleep(SETTLE).await;
    let mut idle = unused(agent, to, idle).await?;
    if to == Interface::DevicePlugin {
        idle = without(agent, &idle, &in_allocations(agent).await?);
    }
    let mut books = agent.books().await;
    idle.retain(|gpu| !books.allocated.contains(gpu) && !books.records().is_claimed(gpu));
    if !idle.is_empty() && wanted(&agent.node().await) == Ok(to) {
        books.update(|records| {
            records.interfaces.extend(idle.iter().map(|gpu| (gpu.clone(), to)));
            Ok(())
        })?;
        agent.edit_view(|view| view.withdrawn.retain(|gpu| !idle.contains(gpu)));
        tracing::info!(gpus = idle.len(), ?to, "handed over");
    }
    Ok(())
}

/// Those of `gpus` that no container has, on the interface that they are leaving.
async fn unused(agent: &Agent, to: Interface, mut gpus: Uuids) -> Result<Uuids> {
    match to {
        Interface::DevicePlugin => {
            let records = agent.view().records;
            gpus.retain(|gpu| !records.is_claimed(gpu));
        }
        Interface::Dra => {
            let in_use = pod_resources::gpus_in_use(agent).await?;
            gpus.retain(|gpu| in_use.as_ref().is_some_and(|in_use| !in_use.contains(gpu)));
        }
    }
    Ok(gpus)
}

/// Those of `gpus` whose device names are not among `names`.
fn without(agent: &Agent, gpus: &Uuids, names: &BTreeSet<String>) -> Uuids {
    let view = agent.view();
    view.cards()
        .filter(|gpu| gpus.contains(&gpu.uuid) && !names.contains(&gpu_name(gpu)))
        .map(|gpu| gpu.uuid.clone())
        .collect()
}

async fn in_slices(agent: &Agent) -> Result<BTreeSet<String>> {
    let params = ListParams::default().fields(&slices::selector(agent, Driver::Gpu));
    let slices = patiently(Api::<ResourceSlice>::all(agent.client.clone()).list(&params)).await?;
    Ok(slices.into_iter().flat_map(|slice| slice.spec.devices).flatten().map(|device| device.name).collect())
}

/// Claims cannot be selected by node, so this pages through them all.
async fn in_allocations(agent: &Agent) -> Result<BTreeSet<String>> {
    let (claims, mut params) = (Api::<ResourceClaim>::all(agent.client.clone()), ListParams::default().limit(500));
    let mut names = BTreeSet::new();
    loop {
        let page = patiently(claims.list(&params)).await?;
        let here = page.iter().flat_map(|claim| devices_in(claim, &agent.arguments.node_name));
        names.extend(here.filter(|it| it.driver == GPU_DRIVER && takes(it)).map(|it| it.device.clone()));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(names);
        }
    }
}
