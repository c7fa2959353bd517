//! `berth fleet`.

mod access;
mod join;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::{cluster::Cluster, output::Output, show};

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// Makes another cluster a worker of this one. When it is run again, what is not given stays as it was.
    Join(join::Arguments),
}

pub async fn run(cluster: &Cluster, Arguments { command, output }: &Arguments) -> Result<()> {
    match command {
        Some(Command::Join(arguments)) => join::run(cluster, arguments).await,
        None => show::workers::run(cluster, output).await,
    }
}
