//! `berth-agent`: serves one node's GPUs and NICs to its kubelet.
//!
//! ```text
//! NVML, sysfs, netlink ──► inventory ──┐            ┌──► ResourceSlices, labels
//! the Node object ─────────────────────┼──► View ───┼──► device plugin
//! kubelet, runtime ──► claims ► ledger ┘            └──► layout ──► ledger
//! ```

mod agent;
mod cdi;
mod claims;
mod config;
mod files;
mod inventory;
mod kubelet;
mod layout;
mod ledger;
mod node;
mod orphans;
mod probes;
mod publish;
mod runtime;
#[cfg(test)]
mod testing;
mod view;

use std::{io::IsTerminal, sync::Arc};

use agent::Agent;
use anyhow::{Context, Result};
use clap::Parser;
use config::{Arguments, Config};
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tracing_subscriber::EnvFilter;
use view::Driver;

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    // The netlink parser warns of every attribute that a newer kernel has lengthened.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info,netlink_packet_route=error".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(std::io::stdout().is_terminal()).init();

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Nothing is undone on the way out: pods keep their devices, and the next agent reads the ledger.
    tokio::select! {
        result = run(arguments) => result,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn run(arguments: Arguments) -> Result<()> {
    let config = arguments.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    let client = kube::Client::try_default().await.context("no cluster to talk to; set KUBECONFIG")?;
    let agent = Arc::new(Agent::new(arguments, config, client)?);

    let mut tasks = JoinSet::new();
    tasks.spawn(probes::serve(agent.clone()));
    tasks.spawn(node::follow(agent.clone()));
    tasks.spawn(runtime::follow(agent.clone()));
    tasks.spawn(inventory::follow_gpus(agent.clone()));
    tasks.spawn(inventory::follow_machine(agent.clone()));
    tasks.spawn(layout::follow(agent.clone()));
    tasks.spawn(kubelet::device_plugin::serve(agent.clone()));
    tasks.spawn(publish::labels::keep(agent.clone()));
    for driver in Driver::ALL {
        tasks.spawn(kubelet::dra::serve(agent.clone(), driver));
        tasks.spawn(publish::slices::keep(agent.clone(), driver));
    }
    // None of them ends unless it cannot go on.
    tasks.join_next().await.context("no task was started")??
}
