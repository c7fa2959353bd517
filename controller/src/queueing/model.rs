//! What the controller remembers: the planner, and each object's present status.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::{
    claim::is_for_one_pod,
    kueue::{ClusterQueue, LocalQueue, ResourceFlavor, Workload},
};
use berth_planner::{Decision, Event, Key, Planner};
use k8s_openapi::api::{
    core::v1::Namespace,
    resource::v1::{ResourceClaim, ResourceClaimTemplate, ResourceSlice},
};

use super::{
    status::Status,
    writer::{Kind, Target, Write},
};
use crate::digest::{self, Devices, WorkloadDigest};

#[derive(Default)]
pub struct Model {
    planner: Planner,
    statuses: BTreeMap<Target, Status>,
    devices: Devices,
    /// The waiting workloads that have claims.
    claimants: BTreeMap<Key, WorkloadDigest>,
    /// The namespaces where claims' prices have changed; `None` for all.
    repriced: BTreeSet<Option<String>>,
    /// The flavors that name a Topology, which is not honoured.
    with_topology: BTreeSet<String>,
}

impl Model {
    pub fn namespace(&mut self, key: Key, object: Option<Namespace>) {
        self.planner.apply(Event::Namespace(key.name, object.map(|it| it.metadata.labels.unwrap_or_default())));
    }

    pub fn flavor(&mut self, key: Key, object: Option<ResourceFlavor>) {
        self.with_topology.remove(&key.name);
        self.with_topology.extend(object.iter().filter(|it| it.spec.topology_name.is_some()).map(|_| key.name.clone()));
        self.planner.apply(Event::Flavor(key.name, object.map(|it| digest::flavor(&it.spec))));
    }

    pub fn cluster_queue(&mut self, key: Key, object: Option<ClusterQueue>) {
        self.remember(Kind::ClusterQueue, &key, object.as_ref().map(Status::of_cluster_queue));
        self.planner.apply(Event::ClusterQueue(key.name, object.map(|it| digest::cluster_queue(&it.spec))));
    }

    pub fn local_queue(&mut self, key: Key, object: Option<LocalQueue>) {
        self.remember(Kind::LocalQueue, &key, object.as_ref().map(Status::of_local_queue));
        self.planner.apply(Event::LocalQueue(key, object.map(|it| digest::local_queue(&it.spec))));
    }

    pub fn workload(&mut self, key: Key, object: Option<Workload>) {
        let digest = object.as_ref().and_then(WorkloadDigest::new);
        self.remember(Kind::Workload, &key, object.as_ref().filter(|_| digest.is_some()).map(Status::of_workload));
        self.planner.apply(Event::Workload(key.clone(), digest.as_ref().map(|it| it.priced(&self.devices))));
        match digest.filter(WorkloadDigest::has_claims) {
            Some(digest) => self.claimants.insert(key, digest),
            None => self.claimants.remove(&key),
        };
    }

    pub fn claim_template(&mut self, key: Key, object: Option<ResourceClaimTemplate>) {
        if self.devices.set_template(key.clone(), object.and_then(|it| it.spec?.spec).as_ref()) {
            self.repriced.insert(Some(key.namespace));
        }
    }

    pub fn claim(&mut self, key: Key, object: Option<ResourceClaim>) {
        // One that was made for a pod is no other's to use, and these are nearly all the claims there are.
        if self.devices.set_claim(key.clone(), object.filter(|it| !is_for_one_pod(it)).and_then(|it| it.spec).as_ref())
        {
            self.repriced.insert(Some(key.namespace));
        }
    }

    pub fn slice(&mut self, key: Key, object: Option<ResourceSlice>) {
        if self.devices.set_slice(key.name, object.as_ref()) {
            self.repriced.insert(None);
        }
    }

    /// For each object that was decided on, the write that its status needs, if any.
    pub fn decide(&mut self) -> Vec<(Target, Option<Write>)> {
        let repriced = std::mem::take(&mut self.repriced);
        let all = repriced.contains(&None);
        for namespace in repriced.iter().filter(|namespace| namespace.is_none() == all) {
            let from = Key::new(namespace.as_deref().unwrap_or_default(), "");
            for (key, digest) in
                self.claimants.range(&from..).take_while(|(key, _)| all || key.namespace == from.namespace)
            {
                self.planner.apply(Event::Workload(key.clone(), Some(digest.priced(&self.devices))));
            }
        }
        let write = |decision: Decision| {
            let target = Target::of(&decision);
            let write = self.statuses.get(&target)?.write_for(&decision, &self.with_topology);
            Some((target, write))
        };
        self.planner.decide().into_iter().filter_map(write).collect()
    }

    fn remember(&mut self, kind: Kind, key: &Key, status: Option<Status>) {
        let target = Target { kind, key: key.clone() };
        match status {
            Some(status) => self.statuses.insert(target, status),
            None => self.statuses.remove(&target),
        };
    }
}
