//! NICs: the PCI functions in sysfs, joined with their links from netlink.
//!
//! A NIC is known by its PCI address. Its link's name and index change as it moves between namespaces.

mod changes;
mod link;
mod loan;
mod netlink;

use std::{
    io,
    net::IpAddr,
    path::{Path, PathBuf},
};

pub use changes::Changes;
pub use link::{Cidr, Link, Route, Settings};
pub use loan::{give_back, lend};
use serde::{Deserialize, Serialize};

use crate::{
    DeviceNode,
    pci::{self, Function, Sysfs, names_in, read},
    rail::{self, Candidate, Rails},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot enter the network namespace {}", .0.display())]
    Namespace(PathBuf, #[source] io::Error),
    #[error("cannot {0}")]
    Netlink(String, #[source] Box<rtnetlink::Error>),
    #[error("the link of NIC {0} is not in the host's network namespace")]
    Away(pci::Address),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nic {
    pub function: Function,
    pub link: Link,
    pub rdma: Option<Rdma>,
    /// How many virtual functions are enabled, on a card that has them.
    pub sriov_vfs: Option<u32>,
    pub is_vf: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rdma {
    /// Such as `mlx5_0`.
    pub device: String,
    /// Its verbs device, and the connection manager. Not the files that can manage the subnet.
    pub nodes: Vec<DeviceNode>,
}

impl Nic {
    /// The host's name for it, unless that is the name of every pod's own link.
    pub fn name_in_pod(&self) -> &str {
        match self.link.settings.name.as_str() {
            "eth0" => "hosteth0",
            name => name,
        }
    }
}

pub struct Survey {
    /// The NICs that are on the host now, and that the host can do without.
    pub free: Vec<Nic>,
    pub rails: Rails,
}

/// `functions` are from [`Sysfs::functions`]. A link that carries one of `own` addresses is the host's.
pub async fn survey(sysfs: &Sysfs, functions: &[Function], own: &[IpAddr]) -> Result<Survey, Error> {
    let links = netlink::Namespace::own()?.links().await?;
    let (uplinks, in_use) = (link::uplinks(&links, own), link::in_use(&links, own));
    let (mut free, mut candidates) = (Vec::new(), Vec::new());
    for function in functions.iter().filter(|function| function.is_nic()) {
        let folder = sysfs.folder(function.address);
        let placed = links_of(&folder, &links);
        if placed.iter().any(|placed| uplinks.contains(&placed.index)) {
            continue;
        }
        // One that is busy in another way keeps its rail, or this node's numbers would differ from its peers'.
        let rdma = rdma(sysfs, &folder);
        candidates.push(Candidate { function, rdma: rdma.is_some() });
        // A card with several ports on one function could only go whole.
        if let [placed] = placed[..]
            && !in_use.contains(&placed.index)
        {
            free.push(Nic {
                function: function.clone(),
                link: placed.link.clone(),
                rdma,
                sriov_vfs: read(&folder.join("sriov_numvfs")).and_then(|count| count.parse().ok()),
                is_vf: folder.join("physfn").exists(),
            });
        }
    }
    let gpus: Vec<_> = functions.iter().filter(|function| function.is_gpu()).collect();
    Ok(Survey { free, rails: rail::assign(&gpus, &candidates) })
}

fn links_of<'a>(folder: &Path, links: &'a [link::Placed]) -> Vec<&'a link::Placed> {
    let mut names = names_in(&folder.join("net"));
    for virtio in names_in(folder).iter().filter(|name| name.starts_with("virtio")) {
        names.extend(names_in(&folder.join(virtio).join("net")));
    }
    links.iter().filter(|placed| names.contains(&placed.link.settings.name)).collect()
}

fn rdma(sysfs: &Sysfs, folder: &Path) -> Option<Rdma> {
    let node = |class: &Path, name: &str| DeviceNode::listed(class, name, Path::new("/dev/infiniband"));
    let verbs = folder.join("infiniband_verbs");
    let name = names_in(&verbs).into_iter().next()?;
    let nodes = [Some(node(&verbs, &name)?), node(&sysfs.0.join("class/misc"), "rdma_cm")];
    Some(Rdma { device: read(&verbs.join(name).join("ibdev"))?, nodes: nodes.into_iter().flatten().collect() })
}
