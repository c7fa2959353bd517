//! Nodes, their NICs, and the claims on their devices.

use std::collections::BTreeMap;

use berth_api::{
    claim,
    inventory::Inventory,
    names::{GPU_DRIVER, INVENTORY_ANNOTATION, NIC_DRIVER, TPU_DRIVER},
};
use k8s_openapi::api::{
    core::v1::{Node, Taint},
    resource::v1::{Device, DeviceRequestAllocationResult, ResourceClaim, ResourceSlice},
};
use kube::ResourceExt;

use super::Said;

pub struct Machine {
    pub labels: BTreeMap<String, String>,
    pub is_cordoned: bool,
    pub taints: Vec<Taint>,
    /// Those that are true, by their type.
    pub conditions: BTreeMap<String, Said>,
    pub allocatable: BTreeMap<String, String>,
    /// Versions, as the kubelet gives them.
    pub kubelet: String,
    pub runtime: String,
    pub inventory: Inventory,
}

impl Machine {
    pub fn of(node: Node) -> Self {
        let inventory = node.annotations().get(INVENTORY_ANNOTATION).and_then(|it| serde_json::from_str(it).ok());
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let conditions = status.conditions.into_iter().flatten().filter(|it| it.status == "True");
        let system = status.node_info.unwrap_or_default();
        Self {
            kubelet: system.kubelet_version,
            runtime: system.container_runtime_version,
            labels: node.metadata.labels.unwrap_or_default(),
            is_cordoned: spec.unschedulable == Some(true),
            taints: spec.taints.unwrap_or_default(),
            conditions: conditions
                .map(|it| (it.type_, Said::new(it.reason.unwrap_or_default(), it.message.unwrap_or_default())))
                .collect(),
            allocatable: status.allocatable.into_iter().flatten().map(|(name, it)| (name, it.0)).collect(),
            inventory: inventory.filter(Inventory::is_sound).unwrap_or_default(),
        }
    }
}

pub struct Nics {
    pub node: String,
    pub devices: Vec<Device>,
}

impl Nics {
    pub fn of(ResourceSlice { spec, .. }: ResourceSlice) -> Self {
        let devices = spec.devices.filter(|_| spec.driver == NIC_DRIVER).unwrap_or_default();
        Self { node: spec.node_name.unwrap_or_default(), devices }
    }
}

pub struct Claim {
    /// The names of those that may use it.
    pub pods: Vec<String>,
    /// Those of Berth's drivers that it takes. Their pool is their node.
    pub devices: Vec<DeviceRequestAllocationResult>,
}

impl Claim {
    pub fn of(claim: ResourceClaim) -> Self {
        let status = claim.status.unwrap_or_default();
        let pods = status.reserved_for.into_iter().flatten().filter(|it| it.resource == "pods").map(|it| it.name);
        let devices = status.allocation.and_then(|it| it.devices?.results).into_iter().flatten();
        let is_ours = |it: &DeviceRequestAllocationResult| [GPU_DRIVER, TPU_DRIVER, NIC_DRIVER].contains(&&*it.driver);
        Self { pods: pods.collect(), devices: devices.filter(|it| is_ours(it) && claim::takes(it)).collect() }
    }
}
