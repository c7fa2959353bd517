//! The kinds of `berth.dev`. Berth writes them all, whole, so none has a status subresource.
//!
//! They are stored formats. Doc comments here become the CRDs' descriptions.

mod capacity;
mod profile;
mod savings;
mod usage;

pub use capacity::*;
use kube::CustomResourceExt;
pub use profile::*;
pub use savings::*;
use serde_json::{Value, json};
pub use usage::*;

pub fn crds() -> [Value; 4] {
    [CapacityReport::crd(), GpuProfile::crd(), GpuUsage::crd(), SavingsReport::crd()].map(|mut crd| {
        crd.spec.versions.iter_mut().for_each(|it| it.subresources = None);
        json!(crd)
    })
}
