//! What a card is doing, and for whom.

use nvml_wrapper::{
    enum_wrappers::device::{MemoryError, TemperatureSensor},
    error::NvmlError,
};
use nvml_wrapper_sys::bindings as sys;

use super::{
    Card, Error,
    nvml::{blank, call, optional, version},
};

/// What a card does not measure is absent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Load {
    /// In percent of the time. Not measured in MIG mode.
    pub utilization: Option<u32>,
    /// In bytes, without what the driver reserves.
    pub memory_used: Option<u64>,
    pub milliwatts: Option<u32>,
    pub celsius: Option<u32>,
    /// Since the card was last reset.
    pub corrected_errors: Option<u64>,
    pub uncorrectable_errors: Option<u64>,
    /// The bytes used in each GPU instance, by its id.
    pub instances: Vec<(u32, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process {
    /// In the host's PID namespace.
    pub pid: u32,
    /// In bytes.
    pub memory: u64,
    /// The id of its GPU instance.
    pub instance: Option<u32>,
}

impl Card {
    pub fn load(&self) -> Result<Load, Error> {
        let (device, mut instances) = (self.device(), Vec::new());
        for (handle, id, _) in self.mig_devices()? {
            instances.extend(self.memory(handle)?.map(|memory| (id, memory.used)));
        }
        Ok(Load {
            utilization: optional("utilization", device.utilization_rates())?.map(|rates| rates.gpu),
            memory_used: self.memory(self.handle())?.map(|memory| memory.used),
            milliwatts: optional("power", device.power_usage())?,
            celsius: optional("temperature", device.temperature(TemperatureSensor::Gpu))?,
            corrected_errors: self.ecc_errors(MemoryError::Corrected)?,
            uncorrectable_errors: self.ecc_errors(MemoryError::Uncorrected)?,
            instances,
        })
    }

    /// Those that compute, by themselves or through MPS, or draw.
    pub fn processes(&self) -> Result<Vec<Process>, Error> {
        let (driver, device) = (&self.driver, self.handle());
        let mut all = [
            list(|count, infos| call!(driver, nvmlDeviceGetComputeRunningProcesses_v3(device, count, infos)))?,
            list(|count, infos| call!(driver, nvmlDeviceGetMPSComputeRunningProcesses_v3(device, count, infos)))?,
            list(|count, infos| call!(driver, nvmlDeviceGetGraphicsRunningProcesses_v3(device, count, infos)))?,
        ]
        .concat();
        all.sort_by_key(|process| (process.pid, process.instance));
        all.dedup_by_key(|process| (process.pid, process.instance));
        Ok(all)
    }

    /// Of the card, or of one of its MIG devices. The call's first version counts the driver's reserve as used.
    pub(super) fn memory(&self, device: sys::nvmlDevice_t) -> Result<Option<sys::nvmlMemory_v2_t>, Error> {
        let mut memory = sys::nvmlMemory_v2_t { version: version::<sys::nvmlMemory_v2_t>(2), ..blank() };
        Ok(optional("memory", call!(self.driver, nvmlDeviceGetMemoryInfo_v2(device, &raw mut memory)))?
            .map(|()| memory))
    }
}

fn list(ask: impl Fn(*mut u32, *mut sys::nvmlProcessInfo_t) -> Result<(), NvmlError>) -> Result<Vec<Process>, Error> {
    let with_room = |mut count: u32| {
        let mut infos = vec![blank::<sys::nvmlProcessInfo_t>(); count as usize];
        ask(&raw mut count, infos.as_mut_ptr())?;
        infos.truncate(count as usize);
        Ok(infos)
    };
    let infos = match with_room(64) {
        Err(NvmlError::InsufficientSize(_)) => with_room(4096),
        infos => infos,
    };
    let process = |info: sys::nvmlProcessInfo_t| Process {
        pid: info.pid,
        // All ones stands for "not known", here and in the id.
        memory: if info.usedGpuMemory == u64::MAX { 0 } else { info.usedGpuMemory },
        instance: Some(info.gpuInstanceId).filter(|id| *id != u32::MAX),
    };
    Ok(optional("processes", infos)?.into_iter().flatten().map(process).collect())
}
