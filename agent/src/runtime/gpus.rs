//! Which containers have Berth's GPUs.
//!
//! A pod that is deleted by force is gone from the API server and from the kubelet's lists while its containers
//! still run. Only the runtime knows of it.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
};

use berth_proto::nri;

use crate::{cdi, pods::Pod};

/// On the API server's copy of a static pod: the UID that the runtime knows it by.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

#[derive(Default)]
pub struct Users(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// Pods' UIDs, by container.
    pods: BTreeMap<String, String>,
    complete: bool,
}

impl Users {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().expect("nothing panics while it holds the list")
    }

    pub(super) fn saw(&self, container: nri::Container) {
        if container.hooks.iter().any(|arguments| cdi::is_gpu_hook(arguments)) {
            self.known().pods.insert(container.id, container.pod_uid);
        }
    }

    pub(super) fn ended(&self, container_id: &str) {
        self.known().pods.remove(container_id);
    }

    pub(super) fn complete(&self) {
        self.known().complete = true;
    }

    pub(super) fn forget(&self) {
        *self.known() = Known::default();
    }

    /// Whether a pod that is not among `bound` may be running on a GPU. `None` without the runtime's word.
    pub fn any_stray(&self, bound: &[Pod]) -> Option<bool> {
        let is = |pod: &Pod, uid: &String| {
            pod.metadata.uid == *uid || pod.metadata.annotations.get(MIRROR_ANNOTATION) == Some(uid)
        };
        let known = self.known();
        known.complete.then(|| known.pods.values().any(|uid| !bound.iter().any(|pod| is(pod, uid))))
    }
}
