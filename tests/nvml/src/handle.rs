//! Handles of GPUs, GPU instances and compute instances. Each holds its ids, plus one so that none is null.

use crate::{
    call::*,
    partitions::{Compute, Instance},
    state::Gpu,
};

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    pub fn of(gpu: &Gpu) -> Self {
        Self(gpu.minor as usize + 1)
    }

    pub fn with_instance(self, id: u32) -> Self {
        Self(self.0 | (id as usize + 1) << 16)
    }

    pub fn with_compute(self, id: u32) -> Self {
        Self(self.0 | (id as usize + 1) << 24)
    }

    pub fn pointer<T>(self) -> *mut T {
        std::ptr::without_provenance_mut(self.0)
    }

    pub fn gpu(self, state: &Machine) -> Outcome<&Gpu> {
        let gpu = state.gpus.iter().find(|gpu| Self::of(gpu) == self).ok_or(INVALID_ARGUMENT)?;
        if state.faults.hung.contains(&gpu.minor) {
            Machine::once(|now| now.faults.hung.contains(&gpu.minor))?;
        }
        if state.faults.lost.contains(&gpu.minor) { Err(GPU_IS_LOST) } else { Ok(gpu) }
    }

    pub fn instance(self, state: &Machine) -> Outcome<(&Gpu, &Instance)> {
        let gpu = Self(self.0 & 0xffff).gpu(state)?;
        let found = gpu.instances.iter().find(|instance| Self::of(gpu).with_instance(instance.id) == self);
        Ok((gpu, found.ok_or(INVALID_ARGUMENT)?))
    }

    /// A compute instance's handle serves as its MIG device's too.
    pub fn compute(self, state: &Machine) -> Outcome<(&Gpu, &Instance, &Compute)> {
        let outer = Self(self.0 & 0xff_ffff);
        let (gpu, instance) = outer.instance(state)?;
        let found = instance.computes.iter().find(|compute| outer.with_compute(compute.id) == self);
        Ok((gpu, instance, found.ok_or(INVALID_ARGUMENT)?))
    }
}
