//! Claims on NICs.

use anyhow::{Context, Result, ensure};
use berth_api::{claim::takes, names::NIC_DRIVER};
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult as Allocated;

use super::Allocation;
use crate::{
    agent::{Agent, Books},
    cdi,
    ledger::NicClaim,
    machine, runtime,
    view::nic_name,
};

/// Only records the claim. The links move when the runtime has made the pod's network namespace.
pub(super) async fn prepare(agent: &Agent, allocation: &Allocation) -> Result<Vec<Vec<String>>> {
    ensure!(
        allocation.configs.is_empty(),
        "Berth does not act on devices.config for {NIC_DRIVER}; remove it from the claim or its class"
    );
    let (uid, wanted) = (&allocation.uid, allocation.devices.iter().filter(|device| takes(device)));
    if wanted.clone().next().is_none() {
        return Ok(vec![Vec::new(); allocation.devices.len()]);
    }
    let mut books = agent.books().await;
    let is_current = |known: &NicClaim| known.nics.iter().map(nic_name).eq(wanted.clone().map(|it| &*it.device));
    if !books.records().nic_claims.get(uid).is_some_and(is_current) {
        release(agent, &mut books, uid).await?;
        // The host may have readdressed a link, or come to depend on it, since the last scan.
        machine::scan(agent, &books).await?;
        let view = agent.view();
        let nics = wanted.map(|device| {
            let nic = view.nics().into_iter().find(|nic| nic_name(nic) == device.device);
            nic.cloned().with_context(|| format!("{} is gone from the host, or the host is using it", device.device))
        });
        let nics = nics.collect::<Result<_>>()?;
        let Allocation { name, pod_uid, shareable, .. } = allocation;
        let claim =
            NicClaim { name: name.clone(), pod_uid: pod_uid.clone(), shareable: *shareable, nics, sandbox: None };
        books.update(|records| records.hold_nics(uid, claim))?;
    }
    let nics = &books.records().nic_claims[uid].nics;
    agent.cdi.write_nics(uid, nics)?;
    let id =
        |device: &Allocated| nics.iter().find(|nic| nic_name(nic) == device.device).map(|nic| cdi::nic_id(uid, nic));
    Ok(allocation.devices.iter().map(|device| Vec::from_iter(id(device))).collect())
}

/// The record goes last, and only when the host has everything back.
pub(super) async fn release(agent: &Agent, books: &mut Books, uid: &str) -> Result<()> {
    if books.records().nic_claims.contains_key(uid) {
        runtime::nics::detach(agent, books, uid).await?;
        agent.cdi.remove_nics(uid)?;
        if agent.view().node.is_some() {
            machine::scan(agent, books).await?;
        }
        books.update(|records| Ok(records.nic_claims.remove(uid)))?;
    }
    Ok(())
}
