//! Moves claimed NICs into pods and back, as the container runtime announces their sandboxes by NRI.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_api::report::describe;
use berth_driver::nic;
use berth_proto::nri::{self, Event};
use tokio::{net::UnixStream, time::sleep};

use crate::{
    agent::{Agent, Books},
    ledger::Sandbox,
};

const RECONNECT: Duration = Duration::from_millis(500);

pub async fn follow(agent: Arc<Agent>) -> Result<()> {
    let socket = &agent.arguments.nri_socket;
    loop {
        match UnixStream::connect(socket).await {
            Ok(stream) => {
                agent.report("NriUnavailable", None).await;
                let ended = nri::run(stream, "berth", &*agent).await.map_err(anyhow::Error::new);
                tracing::warn!(error = ended.err().map(|error| describe(&*error)), "lost the runtime; reconnecting");
            }
            Err(error) if !agent.view().nics().is_empty() => {
                let fix = "pods that claim NICs cannot start until NRI is enabled in the container runtime";
                agent.report("NriUnavailable", Some(format!("{}: {error}; {fix}", socket.display()))).await;
            }
            Err(_) => {}
        }
        sleep(RECONNECT).await;
    }
}

impl nri::Plugin for Agent {
    async fn on(&self, event: Event, sandbox: nri::Sandbox) -> Result<(), String> {
        // Most pods have no NIC, and need not wait for the books.
        let of_pod = |records: &crate::ledger::Records| -> Vec<String> {
            records
                .nic_claims
                .iter()
                .filter(|(_, it)| it.pod_uid == sandbox.pod_uid)
                .map(|(uid, _)| uid.clone())
                .collect()
        };
        if of_pod(&self.views().borrow().records).is_empty() {
            return Ok(());
        }
        let mut books = self.books().await;
        for uid in of_pod(books.records()) {
            let claim = books.records().nic_claims[&uid].clone();
            let inside = claim.sandbox.is_some_and(|it| it.id == sandbox.id);
            let result = match event {
                Event::Starting => attach(self, &mut books, &uid, &sandbox).await,
                // The runtime starts pods without waiting for an agent that is away.
                Event::Found if sandbox.netns.as_ref().is_some_and(|netns| netns.exists()) => {
                    attach(self, &mut books, &uid, &sandbox).await
                }
                Event::CreatingContainer if !inside => attach(self, &mut books, &uid, &sandbox).await,
                // Unprepare finishes what fails here.
                Event::Stopping if inside => {
                    if let Err(error) = detach(self, &mut books, &uid).await {
                        tracing::warn!(claim = claim.name, error = describe(&*error), "NICs not yet given back");
                    }
                    Ok(())
                }
                _ => Ok(()),
            };
            result
                .map_err(|error| format!("ResourceClaim {}: {}", claim.name, describe(&*error)))
                .inspect_err(|why| tracing::warn!("{why}"))?;
        }
        Ok(())
    }
}

async fn attach(agent: &Agent, books: &mut Books, uid: &str, sandbox: &nri::Sandbox) -> Result<()> {
    let netns =
        sandbox.netns.clone().context("a pod with hostNetwork cannot be given a NIC; remove one or the other")?;
    if books.records().nic_claims[uid].sandbox.as_ref().is_some_and(|earlier| earlier.id != sandbox.id) {
        detach(agent, books, uid).await?;
    }
    place(books, uid, Some(Sandbox { id: sandbox.id.clone(), netns: netns.clone() }))?;
    let claim = &books.records().nic_claims[uid];
    nic::lend(&agent.sysfs, &claim.nics, &netns).await?;
    tracing::info!(claim = claim.name, nics = claim.nics.len(), "NICs are in their pod");
    Ok(())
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
