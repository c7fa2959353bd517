//! The kinds of `kueue.x-k8s.io`: v1beta2, which is stored, and v1beta1.
//!
//! They have all of Kueue's fields, so that a cluster can move either way. Each spec's `unhonoured` names the ones that are
//! set and have no effect. Doc comments here become the CRDs' descriptions.

mod checks;
mod cluster_queue;
mod cohort;
pub mod conditions;
mod crds;
mod flavor;
mod fleet;
mod local_queue;
mod rules;
mod schema;
mod topology;
mod topology_request;
pub mod v1beta1;
mod workload;
mod workload_status;

pub use checks::*;
pub use cluster_queue::*;
pub use cohort::*;
pub use crds::{CONVERTED, crds};
pub use flavor::*;
pub use fleet::*;
pub use local_queue::*;
pub use schema::{Opaque, Timestamp};
pub use topology::*;
pub use topology_request::*;
pub use workload::*;
pub use workload_status::*;

pub const GROUP: &str = "kueue.x-k8s.io";

fn those_set<const N: usize>(fields: [(&'static str, bool); N]) -> Vec<&'static str> {
    fields.into_iter().filter_map(|(name, set)| set.then_some(name)).collect()
}
