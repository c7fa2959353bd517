//! The rules of MIG on a card with seven compute slices and eight of memory. They are written apart from the
//! product's, which they judge.

use serde::{Deserialize, Serialize};

use crate::{
    call::*,
    state::{Gpu, State},
};

/// The number of profile indexes that driver 580 knows.
pub(crate) const INDEXES: u32 = 17;

/// What differs between models. Profiles spell it the same way.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub id: u32,
    pub name: String,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    pub multiprocessors: u32,
}

pub struct Geometry {
    pub index: u32,
    pub slices: u32,
    pub size: u32,
    pub starts: &'static [u32],
    pub most: u32,
    pub ofa: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Instance {
    pub id: u32,
    pub profile: u32,
    pub start: u32,
    pub computes: Vec<Compute>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compute {
    pub id: u32,
    pub slices: u32,
}

pub fn geometry(id: u32) -> Outcome<Geometry> {
    let (index, slices, size, starts, most, ofa): (_, _, _, &[u32], _, _) = match id {
        19 => (0, 1, 1, &[0, 1, 2, 3, 4, 5, 6], 7, 0),
        20 => (7, 1, 1, &[0, 1, 2, 3, 4, 5, 6], 1, 1),
        15 => (9, 1, 2, &[0, 2, 4, 6], 4, 0),
        14 => (1, 2, 2, &[0, 2, 4], 3, 0),
        9 => (2, 3, 4, &[0, 4], 2, 0),
        5 => (3, 4, 4, &[0], 1, 0),
        0 => (4, 7, 8, &[0], 1, 1),
        _ => return Err(INVALID_ARGUMENT),
    };
    Ok(Geometry { index, slices, size, starts, most, ofa })
}

/// The minor number of the capability that opens a GPU instance, or a compute instance in it.
pub fn capability(gpu: u32, instance: u32, compute: Option<u32>) -> u32 {
    3 + 135 * gpu + 9 * instance + compute.map_or(0, |id| id + 1)
}

impl State {
    pub(crate) fn profile(&self, id: u32) -> Outcome<&Profile> {
        self.model.mig.iter().find(|profile| profile.id == id).ok_or(INVALID_ARGUMENT)
    }
}

impl Gpu {
    /// Returns the instance's id.
    pub fn add_instance(&mut self, profile: u32, start: u32) -> Outcome<u32> {
        let wanted = geometry(profile)?;
        if !self.mig {
            return Err(NOT_SUPPORTED);
        }
        if !wanted.starts.contains(&start) {
            return Err(INVALID_ARGUMENT);
        }
        let overlaps = |other: &Instance| {
            geometry(other.profile).is_ok_and(|it| other.start < start + wanted.size && start < other.start + it.size)
        };
        let alike = self.instances.iter().filter(|other| other.profile == profile).count();
        if self.instances.iter().any(overlaps) || alike >= wanted.most as usize {
            return Err(INSUFFICIENT_RESOURCES);
        }
        // The hardware's ids say nothing of the placement either.
        let id = (0..15).rev().find(|id| self.instances.iter().all(|it| it.id != *id)).ok_or(INSUFFICIENT_RESOURCES)?;
        self.instances.push(Instance { id, profile, start, computes: Vec::new() });
        Ok(id)
    }

    pub fn instance_mut(&mut self, id: u32) -> Outcome<&mut Instance> {
        self.instances.iter_mut().find(|instance| instance.id == id).ok_or(INVALID_ARGUMENT)
    }
}

impl Instance {
    /// Returns the compute instance's id.
    pub fn add_compute(&mut self, slices: u32) -> Outcome<u32> {
        if self.computes.iter().map(|compute| compute.slices).sum::<u32>() + slices > geometry(self.profile)?.slices {
            return Err(INSUFFICIENT_RESOURCES);
        }
        let id = (0..8).find(|id| self.computes.iter().all(|it| it.id != *id)).ok_or(INSUFFICIENT_RESOURCES)?;
        self.computes.push(Compute { id, slices });
        Ok(id)
    }

    pub fn uuid(&self, gpu: &Gpu, compute: &Compute) -> String {
        let (machine, rest) = (&gpu.uuid[4..12], &gpu.uuid[22..]);
        format!("MIG-{machine}-{:02x}{:02x}-5{:03x}{rest}", self.profile, self.start, compute.id)
    }
}
