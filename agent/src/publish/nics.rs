//! Devices as ResourceSlices show them, under the names that NVIDIA's DRA driver and DRANET use.

use std::collections::BTreeMap;

use berth_api::{
    names::{CLIQUE, RAIL},
    quantity,
};
use berth_driver::{
    gpu::{Gpu, Install},
    nic::Nic,
    pci::Function,
};
use k8s_openapi::{
    api::resource::v1::{Device, DeviceAttribute, DeviceCapacity},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::{
    ledger::Interface,
    view::{Driver, View, gpu_name, nic_name},
};

/// The API server refuses a whole slice for one longer string.
const MAX_TEXT: usize = 64;

/// In PCI order, which the scheduler fills from the front. `None` until the hardware has been looked at.
pub fn of(view: &View, driver: Driver) -> Option<Vec<Device>> {
    view.machine.as_ref()?;
    Some(match driver {
        Driver::Gpu => {
            let install = view.gpus.as_ref()?.install.iter().cycle();
            view.offered(Interface::Dra).zip(install).map(|(card, install)| gpu(view, card, install)).collect()
        }
        Driver::Nic => view.nics().into_iter().filter(|_| !view.cdi_off).map(|card| nic(view, card)).collect(),
    })
}

fn gpu(view: &View, gpu: &Gpu, install: &Install) -> Device {
    let (major, minor) = gpu.compute_capability;
    let attributes = [
        ("type", text("gpu")),
        ("uuid", text(&gpu.uuid)),
        ("productName", text(&gpu.product)),
        ("brand", text(gpu.brand)),
        ("architecture", text(gpu.architecture)),
        ("cudaComputeCapability", version(&format!("{major}.{minor}"))),
        ("driverVersion", version(&install.version)),
        ("cudaDriverVersion", version(&format!("{}.{}", install.cuda_version.0, install.cuda_version.1))),
        ("addressingMode", gpu.addressing_mode.and_then(text)),
        ("resource.kubernetes.io/pciBusID", text(&gpu.address.to_string())),
        (CLIQUE, gpu.clique.as_deref().and_then(text)),
    ];
    let memory = gpu.memory.map(|bytes| Quantity(quantity::format("memory", u128::from(bytes) * 1000)));
    let capacity = memory.map(|value| [("memory".to_owned(), DeviceCapacity { value, request_policy: None })].into());
    Device { capacity, ..device(view, gpu_name(gpu), view.function(gpu.address), attributes) }
}

fn nic(view: &View, nic: &Nic) -> Device {
    let (function, settings) = (&nic.function, &nic.link.settings);
    let addresses = |v4: bool| {
        let all = settings.addresses.iter().filter(|address| address.ip.is_ipv4() == v4).map(ToString::to_string);
        // As many whole addresses as fit.
        text(
            &all.reduce(|list, next| if list.len() + next.len() < MAX_TEXT { format!("{list},{next}") } else { list })?,
        )
    };
    let mac: Vec<_> = settings.mac.iter().map(|byte| format!("{byte:02x}")).collect();
    let attributes = [
        ("dra.net/ifName", text(&settings.name)),
        ("dra.net/mac", text(&mac.join(":"))),
        ("dra.net/mtu", int(settings.mtu)),
        ("dra.net/ipv4", addresses(true)),
        ("dra.net/ipv6", addresses(false)),
        ("dra.net/encapsulation", text(&nic.link.encapsulation)),
        ("dra.net/alias", text(&nic.link.alias)),
        ("dra.net/state", text(&nic.link.state)),
        ("dra.net/type", text(&nic.link.kind)),
        ("dra.net/virtual", flag(false)),
        ("dra.net/pciAddress", text(&function.address.to_string())),
        ("dra.net/pciVendor", function.vendor_name().and_then(text)),
        ("dra.net/pciDevice", function.device_name().and_then(text)),
        ("dra.net/pciSubsystem", text(&format!("{:04x}", function.subsystem))),
        ("dra.net/numaNode", function.numa_node.and_then(int)),
        ("dra.net/rdma", flag(nic.rdma.is_some())),
        ("dra.net/rdmaDevice", nic.rdma.as_ref().and_then(|rdma| text(&rdma.device))),
        ("dra.net/sriov", flag(nic.sriov_vfs.is_some())),
        ("dra.net/sriovVfs", nic.sriov_vfs.and_then(int)),
        ("dra.net/isSriovVf", flag(nic.is_vf)),
    ];
    device(view, nic_name(nic), Some(function), attributes)
}

/// Adds the attributes by which a claim matches a GPU with a NIC.
fn device<const N: usize>(
    view: &View,
    name: String,
    function: Option<&Function>,
    own: [(&str, Option<DeviceAttribute>); N],
) -> Device {
    let shared = [
        ("resource.kubernetes.io/pcieRoot", function.and_then(|it| text(it.root()?))),
        ("resource.kubernetes.io/numaNode", function.and_then(|it| int(it.numa_node?))),
        (RAIL, function.and_then(|it| int(view.rail(it.address)?))),
    ];
    let known = own.into_iter().chain(shared).filter_map(|(name, value)| Some((name.to_owned(), value?)));
    Device { name, attributes: Some(BTreeMap::from_iter(known)), ..Device::default() }
}

fn text(text: &str) -> Option<DeviceAttribute> {
    Some(DeviceAttribute {
        string: Some(text[..text.floor_char_boundary(MAX_TEXT)].into()),
        ..DeviceAttribute::default()
    })
}

fn int(number: u32) -> Option<DeviceAttribute> {
    Some(DeviceAttribute { int: Some(number.into()), ..DeviceAttribute::default() })
}

fn flag(flag: bool) -> Option<DeviceAttribute> {
    Some(DeviceAttribute { bool: Some(flag), ..DeviceAttribute::default() })
}

/// A semantic version has three parts and no leading zeros.
fn version(dotted: &str) -> Option<DeviceAttribute> {
    let mut parts = dotted.split('.').chain(["0", "0"]).map(|part| part.parse::<u32>().ok());
    let version = format!("{}.{}.{}", parts.next()??, parts.next()??, parts.next()??);
    Some(DeviceAttribute { version: Some(version), ..DeviceAttribute::default() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::view;

    #[test]
    fn gpu() {
        insta::assert_json_snapshot!(of(&view(), Driver::Gpu).unwrap()[0]);
    }

    #[test]
    fn nic_that_is_in_a_pod() {
        insta::assert_json_snapshot!(of(&view(), Driver::Nic).unwrap());
    }

    #[test]
    fn a_gpu_that_is_withdrawn_partitioned_or_the_plugins_is_left_out() {
        let names = |view: &View| Vec::from_iter(of(view, Driver::Gpu).unwrap().into_iter().map(|device| device.name));
        let mut view = view();
        assert_eq!(names(&view), ["gpu-0", "gpu-1"]);
        view.withdrawn.insert("GPU-1".into());
        assert_eq!(names(&view), ["gpu-0"]);
        view.gpus.as_mut().unwrap().cards[0].mig_enabled = Some(true);
        assert!(names(&view).is_empty());
    }

    #[test]
    fn no_string_is_too_long_for_the_api_server() {
        let mut view = view();
        let link = &mut view.records.nic_claims.get_mut("claim-b").unwrap().nics[0].link;
        link.alias = "é".repeat(100);
        link.settings.addresses = vec![link.settings.addresses[0]; 9];
        let attributes = of(&view, Driver::Nic).unwrap().remove(0).attributes.unwrap();
        assert_eq!(attributes["dra.net/alias"].string, Some("é".repeat(32)));
        assert_eq!(attributes["dra.net/ipv4"].string, Some(["192.168.2.1/24"; 4].join(",")));
    }
}
