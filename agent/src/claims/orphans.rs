//! Releases claims that the kubelet has forgotten, as it does when a node is reset and joined again.

use std::sync::Arc;

use anyhow::Result;
use berth_api::claim::devices_in;

use crate::{agent::Agent, claims, ledger::Claim, pods, view::Driver};

/// A claim goes only if the API server no longer has it in use here, and the runtime has nothing running on it.
pub async fn release(agent: &Arc<Agent>) -> Result<()> {
    let records = agent.view().records.clone();
    let bound = pods::list(agent).await?;
    let strays = agent.gpu_users.strays(&agent.view(), &bound);
    let is_idle = |claim: &Claim| {
        strays.as_ref().is_some_and(|ids| claim.holdings.iter().all(|it| !ids.contains(&it.accelerator)))
    };
    let gpus =
        records.accelerator_claims.iter().filter(|(_, it)| is_idle(it)).map(|(uid, it)| (Driver::Gpu, uid, &it.name));
    let nics = records.nic_claims.iter().filter(|(_, it)| !it.is_attached());
    for (driver, uid, name) in gpus.chain(nics.map(|(uid, it)| (Driver::Nic, uid, &it.name))).collect::<Vec<_>>() {
        let claim = claims::fetch(agent, uid, name).await?;
        if claim.is_none_or(|claim| devices_in(&claim, &agent.arguments.node_name).next().is_none()) {
            claims::unprepare(agent, driver, uid).await?;
            tracing::info!(claim = name, driver = driver.name(), "released a claim that the kubelet never did");
        }
    }
    Ok(())
}
