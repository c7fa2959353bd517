//! `berth-cluster`: a real Kubernetes cluster in one machine's namespaces. `hack/cluster` is its front.
//!
//! ```text
//!  this machine ──veth── control: etcd, API server, controllers, scheduler ──veth── other clusters' control
//!                           │ one bridge for the uplinks, one for each data network
//!                         nodes: containerd, kubelet, kube-proxy, mock hardware
//! ```
//!
//! Each of these hosts has its own namespaces and cgroups, which end with its init process. No host has a route
//! beyond the local clusters.

mod cgroups;
mod cluster;
mod control_plane;
mod hollow;
mod host;
mod image;
mod init;
mod kind;
mod mounts;
mod network;
mod node;
mod pki;
mod request;
mod up;

use std::{os::unix::process::CommandExt, path::PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, Parser, Subcommand};
use cluster::Cluster;
use host::Host;
use nix::sys::stat::{Mode, umask};

#[derive(Parser)]
#[command(version, bin_name = "hack/cluster")]
enum Arguments {
    /// Starts a cluster, and returns when it is ready.
    Up(up::Options),
    /// Prints the export lines that point a shell at it.
    Env(Name),
    /// Runs a command in a node's namespaces, or in those of `control`.
    Exec {
        #[command(flatten)]
        name: Name,
        node: String,
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Adds copies of a node that have no kubelet.
    Hollow(hollow::Options),
    /// Removes every process, mount, link and file of it.
    Down(Name),
    #[command(flatten)]
    Internal(Internal),
}

#[derive(Subcommand)]
enum Internal {
    #[command(hide = true)]
    Pack(image::Options),
    #[command(hide = true)]
    KindPlan {
        #[command(flatten)]
        shape: request::Shape,
        #[arg(long)]
        folder: PathBuf,
    },
    #[command(hide = true)]
    KindEquip,
    #[command(hide = true)]
    Launch { host: PathBuf },
    #[command(hide = true)]
    Init { host: PathBuf },
    #[command(hide = true)]
    StandIn { kubeconfig: PathBuf },
}

#[derive(Args)]
struct Name {
    #[arg(long, default_value = "berth", value_parser = request::name)]
    name: String,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    // sudo keeps a stricter one, with which containerd unpacks images that only root can read.
    umask(Mode::from_bits_truncate(0o022));
    let harmless =
        matches!(arguments, Arguments::Env(_) | Arguments::Internal(Internal::Pack(_) | Internal::KindPlan { .. }));
    ensure!(harmless || nix::unistd::geteuid().is_root(), "this needs root; run it through hack/cluster");
    match arguments {
        Arguments::Up(options) => up::run(&options),
        Arguments::Env(Name { name }) => {
            print!("{}", Cluster::running(&name)?.exports());
            Ok(())
        }
        Arguments::Exec { name: Name { name }, node, command } => {
            let cluster = Cluster::running(&name)?;
            let mut process = cluster.find_host(&node)?.enter()?;
            process.args(command).env("PATH", cluster.path()?).env("BERTH_MACHINE", node::MACHINE);
            Err(anyhow::Error::new(process.env("KUBECONFIG", cluster.kubeconfig()).exec()).context("running nsenter"))
        }
        Arguments::Hollow(options) => hollow::block_on(hollow::add(options)),
        Arguments::Internal(Internal::StandIn { kubeconfig }) => hollow::block_on(hollow::stand_in::run(kubeconfig)),
        Arguments::Down(Name { name }) => {
            let _lock = cluster::lock()?;
            Cluster::open(&name).map_or(Ok(()), |cluster| cluster.remove())
        }
        Arguments::Internal(Internal::Pack(options)) => image::pack(&options),
        Arguments::Internal(Internal::KindPlan { shape, folder }) => kind::plan(&shape, &folder),
        Arguments::Internal(Internal::KindEquip) => kind::equip(),
        Arguments::Internal(Internal::Launch { host }) => init::launch(&Host::at(host)),
        Arguments::Internal(Internal::Init { host }) => init::run(&Host::at(host)),
    }
}
