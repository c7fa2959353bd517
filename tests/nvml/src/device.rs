//! The calls about one GPU.

use std::ffi::{c_char, c_int, c_uint};

use nvml_wrapper_sys::bindings as sys;

use crate::{
    call::*,
    state::{Gpu, State},
};

/// An `nvmlDevice_t`: the GPU's minor plus one, so that it is never null.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
struct Handle(usize);

impl Handle {
    fn of(gpu: &Gpu) -> Self {
        Self(gpu.minor as usize + 1)
    }

    fn gpu(self, state: &State) -> Outcome<&Gpu> {
        let gpu = state.gpus.iter().find(|gpu| Self::of(gpu) == self).ok_or(INVALID_ARGUMENT)?;
        if state.faults.lost.contains(&gpu.minor) { Err(GPU_IS_LOST) } else { Ok(gpu) }
    }
}

fn open(state: &State, gpu: &Gpu, out: &Out<Handle>) -> Outcome {
    out.put(Handle::of(Handle::of(gpu).gpu(state)?))
}

fn memory(state: &State, device: Handle) -> Outcome<u64> {
    device.gpu(state)?;
    Ok(u64::from(state.model.memory_mib.ok_or(NOT_SUPPORTED)?) << 20)
}

export! {
    fn nvmlDeviceGetHandleByIndex_v2(state, index: c_uint, out: Out<Handle>) {
        open(state, state.gpus.get(index as usize).ok_or(INVALID_ARGUMENT)?, &out)
    }

    fn nvmlDeviceGetHandleByUUID(state, uuid: Text, out: Out<Handle>) {
        let uuid = uuid.get()?;
        open(state, state.gpus.iter().find(|gpu| gpu.uuid == uuid).ok_or(NOT_FOUND)?, &out)
    }

    fn nvmlDeviceGetIndex(state, device: Handle, out: Out<c_uint>) {
        let minor = device.gpu(state)?.minor;
        out.put((0..).zip(&state.gpus).find(|(_, gpu)| gpu.minor == minor).ok_or(INVALID_ARGUMENT)?.0)
    }

    fn nvmlDeviceGetUUID(state, device: Handle, out: Out<c_char>, capacity: c_uint) {
        out.put_text(&device.gpu(state)?.uuid, capacity)
    }

    fn nvmlDeviceGetMinorNumber(state, device: Handle, out: Out<c_uint>) {
        out.put(device.gpu(state)?.minor)
    }

    fn nvmlDeviceGetName(state, device: Handle, out: Out<c_char>, capacity: c_uint) {
        device.gpu(state)?;
        out.put_text(&state.model.name, capacity)
    }

    fn nvmlDeviceGetBrand(state, device: Handle, out: Out<c_uint>) {
        device.gpu(state)?;
        out.put(state.model.brand as c_uint)
    }

    fn nvmlDeviceGetArchitecture(state, device: Handle, out: Out<c_uint>) {
        device.gpu(state)?;
        out.put(state.model.architecture as c_uint)
    }

    fn nvmlDeviceGetCudaComputeCapability(state, device: Handle, major: Out<c_int>, minor: Out<c_int>) {
        device.gpu(state)?;
        major.put(state.model.compute_capability.0)?;
        minor.put(state.model.compute_capability.1)
    }

    fn nvmlDeviceGetMemoryInfo(state, device: Handle, out: Out<sys::nvmlMemory_t>) {
        let total = memory(state, device)?;
        out.put(sys::nvmlMemory_t { total, free: total, used: 0 })
    }

    fn nvmlDeviceGetMemoryInfo_v2(state, device: Handle, out: Out<sys::nvmlMemory_v2_t>) {
        let total = memory(state, device)?;
        out.put(sys::nvmlMemory_v2_t { version: out.version(2)?, total, reserved: 0, free: total, used: 0 })
    }

    fn nvmlDeviceGetPciInfo_v3(state, handle: Handle, out: Out<sys::nvmlPciInfo_t>) {
        let (domain, bus, device) = handle.gpu(state)?.pci;
        let mut info = sys::nvmlPciInfo_t {
            domain,
            bus,
            device,
            pciDeviceId: u32::from(state.model.pci_device) << 16 | 0x10de,
            pciSubSystemId: 0,
            busIdLegacy: [0; 16],
            busId: [0; 32],
        };
        fill(&mut info.busIdLegacy, &format!("{domain:04X}:{bus:02X}:{device:02X}.0"))?;
        fill(&mut info.busId, &format!("{domain:08X}:{bus:02X}:{device:02X}.0"))?;
        out.put(info)
    }

    fn nvmlDeviceGetMigMode(state, device: Handle, current: Out<c_uint>, pending: Out<c_uint>) {
        device.gpu(state)?;
        state.model.mig.then_some(()).ok_or(NOT_SUPPORTED)?;
        current.put(sys::NVML_DEVICE_MIG_DISABLE)?;
        pending.put(sys::NVML_DEVICE_MIG_DISABLE)
    }

    fn nvmlDeviceGetAddressingMode(state, device: Handle, out: Out<sys::nvmlDeviceAddressingMode_t>) {
        device.gpu(state)?;
        let value = state.model.addressing_mode.ok_or(NOT_SUPPORTED)? as c_uint;
        out.put(sys::nvmlDeviceAddressingMode_t { version: out.version(1)?, value })
    }

    fn nvmlDeviceGetGpuFabricInfo(state, device: Handle, out: Out<sys::nvmlGpuFabricInfo_t>) {
        const COMPLETED: u8 = 3;
        device.gpu(state)?;
        let fabric = state.model.fabric.ok_or(NOT_SUPPORTED)?;
        let clusterUuid = u128::from(fabric.cluster).to_be_bytes();
        out.put(sys::nvmlGpuFabricInfo_t { clusterUuid, status: SUCCESS, cliqueId: fabric.clique, state: COMPLETED })
    }
}
