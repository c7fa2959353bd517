//! The files that NVIDIA's driver would have installed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use berth_mock_nvml::state::{Faults, Gpu, State};

use crate::{Machine, device_node, link, profile::parse_address, with_parent, write};

/// Red Hat's folder. Debian's linker looks there only if its cache says so, which puts the cache to the test.
const LIBRARIES: &str = "usr/lib64";
const NVIDIA_MAJOR: u64 = 195;
/// Assigned at boot on a real machine. This one is reserved for local use.
const UVM_MAJOR: u64 = 120;

/// The built files that go into a driver root.
pub struct Binaries {
    pub nvml: PathBuf,
    pub nvidia_smi: PathBuf,
}

impl Binaries {
    /// From Cargo's output folder, where the running program is too.
    pub fn beside_this_program() -> Result<Self> {
        let program = std::env::current_exe()?;
        Ok(Self {
            nvml: program.with_file_name("libberth_mock_nvml.so"),
            nvidia_smi: program.with_file_name("mock-nvidia-smi"),
        })
    }
}

pub fn create(machine: &Machine, binaries: &Binaries) -> Result<()> {
    let (Some(driver), Some(model)) = (&machine.profile.driver, &machine.profile.gpu) else { return Ok(()) };
    let root = machine.root.join("driver");

    let mut gpus = Vec::new();
    for (minor, slot) in (0..).zip(machine.profile.gpus()) {
        let uuid = format!("GPU-{:08x}-0000-4000-8000-{minor:012x}", machine.number);
        gpus.push(Gpu { uuid, minor, pci: parse_address(slot.address()).context("bad PCI address")? });
        device_node(&root.join(format!("dev/nvidia{minor}")), NVIDIA_MAJOR, minor.into())?;
    }
    gpus.sort_by_key(|gpu| gpu.pci);
    device_node(&root.join("dev/nvidiactl"), NVIDIA_MAJOR, 255)?;
    device_node(&root.join("dev/nvidia-uvm"), UVM_MAJOR, 0)?;
    device_node(&root.join("dev/nvidia-uvm-tools"), UVM_MAJOR, 1)?;
    write(&machine.root.join("proc/devices"), format!("{NVIDIA_MAJOR} nvidia\n{UVM_MAJOR} nvidia-uvm\n"))?;

    let (driver_version, cuda_version) = (driver.version.clone(), driver.cuda);
    let state = State { driver_version, cuda_version, model: model.clone(), gpus, faults: Faults::default() };
    write(&State::path(&root, &driver.version), serde_json::to_vec(&state)?)?;

    copy(&binaries.nvidia_smi, &root.join("usr/bin/nvidia-smi"))?;
    // libcuda is the mock under another name: it can be found and loaded, but has none of CUDA's functions.
    for name in ["libcuda", "libnvidia-ml"] {
        let file = format!("{name}.so.{}", driver.version);
        copy(&binaries.nvml, &root.join(LIBRARIES).join(&file))?;
        link(&root.join(LIBRARIES).join(format!("{name}.so.1")), file)?;
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    with_parent(to, || fs::copy(from, to).map(drop)).with_context(|| format!("copying {}", from.display()))
}
