//! NVIDIA GPUs: the driver's files, and what NVML says of each card.

mod install;
mod nvml;

use std::path::{Path, PathBuf};

pub use install::{DriverFile, Install, Library};
use nvml_wrapper::{Nvml, error::NvmlError};

use crate::{DeviceNode, pci};

/// The major number of `/dev/nvidia*`, fixed by Linux's device registry.
const MAJOR: u64 = 195;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no libnvidia-ml.so.1 under {0:?}; install NVIDIA's driver, or add its folder to the driver roots")]
    NoDriver(Vec<PathBuf>),
    #[error("cannot start NVML from {}", .0.display())]
    Start(PathBuf, #[source] NvmlError),
    #[error("NVML cannot report the {0}")]
    Query(&'static str, #[source] NvmlError),
    #[error("NVML reports a bad address")]
    Address(#[from] pci::BadAddress),
    #[error("the driver under {} has no {file}; its installation is incomplete", .root.display())]
    Missing { root: PathBuf, file: String },
    #[error("CUDA needs the kernel module nvidia-uvm; run `modprobe nvidia-uvm` on the node")]
    NoUvm,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub uuid: String,
    /// The N of `/dev/nvidiaN`, which need not be NVML's index.
    pub minor: u32,
    pub address: pci::Address,
    pub product: String,
    pub brand: &'static str,
    pub architecture: &'static str,
    pub compute_capability: (i32, i32),
    /// In bytes. Unknown on parts that share the host's memory.
    pub memory: Option<u64>,
    pub addressing_mode: Option<&'static str>,
    /// `<cluster UUID>.<clique id>`, on a fabric that spans machines.
    pub clique: Option<String>,
    /// Absent on a card that has no MIG.
    pub mig_enabled: Option<bool>,
}

impl Gpu {
    pub fn device_node(&self) -> DeviceNode {
        DeviceNode { path: format!("/dev/nvidia{}", self.minor).into(), major: MAJOR, minor: self.minor.into() }
    }
}

/// One look at the driver and its cards.
pub struct Survey {
    pub install: Install,
    pub gpus: Vec<Gpu>,
    /// The cards that did not answer, by NVML's index.
    pub failed: Vec<(u32, Error)>,
}

pub struct Driver {
    nvml: Nvml,
    location: install::Location,
}

impl Driver {
    /// Loads NVML from the first of `roots` where it starts. Those are paths of the host, whose `/` is at `host`.
    pub fn load(host: &Path, roots: &[PathBuf]) -> Result<Self, Error> {
        let mut failure = None;
        for location in roots.iter().flat_map(|root| install::Location::search(host, root)) {
            let library = location.nvml();
            match Nvml::builder().lib_path(library.as_os_str()).init() {
                Ok(nvml) => return Ok(Self { nvml, location }),
                Err(error) => failure = failure.or(Some(Error::Start(library, error))),
            }
        }
        Err(failure.unwrap_or_else(|| Error::NoDriver(roots.to_vec())))
    }

    pub fn survey(&self) -> Result<Survey, Error> {
        let version = self.nvml.sys_driver_version().map_err(|error| Error::Query("driver version", error))?;
        let cuda = nvml::cuda_version(&self.nvml).map_err(|error| Error::Query("CUDA version", error))?;
        let count = self.nvml.device_count().map_err(|error| Error::Query("number of GPUs", error))?;
        let install = self.location.install(version, (cuda / 1000, cuda % 1000 / 10))?;
        let mut survey = Survey { install, gpus: Vec::new(), failed: Vec::new() };
        for index in 0..count {
            match nvml::describe(&self.nvml, index) {
                Ok(gpu) => survey.gpus.push(gpu),
                Err(error) => survey.failed.push((index, error)),
            }
        }
        survey.gpus.sort_by_key(|gpu| gpu.address);
        Ok(survey)
    }
}
