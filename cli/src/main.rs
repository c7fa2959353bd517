//! `berth`, the command line.

mod simulate;

use std::{io::ErrorKind, process::ExitCode};

use clap::{Parser, Subcommand};

/// Works with Berth, the accelerator stack for Kubernetes.
#[derive(Parser)]
#[command(name = "berth", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs the controller's planner on a trace, with no cluster.
    #[command(subcommand)]
    Simulate(simulate::Command),
}

fn main() -> ExitCode {
    let Command::Simulate(command) = Arguments::parse().command;
    match simulate::run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("berth: {error:#}");
            ExitCode::FAILURE
        }
    }
}
