//! `berth fleet`.

mod access;
mod join;

use anyhow::Result;
use clap::Subcommand;

use crate::cluster::Cluster;

#[derive(Subcommand)]
pub enum Command {
    /// Makes another cluster a worker of this one. When it is run again, what is not given stays as it was.
    Join(join::Arguments),
}

pub async fn run(cluster: &Cluster, Command::Join(arguments): Command) -> Result<()> {
    join::run(cluster, &arguments).await
}
