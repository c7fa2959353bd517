//! Asks NVML about the driver and its cards.

use nvml_wrapper::{
    Device, Nvml,
    enum_wrappers::device::Brand,
    enums::device::DeviceArchitecture,
    error::{NvmlError, nvml_try},
};
use nvml_wrapper_sys::bindings as sys;

use super::{Error, Gpu};

pub(super) fn describe(nvml: &Nvml, index: u32) -> Result<Gpu, Error> {
    let device = required("GPU", nvml.device_by_index(index))?;
    let capability = required("compute capability", device.cuda_compute_capability())?;
    Ok(Gpu {
        uuid: required("UUID", device.uuid())?,
        minor: required("minor number", device.minor_number())?,
        address: required("PCI address", device.pci_info())?.bus_id.parse()?,
        product: required("name", device.name())?,
        brand: optional("brand", device.brand())?.map_or("Unknown", brand),
        architecture: optional("architecture", device.architecture())?.map_or("Unknown", architecture),
        compute_capability: (capability.major, capability.minor),
        memory: optional("memory", device.memory_info())?.map(|memory| memory.total),
        addressing_mode: optional("addressing mode", addressing_mode(&device))?.flatten(),
        clique: optional("NVLink fabric", clique(&device))?.flatten(),
        mig_enabled: optional("MIG mode", device.mig_mode())?.map(|mode| mode.current == sys::NVML_DEVICE_MIG_ENABLE),
    })
}

fn required<T>(what: &'static str, result: Result<T, NvmlError>) -> Result<T, Error> {
    result.map_err(|error| Error::Query(what, error))
}

/// For what an older driver, a simpler card or a newer one than nvml-wrapper knows may be unable to say.
fn optional<T>(what: &'static str, result: Result<T, NvmlError>) -> Result<Option<T>, Error> {
    match result {
        Err(
            NvmlError::NotSupported
            | NvmlError::FunctionNotFound
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::UnexpectedVariant(_),
        ) => Ok(None),
        result => required(what, result).map(Some),
    }
}

/// nvml-wrapper's own call is the second version, which fails unless the linker can find libcuda. The agent's cannot.
#[allow(unsafe_code)]
pub(super) fn cuda_version(nvml: &Nvml) -> Result<i32, NvmlError> {
    let call = nvml.lib().nvmlSystemGetCudaDriverVersion.as_ref().map_err(|_| NvmlError::FunctionNotFound)?;
    let mut version = 0;
    // SAFETY: the call writes one int.
    nvml_try(unsafe { call(&raw mut version) }).map(|()| version)
}

#[allow(unsafe_code)]
fn clique(device: &Device<'_>) -> Result<Option<String>, NvmlError> {
    let call = device.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref().map_err(|_| NvmlError::FunctionNotFound)?;
    let mut info = sys::nvmlGpuFabricInfo_t { clusterUuid: [0; 16], status: 0, cliqueId: 0, state: 0 };
    // SAFETY: the handle is live while `device` is, and `info` is the struct that this call fills.
    nvml_try(unsafe { call(device.handle(), &raw mut info) })?;

    // A baseboard whose NVSwitches reach no other machine completes its registration with a zero UUID.
    let joined = u32::from(info.state) == sys::NVML_GPU_FABRIC_STATE_COMPLETED && nvml_try(info.status).is_ok();
    Ok((joined && info.clusterUuid != [0; 16]).then(|| {
        let hex = format!("{:032x}", u128::from_be_bytes(info.clusterUuid));
        format!("{}-{}-{}-{}-{}.{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..], info.cliqueId)
    }))
}

#[allow(unsafe_code)]
fn addressing_mode(device: &Device<'_>) -> Result<Option<&'static str>, NvmlError> {
    let call = device.nvml().lib().nvmlDeviceGetAddressingMode.as_ref().map_err(|_| NvmlError::FunctionNotFound)?;
    // A versioned struct starts with its size, and its version in the top byte.
    let mut mode = sys::nvmlDeviceAddressingMode_t { version: 8 | 1 << 24, value: 0 };
    // SAFETY: the handle is live while `device` is, and `mode` is the struct that its version field announces.
    nvml_try(unsafe { call(device.handle(), &raw mut mode) })?;
    Ok(["None", "HMM", "ATS"].get(mode.value as usize).copied())
}

/// As NVIDIA's DRA driver spells them, for selectors compare these strings.
fn brand(brand: Brand) -> &'static str {
    match brand {
        Brand::Unknown => "Unknown",
        Brand::Quadro => "Quadro",
        Brand::Tesla => "Tesla",
        Brand::NVS => "NVS",
        Brand::GRID => "Grid",
        Brand::GeForce => "GeForce",
        Brand::Titan => "Titan",
        Brand::VApps => "NvidiaVApps",
        Brand::VPC => "NvidiaVPC",
        Brand::VCS => "NvidiaVCS",
        Brand::VWS => "NvidiaVWS",
        Brand::CloudGaming | Brand::VGaming => "NvidiaCloudGaming",
        Brand::QuadroRTX => "QuadroRTX",
        Brand::NvidiaRTX => "NvidiaRTX",
        Brand::Nvidia => "Nvidia",
        Brand::GeForceRTX => "GeForceRTX",
        Brand::TitanRTX => "TitanRTX",
    }
}

fn architecture(architecture: DeviceArchitecture) -> &'static str {
    match architecture {
        DeviceArchitecture::Kepler => "Kepler",
        DeviceArchitecture::Maxwell => "Maxwell",
        DeviceArchitecture::Pascal => "Pascal",
        DeviceArchitecture::Volta => "Volta",
        DeviceArchitecture::Turing => "Turing",
        DeviceArchitecture::Ampere => "Ampere",
        DeviceArchitecture::Ada => "Ada Lovelace",
        DeviceArchitecture::Hopper => "Hopper",
        DeviceArchitecture::Blackwell => "Blackwell",
        DeviceArchitecture::Unknown => "Unknown",
    }
}
