//! Pairs GPUs with their nearest NICs.
//!
//! Only the PCI tree is used, not what NVML or netlink show at the moment. So the numbers hold while a GPU is
//! lost or a NIC is in a pod, and are the same on every machine of a type.

use std::collections::BTreeMap;

use crate::pci::{Address, Function};

pub type Rails = BTreeMap<Address, u32>;

/// A NIC that is not the host's uplink.
pub struct Candidate<'a> {
    pub function: &'a Function,
    pub rdma: bool,
}

/// Gives a rail to every GPU, and to each NIC that is a GPU's nearest. Both lists are in PCI order.
pub fn assign(gpus: &[&Function], nics: &[Candidate<'_>]) -> Rails {
    let any_rdma = nics.iter().any(|nic| nic.rdma);
    let nics: Vec<_> = nics.iter().filter(|nic| nic.rdma == any_rdma).collect();
    let best = |nic: &Candidate<'_>| gpus.iter().map(|gpu| closeness(gpu, nic)).max();

    // GPUs with the same nearest NICs form a group, and divide those NICs in order.
    let mut groups: Vec<(Vec<Address>, Vec<Address>)> = Vec::new();
    for gpu in gpus {
        // A NIC is not lent to a distant GPU when it has a nearer one.
        let own = || nics.iter().filter(|nic| best(nic) == Some(closeness(gpu, nic)));
        let closest = own().map(|nic| closeness(gpu, nic)).max().filter(|closest| *closest > 0);
        let nearest: Vec<_> =
            own().filter(|nic| Some(closeness(gpu, nic)) == closest).map(|nic| nic.function.address).collect();
        match groups.iter_mut().find(|(_, nics)| *nics == nearest && !nics.is_empty()) {
            Some((gpus, _)) => gpus.push(gpu.address),
            None => groups.push((vec![gpu.address], nearest)),
        }
    }

    let (mut rails, mut first) = (Rails::new(), 0);
    for (gpus, nics) in groups {
        let count = gpus.len().min(nics.len()).max(1);
        for members in [gpus, nics] {
            for (position, address) in members.iter().enumerate() {
                let rail = first + position * count / members.len();
                rails.entry(*address).or_insert(u32::try_from(rail).unwrap_or(u32::MAX));
            }
        }
        first += count;
    }
    rails
}

/// 0 for unrelated, 1 for the same NUMA node, and more for each level of the PCI tree in common.
fn closeness(gpu: &Function, nic: &Candidate<'_>) -> usize {
    let shared = gpu.ancestors.iter().zip(&nic.function.ancestors).take_while(|(a, b)| a == b).count();
    let same_node = gpu.numa_node.is_some() && gpu.numa_node == nic.function.numa_node;
    match shared {
        // A plain NIC that merely shares a root or a socket with a GPU is the host's, not the GPU's.
        0 | 1 if !nic.rdma => 0,
        0 => usize::from(same_node),
        _ => 1 + shared,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Devices are (bus, path, NUMA node). Returns the rails of the GPUs and of the NICs.
    fn rails(gpus: &[(u8, &str, u32)], nics: &[(u8, &str, u32)], rdma: bool) -> [Vec<Option<u32>>; 2] {
        let functions = |devices: &[(u8, &str, u32)]| -> Vec<Function> {
            let function = |&(bus, path, node): &(u8, &str, u32)| Function {
                address: format!("0:{bus:x}:0.0").parse().unwrap(),
                ancestors: path.split('/').map(str::to_owned).collect(),
                numa_node: Some(node),
                class: 0,
                vendor: 0,
                device: 0,
                subsystem: 0,
            };
            devices.iter().map(function).collect()
        };
        let (gpus, nics) = (functions(gpus), functions(nics));
        let candidates: Vec<_> = nics.iter().map(|function| Candidate { function, rdma }).collect();
        let rails = assign(&gpus.iter().collect::<Vec<_>>(), &candidates);
        [gpus, nics].map(|functions| functions.iter().map(|f| rails.get(&f.address).copied()).collect())
    }

    #[test]
    fn a_gpu_with_several_nics_keeps_them_all() {
        let nics = [(1, "a/s", 0), (2, "a/s", 0), (4, "b/s", 0), (5, "b/s", 0)];
        let [gpus, nics] = rails(&[(3, "a/s", 0), (6, "b/s", 0)], &nics, true);
        assert_eq!((gpus, nics), (vec![Some(0), Some(1)], vec![Some(0), Some(0), Some(1), Some(1)]));
    }

    #[test]
    fn a_storage_nic_further_away_gets_no_rail() {
        let [_, nics] = rails(&[(3, "a/s/t", 0)], &[(2, "a/s/t", 0), (9, "a/s", 0)], true);
        assert_eq!(nics, [Some(0), None]);
    }

    #[test]
    fn a_gpu_without_a_nic_does_not_take_its_neighbours() {
        let [gpus, nics] = rails(&[(1, "a/s", 0), (3, "b/s", 0)], &[(4, "b/s", 0)], true);
        assert_eq!((gpus, nics), (vec![Some(0), Some(1)], vec![Some(1)]));
    }

    #[test]
    fn a_plain_nic_on_the_same_root_is_no_data_nic() {
        let [gpus, nics] = rails(&[(1, "a", 0), (2, "a", 0)], &[(3, "a", 0)], false);
        assert_eq!((gpus, nics), (vec![Some(0), Some(1)], vec![None]));
    }
}
