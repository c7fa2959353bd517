//! `berth`, the command line.

mod cluster;
mod fleet;
mod simulate;

use std::{io::ErrorKind, process::ExitCode};

use clap::{Parser, Subcommand};

/// Works with Berth, the accelerator stack for Kubernetes.
#[derive(Parser)]
#[command(name = "berth", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: cluster::Cluster,
}

#[derive(Subcommand)]
enum Command {
    /// The clusters that this one sends jobs to.
    #[command(subcommand)]
    Fleet(fleet::Command),
    /// Runs the controller's planner on a trace, with no cluster.
    #[command(subcommand)]
    Simulate(simulate::Command),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Arguments { command, cluster } = Arguments::parse();
    let result = match command {
        Command::Fleet(command) => fleet::run(&cluster, command).await,
        Command::Simulate(command) => simulate::run(command),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("berth: {}", berth_api::report::describe(&*error));
            ExitCode::FAILURE
        }
    }
}
