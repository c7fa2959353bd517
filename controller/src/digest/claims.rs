//! What DRA claims cost in quota.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::names::{GPU_CLASS, GPU_DRIVER, GPU_RESOURCE};
use berth_planner::{Amount, Key, PodSet};
use k8s_openapi::api::resource::v1::{Device, DeviceRequest, ResourceClaimSpec, ResourceSlice};

/// The device class and count of each alternative of a request. No count means all of a node's devices.
type Request = Vec<(String, Option<u64>)>;

/// A claim that a pod refers to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// Each pod gets its own.
    Template(Key),
    /// All the pods share it.
    Claim(Key),
}

/// The cluster's claims and templates, and how many GPUs its nodes have.
#[derive(Default)]
pub struct Devices {
    requests: BTreeMap<Source, Vec<Request>>,
    /// By slice: its pool, and the GPUs that it has a part of.
    slices: BTreeMap<String, (String, BTreeSet<String>)>,
    largest_pool: u64,
}

impl Devices {
    /// Like the other setters, returns whether any workload's cost may have changed.
    pub fn set_template(&mut self, key: Key, spec: Option<&ResourceClaimSpec>) -> bool {
        self.set(Source::Template(key), spec)
    }

    pub fn set_claim(&mut self, key: Key, spec: Option<&ResourceClaimSpec>) -> bool {
        self.set(Source::Claim(key), spec)
    }

    pub fn set_slice(&mut self, name: String, slice: Option<&ResourceSlice>) -> bool {
        let card = |device: &Device| device.name.split('-').take(2).collect();
        let gpus = slice.filter(|slice| slice.spec.driver == GPU_DRIVER);
        match gpus.map(|slice| (slice.spec.pool.name.clone(), slice.spec.devices.iter().flatten().map(card).collect()))
        {
            Some(gpus) => self.slices.insert(name, gpus),
            None => self.slices.remove(&name),
        };
        let mut pools = BTreeMap::<_, BTreeSet<_>>::new();
        self.slices.values().for_each(|(pool, gpus)| pools.entry(pool).or_default().extend(gpus));
        let largest = pools.into_values().map(|gpus| gpus.len() as u64).max().unwrap_or(0);
        std::mem::replace(&mut self.largest_pool, largest) != largest
    }

    fn set(&mut self, source: Source, spec: Option<&ResourceClaimSpec>) -> bool {
        let Some(spec) = spec else { return self.requests.remove(&source).is_some() };
        let requests = spec.devices.iter().flat_map(|devices| &devices.requests).flatten();
        let requests: Vec<_> = requests.map(alternatives).collect();
        self.requests.insert(source, requests.clone()) != Some(requests)
    }

    /// Adds the cost of `copies` of a claim to a pod set. Which alternative or node the scheduler will take is not
    /// known, so the dearest is charged.
    pub(super) fn charge(&self, pod_set: &mut PodSet, source: &Source, copies: u32) -> Result<(), String> {
        let missing = || match source {
            Source::Template(key) => format!("ResourceClaimTemplate {key} does not exist; create it"),
            Source::Claim(key) => format!("ResourceClaim {key} does not exist; create it"),
        };
        for request in self.requests.get(source).ok_or_else(missing)? {
            let mut dearest = BTreeMap::<&str, Option<u64>>::new();
            for (class, count) in request {
                let count = count.or(Some(self.largest_pool).filter(|gpus| class == GPU_CLASS && *gpus > 0));
                let known = dearest.entry(class).or_insert(count);
                *known = known.zip(count).map(|(a, b)| a.max(b));
            }
            for (class, count) in dearest {
                let amount = count.map(|count| Amount::units(count).times(copies));
                if class == GPU_CLASS {
                    let unknown = "it claims all of a node's GPUs, and no node offers any by DRA; give a count";
                    *pod_set.requests.entry(GPU_RESOURCE.into()).or_default() += amount.ok_or(unknown)?;
                } else {
                    let total = pod_set.if_covered.entry(class.into()).or_insert(Some(Amount::ZERO));
                    *total = total.zip(amount).map(|(total, amount)| total + amount);
                }
            }
        }
        Ok(())
    }
}

fn alternatives(request: &DeviceRequest) -> Request {
    let cost = |class: &String, mode: &Option<String>, count: Option<i64>| {
        (class.clone(), (mode.as_deref() != Some("All")).then(|| count.unwrap_or(1).unsigned_abs()))
    };
    // Admin access watches a device without taking it.
    let exact = request.exactly.iter().filter(|exact| exact.admin_access != Some(true));
    let exact = exact.map(|each| cost(&each.device_class_name, &each.allocation_mode, each.count));
    let listed = request.first_available.iter().flatten();
    exact.chain(listed.map(|each| cost(&each.device_class_name, &each.allocation_mode, each.count))).collect()
}
