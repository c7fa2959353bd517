//! The node labels of NVIDIA's GPU feature discovery, which workloads select on. The first card speaks for all.

use berth_api::names::label_value;

use super::{labels::Labels, topology};
use crate::view::View;

pub fn of(view: &View) -> Labels {
    let gpus = view.gpus.as_ref().filter(|gpus| !gpus.cards.is_empty());
    let (gpu, install) = (view.cards().next(), gpus.and_then(|gpus| gpus.install.as_ref()));
    let constant = |value: &str| gpu.map(|_| value.to_owned());
    let driver = |part| install.map(|install| install.version.split('.').nth(part).unwrap_or_default().to_owned());
    let cuda = install.map(|install| install.cuda_version);
    let (cuda_major, cuda_minor) = (cuda.map(|it| it.0.to_string()), cuda.map(|it| it.1.to_string()));
    let machine = view.machine.as_ref().and_then(|machine| machine.product.as_deref());
    let mode = match gpu.and_then(|gpu| view.function(gpu.address)).map(|function| function.class) {
        Some(0x0300) => "graphics",
        Some(0x0302) => "compute",
        _ => "unknown",
    };
    let labels = [
        ("gpu.product", gpu.map(|gpu| gpu.product.clone())),
        ("gpu.count", gpus.map(|gpus| gpus.cards.len().to_string())),
        ("gpu.memory", gpu.and_then(|gpu| gpu.memory).map(|bytes| (bytes >> 20).to_string())),
        ("gpu.family", gpu.map(|gpu| family(gpu.compute_capability).into())),
        ("gpu.compute.major", gpu.map(|gpu| gpu.compute_capability.0.to_string())),
        ("gpu.compute.minor", gpu.map(|gpu| gpu.compute_capability.1.to_string())),
        ("gpu.machine", constant(machine.unwrap_or("unknown"))),
        ("gpu.mode", constant(mode)),
        ("gpu.replicas", constant("1")),
        ("gpu.sharing-strategy", constant("none")),
        ("gpu.clique", gpus.and_then(topology::clique)),
        ("mig.capable", gpus.map(|gpus| gpus.cards.iter().any(|gpu| gpu.mig_enabled.is_some()).to_string())),
        ("mps.capable", constant("false")),
        ("cuda.driver-version.full", install.map(|install| install.version.clone())),
        ("cuda.driver-version.major", driver(0)),
        ("cuda.driver-version.minor", driver(1)),
        ("cuda.driver-version.revision", driver(2)),
        ("cuda.runtime-version.full", cuda.map(|(major, minor)| format!("{major}.{minor}"))),
        ("cuda.runtime-version.major", cuda_major.clone()),
        ("cuda.runtime-version.minor", cuda_minor.clone()),
        // The older spellings.
        ("cuda.driver.major", driver(0)),
        ("cuda.driver.minor", driver(1)),
        ("cuda.driver.rev", driver(2)),
        ("cuda.runtime.major", cuda_major),
        ("cuda.runtime.minor", cuda_minor),
    ];
    labels.into_iter().map(|(key, value)| (format!("nvidia.com/{key}"), value.as_deref().map(label_value))).collect()
}

fn family(compute_capability: (i32, i32)) -> &'static str {
    match compute_capability {
        (3, _) => "kepler",
        (5, _) => "maxwell",
        (6, _) => "pascal",
        (7, ..5) => "volta",
        (7, _) => "turing",
        (8, ..9) => "ampere",
        (8, _) => "ada-lovelace",
        (9, _) => "hopper",
        (10 | 12, _) => "blackwell",
        (13, _) => "rubin",
        _ => "undefined",
    }
}
