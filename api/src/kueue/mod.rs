//! The kinds of `kueue.x-k8s.io/v1beta2`.
//!
//! Specs have all of Kueue's fields, so that none is pruned in silence. Each spec's `unhonoured` names the ones
//! that are set and have no effect. Doc comments here become the CRDs' descriptions.

mod cluster_queue;
pub mod conditions;
mod flavor;
mod local_queue;
mod schema;
mod workload;

pub use cluster_queue::*;
pub use flavor::*;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{CustomResourceDefinition, JSON};
use kube::CustomResourceExt;
pub use local_queue::*;
pub use schema::Opaque;
pub use workload::*;

pub fn crds() -> [CustomResourceDefinition; 4] {
    [spec_optional(ResourceFlavor::crd()), spec_optional(ClusterQueue::crd()), LocalQueue::crd(), Workload::crd()]
}

/// The plainest flavor is only a name. The API server fills in an empty spec, so that every object has one.
fn spec_optional(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    for schema in
        crd.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
    {
        schema.required = None;
        if let Some(spec) = schema.properties.as_mut().and_then(|properties| properties.get_mut("spec")) {
            spec.default = Some(JSON(serde_json::json!({})));
        }
    }
    crd
}

fn those_set<const N: usize>(fields: [(&'static str, bool); N]) -> Vec<&'static str> {
    fields.into_iter().filter_map(|(name, set)| set.then_some(name)).collect()
}
