//! The objects that views are made of, each cut down to what they use.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use berth_api::{kueue, own};
use k8s_openapi::api::{core::v1 as core, resource::v1 as resource};
use kube::{Resource, api::ApiResource};
use serde::Serialize;
use serde_json::Value;

use crate::digests::{Claim, Machine, Nics, Pod, Workload};

/// A namespace, which may be empty, and a name.
pub type Key = (String, String);

fn whole<K: Resource>(mut object: K) -> K {
    object.meta_mut().managed_fields = None;
    object
}

macro_rules! kinds {
    ($($kind:ident($object:ty) => $field:ident: $digest:ty = $of:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        pub enum Kind {
            $($kind,)*
        }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            pub fn resource(self) -> ApiResource {
                match self {
                    $(Self::$kind => ApiResource::erase::<$object>(&()),)*
                }
            }
        }

        #[derive(Clone, Default)]
        pub struct Objects {
            $(pub $field: BTreeMap<Key, Arc<$digest>>,)*
            /// The kinds of which the viewer may not see all.
            pub hidden: BTreeSet<Kind>,
        }

        impl Objects {
            /// With no object, or one that cannot be decoded, the key is removed.
            pub fn put(&mut self, kind: Kind, key: Key, object: Option<Value>) {
                match kind {
                    $(Kind::$kind => match object.and_then(|it| serde_json::from_value::<$object>(it).ok()) {
                        Some(object) => _ = self.$field.insert(key, Arc::new($of(object))),
                        None => _ = self.$field.remove(&key),
                    })*
                }
            }

            pub(crate) fn retain(&mut self, kind: Kind, mut keeps: impl FnMut(&Key) -> bool) {
                match kind {
                    $(Kind::$kind => self.$field.retain(|key, _| keeps(key)),)*
                }
            }

            /// Those that have objects of this kind.
            pub fn namespaces(&self, kind: Kind) -> BTreeSet<&str> {
                match kind {
                    $(Kind::$kind => self.$field.keys().map(|it| &*it.0).filter(|it| !it.is_empty()).collect(),)*
                }
            }
        }
    };
}

kinds! {
    Node(core::Node) => nodes: Machine = Machine::of;
    Pod(core::Pod) => pods: Pod = Pod::of;
    ResourceClaim(resource::ResourceClaim) => claims: Claim = Claim::of;
    ResourceSlice(resource::ResourceSlice) => slices: Nics = Nics::of;
    Workload(kueue::Workload) => workloads: Workload = Workload::of;
    LocalQueue(kueue::LocalQueue) => local_queues: kueue::LocalQueue = whole;
    ClusterQueue(kueue::ClusterQueue) => cluster_queues: kueue::ClusterQueue = whole;
    Cohort(kueue::Cohort) => cohorts: kueue::Cohort = whole;
    ResourceFlavor(kueue::ResourceFlavor) => flavors: kueue::ResourceFlavor = whole;
    MultiKueueCluster(kueue::MultiKueueCluster) => workers: kueue::MultiKueueCluster = whole;
    CapacityReport(own::CapacityReport) => capacities: own::CapacityReport = whole;
    GpuUsage(own::GpuUsage) => usages: own::GpuUsage = whole;
    GpuProfile(own::GpuProfile) => profiles: own::GpuProfile = whole;
    SavingsReport(own::SavingsReport) => savings: own::SavingsReport = whole;
}

impl Kind {
    pub fn is_namespaced(self) -> bool {
        matches!(self, Self::Pod | Self::ResourceClaim | Self::Workload | Self::LocalQueue | Self::GpuProfile)
    }
}

impl Objects {
    /// Leaves out manifests of other kinds.
    pub fn of(manifests: impl IntoIterator<Item = Value>) -> Self {
        let mut objects = Self::default();
        for manifest in manifests {
            let [namespace, name] =
                ["namespace", "name"].map(|it| manifest["metadata"][it].as_str().unwrap_or_default().to_owned());
            if let Some(kind) = Kind::ALL.iter().find(|it| manifest["kind"] == it.resource().kind) {
                objects.put(*kind, (namespace, name), Some(manifest));
            }
        }
        objects
    }

    /// What is left for a viewer. `may_list` is asked about a kind in a namespace, or with an empty one about all of it.
    pub fn narrowed(&self, may_list: impl Fn(Kind, &str) -> bool) -> Self {
        let mut left = self.clone();
        for kind in Kind::ALL.iter().copied().filter(|kind| !may_list(*kind, "")) {
            left.hidden.insert(kind);
            left.retain(kind, |(namespace, _)| !namespace.is_empty() && may_list(kind, namespace));
        }
        left
    }
}

/// An object of the whole cluster.
pub fn named<'a, T>(all: &'a BTreeMap<Key, Arc<T>>, name: &str) -> Option<&'a T> {
    all.get(&(String::new(), name.into())).map(|it| &**it)
}
