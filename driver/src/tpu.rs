//! Google's TPU chips, which programs open through VFIO. sysfs has all that there is to know of them.

use std::{fs, path::Path};

use crate::{
    DeviceNode,
    pci::{Address, Function, Sysfs},
};

const GOOGLE: u16 = 0x1ae0;
const V6E: u16 = 0x006f;

#[derive(Clone, Debug, PartialEq)]
pub struct Tpu {
    pub address: Address,
    /// Its place among the machine's chips.
    pub index: u32,
    pub generation: &'static str,
    /// Its IOMMU group's, and VFIO's own. Absent while the chip is not bound to vfio-pci.
    pub nodes: Option<[DeviceNode; 2]>,
}

impl Function {
    pub fn tpu_generation(&self) -> Option<&'static str> {
        (self.vendor == GOOGLE && self.device == V6E).then_some("v6e")
    }
}

/// `functions` are from [`Sysfs::functions`].
pub fn survey(sysfs: &Sysfs, functions: &[Function]) -> Vec<Tpu> {
    let chips = functions.iter().filter_map(|function| Some((function.address, function.tpu_generation()?)));
    let tpu = |(index, (address, generation))| Tpu { address, index, generation, nodes: nodes(sysfs, address) };
    (0..).zip(chips).map(tpu).collect()
}

fn nodes(sysfs: &Sysfs, address: Address) -> Option<[DeviceNode; 2]> {
    let linked = |name| Some(fs::read_link(sysfs.folder(address).join(name)).ok()?.file_name()?.to_str()?.to_owned());
    linked("driver").filter(|driver| driver == "vfio-pci")?;
    let node = |class, name: &str| DeviceNode::listed(&sysfs.0.join(class), name, Path::new("/dev/vfio"));
    Some([node("class/vfio", &linked("iommu_group")?)?, node("class/misc", "vfio")?])
}
