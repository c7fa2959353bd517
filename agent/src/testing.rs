//! A small node for unit tests: GPU-0 is claimed, GPU-1 is free, GPU-2 is the device plugin's, and a NIC is in a pod.

use berth_driver::{
    DeviceNode,
    gpu::{DriverFile, Gpu, Install, Library},
    pci::Function,
};

use crate::{
    ledger::Records,
    view::{Gpus, Machine, Node, View},
};

pub const LEDGER_V1: &str = include_str!("ledger/v1.json");

pub fn records() -> Records {
    serde_json::from_value(serde_json::from_str::<serde_json::Value>(LEDGER_V1).unwrap()["records"].take()).unwrap()
}

pub fn gpus() -> Gpus {
    let gpu = |minor| Gpu {
        uuid: format!("GPU-{minor}"),
        minor,
        address: format!("0000:8{minor}:00.0").parse().unwrap(),
        product: "NVIDIA H100 80GB HBM3".into(),
        brand: "Nvidia",
        architecture: "Hopper",
        compute_capability: (9, 0),
        memory: Some(81920 << 20),
        addressing_mode: Some("HMM"),
        clique: Some("00000000-0000-0000-0000-000000000001.7".into()),
        mig_enabled: Some(false),
    };
    let file = |path: &str| DriverFile { on_host: format!("/driver{path}").into(), in_container: path.into() };
    let install = Install {
        version: "550.163.01".into(),
        cuda_version: (12, 4),
        control_nodes: vec![DeviceNode { path: "/dev/nvidiactl".into(), major: 195, minor: 255 }],
        libraries: vec![Library { file: file("/usr/lib64/libcuda.so.550.163.01"), links: vec!["libcuda.so.1".into()] }],
        files: vec![file("/usr/bin/nvidia-smi")],
    };
    Gpus { install: Some(install), cards: (0..3).map(gpu).collect() }
}

pub fn view() -> View {
    let (gpus, records) = (gpus(), records());
    let nic = records.held_nics().next().unwrap().function.clone();
    let functions: Vec<_> =
        gpus.cards.iter().map(|gpu| Function { address: gpu.address, class: 0x0302, ..nic.clone() }).collect();
    let rails = functions.iter().map(|it| it.address).zip(0..).chain([(nic.address, 0)]).collect();
    View {
        node: Some(Node { name: "node-1".into(), ..Node::default() }),
        machine: Some(Machine {
            product: Some("Google Compute Engine".into()),
            functions,
            rails,
            free_nics: Vec::new(),
        }),
        gpus: Some(gpus),
        records,
        ..View::default()
    }
}
