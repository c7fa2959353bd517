//! All that the agent knows at one moment. What it publishes and offers is a function of this.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_api::names::{GPU_DRIVER, NIC_DRIVER};
use berth_driver::{
    gpu::{Gpu, Install},
    nic::Nic,
    pci::{self, Function},
    rail::Rails,
};

use crate::ledger::{Interface, Records};

/// The DRA drivers that the agent is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Driver {
    Gpu,
    Nic,
}

impl Driver {
    pub const ALL: [Self; 2] = [Self::Gpu, Self::Nic];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => GPU_DRIVER,
            Self::Nic => NIC_DRIVER,
        }
    }
}

/// The parts that are `None` have not been looked at yet, which is not the same as having found nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub node: Option<Node>,
    pub machine: Option<Machine>,
    pub gpus: Option<Gpus>,
    pub records: Records,
    /// While the runtime ignores CDI, nothing is offered.
    pub cdi_off: bool,
    /// The UUIDs of GPUs that are offered nowhere, on their way from one interface to the other.
    pub withdrawn: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub addresses: Vec<IpAddr>,
}

/// From sysfs and netlink.
#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    pub product: Option<String>,
    pub functions: Vec<Function>,
    pub rails: Rails,
    pub free_nics: Vec<Nic>,
}

/// From NVML.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpus {
    pub install: Option<Install>,
    pub cards: Vec<Gpu>,
}

impl View {
    pub fn cards(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus.iter().flat_map(|gpus| &gpus.cards)
    }

    /// A card in MIG mode cannot be used whole.
    pub fn offered(&self, interface: Interface) -> impl Iterator<Item = &Gpu> {
        self.cards().filter(move |gpu| {
            self.records.interfaces.get(&gpu.uuid) == Some(&interface)
                && !self.withdrawn.contains(&gpu.uuid)
                && !self.cdi_off
                && gpu.mig_enabled != Some(true)
        })
    }

    /// In PCI order. One that is claimed appears as it was on the host, wherever it is now.
    pub fn nics(&self) -> Vec<&Nic> {
        let free = self.machine.iter().flat_map(|machine| &machine.free_nics);
        let by_address: BTreeMap<_, _> =
            free.chain(self.records.held_nics()).map(|nic| (nic.function.address, nic)).collect();
        by_address.into_values().collect()
    }

    pub fn function(&self, address: pci::Address) -> Option<&Function> {
        self.machine.as_ref()?.functions.iter().find(|function| function.address == address)
    }

    pub fn rail(&self, address: pci::Address) -> Option<u32> {
        self.machine.as_ref()?.rails.get(&address).copied()
    }
}

/// The name of a GPU in its ResourceSlice.
pub fn gpu_name(gpu: &Gpu) -> String {
    format!("gpu-{}", gpu.minor)
}

pub fn nic_name(nic: &Nic) -> String {
    format!("pci-{}", nic.function.address).replace([':', '.'], "-")
}
