//! Nodes, and each of their accelerators and NICs.

use std::collections::BTreeMap;

use berth_api::{
    device::Attributes,
    inventory,
    names::{BLOCK_LABEL, CLIQUE, LAYOUT_LABEL, PCIE_SWITCH, RACK_LABEL, RAIL, RUNTIME_CONDITION, UNHEALTHY_CONDITION},
};
use berth_layout::is_part_of;
use jiff::Timestamp;
use k8s_openapi::api::resource::v1::Device;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::holders::{Holder, Holds};
use crate::{Amount, Kind, Objects, digests::Machine, objects::named};

/// NICs come from [`Kind::ResourceSlice`], for those who want them.
pub const NODES: [Kind; 5] = [Kind::Node, Kind::ResourceClaim, Kind::GpuUsage, Kind::Pod, Kind::Workload];

#[skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub name: String,
    pub ready: bool,
    pub cordoned: bool,
    pub block: Option<String>,
    pub rack: Option<String>,
    pub clique: Option<String>,
    /// The named layout.
    pub layout: String,
    /// What its agent says is wrong, beside the faults of its cards.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub troubles: Vec<String>,
    /// When the loads were last reported.
    pub measured_at: Option<Timestamp>,
    pub accelerators: Vec<Accelerator>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nics: Vec<Nic>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Accelerator {
    pub name: String,
    pub product: String,
    pub memory_bytes: Option<u64>,
    pub layout: String,
    /// While it differs, and what is in its way.
    pub wanted_layout: Option<String>,
    pub blocked: Option<String>,
    pub healthy: bool,
    pub fault: Option<String>,
    /// From 0 to 1.
    pub allocated: Amount,
    /// In percent. Absent if it is not held, not measured yet, or in MIG mode.
    pub load: Option<i32>,
    pub used_bytes: Option<i64>,
    pub holders: Vec<Holder>,
    pub place: Place,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Nic {
    pub name: String,
    pub interface: Option<String>,
    pub rdma: bool,
    pub holder: Option<Holder>,
    pub place: Place,
}

/// Where a device is in its machine.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Place {
    pub numa_node: Option<i64>,
    pub pcie_root: Option<String>,
    pub pcie_switch: Option<String>,
    pub address: Option<String>,
    pub rail: Option<i64>,
}

impl Node {
    /// Whether it has accelerators. One whose agent can find none is worth a look too.
    pub fn is_notable(&self) -> bool {
        !self.accelerators.is_empty() || !self.troubles.is_empty()
    }

    pub fn takes_pods(&self) -> bool {
        self.ready && !self.cordoned
    }

    /// The accelerators that work, and of which nothing is taken.
    pub fn free(&self) -> usize {
        self.accelerators.iter().filter(|it| it.healthy && it.allocated.0 == 0).count()
    }
}

fn text(all: &Attributes, name: &str) -> Option<String> {
    all.get(name)?.string.clone()
}

fn place(all: &Attributes) -> Place {
    let number = |name: &str| all.get(name)?.int;
    Place {
        numa_node: number("resource.kubernetes.io/numaNode"),
        pcie_root: text(all, "resource.kubernetes.io/pcieRoot"),
        pcie_switch: text(all, PCIE_SWITCH),
        address: text(all, "resource.kubernetes.io/pciBusID").or_else(|| text(all, "dra.net/pciAddress")),
        rail: number(RAIL),
    }
}

/// By name, and also those with no accelerator.
pub fn nodes(objects: &Objects) -> Vec<Node> {
    let (holds, mut nics) = (Holds::of(objects), BTreeMap::<_, Vec<_>>::new());
    for slice in objects.slices.values() {
        nics.entry(&slice.node).or_default().extend(slice.devices.iter().map(|it| nic(&holds, &slice.node, it)));
    }
    let node = |name: &String, machine: &Machine| {
        let (label, cards) = (|key: &str| machine.labels.get(key).cloned(), &machine.inventory.accelerators);
        let message = |kind: &str| machine.conditions.get(kind).map(|it| &*it.message);
        let faults = Vec::from_iter(message(UNHEALTHY_CONDITION).into_iter().flat_map(|it| it.split("; ")));
        let others = faults.iter().copied().filter(|fault| !cards.iter().any(|it| is_about(fault, it)));
        Node {
            name: name.clone(),
            ready: machine.conditions.contains_key("Ready"),
            cordoned: machine.is_cordoned,
            block: label(BLOCK_LABEL),
            rack: label(RACK_LABEL),
            clique: label(CLIQUE),
            layout: label(LAYOUT_LABEL).unwrap_or_else(|| "auto".into()),
            troubles: others.chain(message(RUNTIME_CONDITION)).map(Into::into).collect(),
            measured_at: named(&objects.usages, name).and_then(|it| Some(it.status.as_ref()?.measured_at.0.0)),
            accelerators: cards.iter().map(|it| accelerator(&holds, name, machine, it, &faults)).collect(),
            nics: nics.get(name).cloned().unwrap_or_default(),
        }
    };
    objects.nodes.iter().map(|((_, name), machine)| node(name, machine)).collect()
}

fn is_about(fault: &str, card: &inventory::Accelerator) -> bool {
    is_part_of(fault.split(' ').next().unwrap_or_default(), &card.name)
}

fn accelerator(
    holds: &Holds<'_>,
    node: &str,
    machine: &Machine,
    card: &inventory::Accelerator,
    faults: &[&str],
) -> Accelerator {
    let inventory::Type { model, attributes } = &machine.inventory.types[card.r#type];
    let (allocated, holders) = holds.of_card(node, card, model);
    let tpu = || text(attributes, "tpuGen").map(|it| format!("TPU {it}"));
    let faults = Vec::from_iter(faults.iter().copied().filter(|it| is_about(it, card)));
    Accelerator {
        name: card.name.clone(),
        product: text(attributes, "productName").or_else(tpu).unwrap_or_default(),
        memory_bytes: model.memory,
        layout: card.layout.describe(model),
        wanted_layout: card.wanted.as_ref().map(|it| it.describe(model)),
        blocked: card.blocked.clone(),
        healthy: card.healthy,
        fault: Some(faults.join("; ")).filter(|it| !it.is_empty()),
        allocated,
        load: holders.iter().filter_map(|it| it.load).reduce(i32::saturating_add).map(|it| it.clamp(0, 100)),
        used_bytes: holders.iter().filter_map(|it| it.used_bytes).reduce(i64::saturating_add),
        holders,
        place: place(&card.attributes),
    }
}

fn nic(holds: &Holds<'_>, node: &str, device: &Device) -> Nic {
    let all = device.attributes.clone().unwrap_or_default();
    Nic {
        name: device.name.clone(),
        interface: text(&all, "dra.net/ifName"),
        rdma: all.get("dra.net/rdma").is_some_and(|it| it.bool == Some(true)),
        holder: holds.of_nic(node, &device.name),
        place: place(&all),
    }
}
