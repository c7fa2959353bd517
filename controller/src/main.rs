//! `berth-controller`: watches in, the planner's decisions out.

mod certificate;
mod claims;
mod digest;
mod jobs;
mod layouts;
mod leader;
mod pods;
mod queueing;
mod selector;
mod server;
mod watch;
mod work_queue;

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use clap::{Parser, Subcommand};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use leader::Election;
use tokio::signal::unix::{SignalKind, signal};

/// Queues jobs, admits them in order within quota, and has idle GPUs laid out for the pods that wait. RUST_LOG sets what it logs.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Defaults to $KUBECONFIG, then ~/.kube/config, then the pod's service account.
    #[arg(long)]
    kubeconfig: Option<PathBuf>,
    /// Where the chart is installed. Turns on leader election, the webhook and the health endpoints.
    #[arg(long, requires = "identity")]
    namespace: Option<String>,
    /// This replica's name in the Lease. No two that run may share one.
    #[arg(long, env = "POD_NAME")]
    identity: Option<String>,
    #[arg(long, default_value = "0.0.0.0:9443")]
    webhook_address: SocketAddr,
    /// Serves /healthz and /readyz.
    #[arg(long, default_value = "0.0.0.0:8081")]
    health_address: SocketAddr,
    /// The webhook's certificate is replaced after two thirds of this.
    #[arg(long, default_value_t = 90 * 86_400, value_parser = clap::value_parser!(u32).range(30..))]
    certificate_lifetime_seconds: u32,
}

#[derive(Subcommand)]
enum Command {
    /// Prints the CustomResourceDefinitions.
    Crds,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let Some(Command::Crds) = arguments.command {
        return Ok(std::io::Write::write_all(&mut std::io::stdout(), crds()?.as_bytes())?);
    }
    berth_api::logging::start("info");

    let client = connect(arguments.kubeconfig).await?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async {
        tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () }
    };
    let work = async {
        tokio::join!(queueing::run(client.clone()), jobs::run(client.clone()), layouts::run(client.clone()));
    };

    let Some((namespace, identity)) = arguments.namespace.zip(arguments.identity) else {
        tokio::select! { () = work => (), () = stop => () }
        return Ok(());
    };
    let lifetime = Duration::from_secs(arguments.certificate_lifetime_seconds.into());
    let certificates = certificate::Keeper::new(&client, &namespace, lifetime);
    // A task of its own, so that a busy leader still answers the API server.
    let mut servers =
        tokio::spawn(server::run(arguments.webhook_address, arguments.health_address, certificates, client.clone()));
    let mut election = Election::new(&client, &namespace, identity);
    tokio::select! {
        error = election.lead(work) => return Err(error),
        result = &mut servers => return Err(result?.err().unwrap_or_else(|| anyhow!("the servers stopped"))),
        () = stop => {}
    }
    election.resign().await;
    Ok(())
}

async fn connect(kubeconfig: Option<PathBuf>) -> Result<Client> {
    let config = match kubeconfig {
        Some(path) => {
            let file = Kubeconfig::read_from(&path).with_context(|| format!("reading {}", path.display()))?;
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        None => Config::infer().await.context("no cluster to talk to; give --kubeconfig")?,
    };
    Ok(Client::try_from(config)?)
}

fn crds() -> Result<String> {
    let document = |crd| Ok(format!("---\n{}", serde_saphyr::to_string(crd)?));
    berth_api::kueue::crds().iter().map(document).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_charts_crds_are_the_generated_ones() {
        let fix = "run `cargo run --bin berth-controller crds >deploy/chart/files/crds.yaml`";
        assert!(super::crds().unwrap() == include_str!("../../deploy/chart/files/crds.yaml"), "{fix}");
    }
}
