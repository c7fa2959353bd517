//! Moves claimed NICs into pods and back, as their sandboxes come and go.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::{claim::consumers, report::describe};
use berth_driver::nic;
use berth_proto::nri::{self, Event};
use tokio::time::timeout;

use crate::{
    agent::{Agent, Books},
    claims,
    ledger::{NicClaim, Records, Sandbox},
};

/// The runtime gives a plugin two seconds in all.
const LOOKUP_TIME: Duration = Duration::from_millis(800);

pub(super) async fn on(agent: &Agent, event: Event, sandbox: &nri::Sandbox) -> Result<()> {
    if matches!(event, Event::Starting | Event::CreatingContainer) {
        take_over(agent, sandbox).await?;
    }
    let of_pod = |records: &Records| -> Vec<String> {
        records.nic_claims.iter().filter(|(_, it)| it.pod_uid == sandbox.pod_uid).map(|(uid, _)| uid.clone()).collect()
    };
    // Most pods have no NIC, and need not wait for the books.
    if of_pod(&agent.views().borrow().records).is_empty() {
        return Ok(());
    }
    let mut books = agent.books().await;
    for uid in of_pod(books.records()) {
        let claim = books.records().nic_claims[&uid].clone();
        let place = claim.sandbox.filter(|it| it.id == sandbox.id);
        let result = match event {
            // Unprepare finishes what fails here.
            Event::Stopping if place.is_some() => detach(agent, &mut books, &uid).await.or_else(|error| {
                tracing::warn!(claim = claim.name, error = describe(&*error), "NICs not yet given back");
                Ok(())
            }),
            Event::Stopping => Ok(()),
            // From here on they are the pod's to change.
            _ if place.is_some_and(|it| it.ready) => Ok(()),
            // It may have stopped long ago. If not, the runtime started it without waiting for an absent agent.
            Event::Found if !sandbox.netns.as_ref().is_some_and(|netns| netns.exists()) => Ok(()),
            _ => attach(agent, &mut books, &uid, sandbox).await,
        };
        result.with_context(|| format!("ResourceClaim {}", claim.name))?;
    }
    Ok(())
}

/// The kubelet prepares a claim only for the first of the pods that share it. A later one gets the NICs if they are
/// in no other. Should the API server not answer, the hook still keeps its containers from starting without them.
async fn take_over(agent: &Agent, sandbox: &nri::Sandbox) -> Result<()> {
    let prefix = format!("{}/", sandbox.namespace);
    let open_to_it =
        |claim: &NicClaim| claim.shareable && claim.pod_uid != sandbox.pod_uid && claim.name.starts_with(&prefix);
    let candidates: Vec<_> = agent
        .views()
        .borrow()
        .records
        .nic_claims
        .iter()
        .filter(|(_, it)| open_to_it(it))
        .map(|(uid, it)| (uid.clone(), it.name.clone()))
        .collect();
    let lookups = candidates.iter().map(|(uid, name)| timeout(LOOKUP_TIME, claims::fetch(agent, uid, name)));
    for ((uid, name), found) in candidates.iter().zip(futures::future::join_all(lookups).await) {
        let Ok(Ok(Some(object))) = found else { continue };
        if consumers(&object).any(|pod| *pod == sandbox.pod_uid) {
            agent.books().await.update(|records| {
                let Some(claim) = records.nic_claims.get_mut(uid) else { return Ok(()) };
                let fix = "this one starts when that has ended. For NICs of its own, use a ResourceClaimTemplate";
                ensure!(!claim.is_in_a_pod(), "ResourceClaim {name}: its NICs are in another pod; {fix}");
                claim.pod_uid.clone_from(&sandbox.pod_uid);
                Ok(())
            })?;
        }
    }
    Ok(())
}

async fn attach(agent: &Agent, books: &mut Books, uid: &str, sandbox: &nri::Sandbox) -> Result<()> {
    let netns =
        sandbox.netns.clone().context("a pod with hostNetwork cannot be given a NIC; remove one or the other")?;
    if books.records().nic_claims[uid].sandbox.as_ref().is_some_and(|earlier| earlier.id != sandbox.id) {
        detach(agent, books, uid).await?;
    }
    let there = |ready| Some(Sandbox { id: sandbox.id.clone(), netns: netns.clone(), ready });
    place(books, uid, there(false))?;
    let claim = &books.records().nic_claims[uid];
    nic::lend(&agent.sysfs, &claim.nics, &netns).await?;
    tracing::info!(claim = claim.name, nics = claim.nics.len(), "NICs are in their pod");
    place(books, uid, there(true))
}

/// Gives the claim's NICs back to the host, if they have left it.
pub async fn detach(agent: &Agent, books: &mut Books, uid: &str) -> Result<()> {
    let claim = &books.records().nic_claims[uid];
    let Some(sandbox) = &claim.sandbox else { return Ok(()) };
    nic::give_back(&agent.sysfs, &claim.nics, &sandbox.netns).await?;
    tracing::info!(claim = claim.name, nics = claim.nics.len(), "NICs are back on the host");
    place(books, uid, None)
}

fn place(books: &mut Books, uid: &str, sandbox: Option<Sandbox>) -> Result<()> {
    books.update(|records| {
        records.nic_claims.entry(uid.to_owned()).and_modify(|claim| claim.sandbox = sandbox);
        Ok(())
    })
}
