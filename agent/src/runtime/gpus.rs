//! Which containers have which accelerators, whoever gave them.
//!
//! A pod that is deleted by force is gone from the API server and from the kubelet's lists while its containers
//! still run. Only the runtime knows of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, MutexGuard},
};

use berth_proto::nri;

use crate::{
    accelerator::{Accelerator, Hardware},
    pods::Pod,
    view::View,
};

/// On the API server's copy of a static pod: the UID that the runtime knows it by.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

#[derive(Default)]
pub struct Users(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// By container: its pod's UID, and its device nodes and UUIDs.
    containers: BTreeMap<String, (String, Vec<String>)>,
    complete: bool,
}

impl Users {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().expect("nothing panics while it holds the list")
    }

    pub(super) fn saw(&self, nri::Container { id, pod_uid, mut devices, env }: nri::Container) {
        devices.retain(|path| path.starts_with("/dev/nvidia") || path.starts_with("/dev/vfio/"));
        // NVIDIA's own runtime adds the nodes later, going by this.
        let listed =
            env.iter().filter_map(|it| it.strip_prefix("NVIDIA_VISIBLE_DEVICES=")).flat_map(|it| it.split(','));
        devices.extend(listed.filter(|name| name.contains('-')).map(String::from));
        if !devices.is_empty() {
            self.known().containers.insert(id, (pod_uid, devices));
        }
    }

    pub(super) fn ended(&self, container_id: &str) {
        self.known().containers.remove(container_id);
    }

    pub(super) fn complete(&self) {
        self.known().complete = true;
    }

    pub(super) fn forget(&self) {
        *self.known() = Known::default();
    }

    /// The ids of the accelerators on which a pod runs that is not among `bound`. `None` without the runtime's word.
    pub fn strays(&self, view: &View, bound: &[Pod]) -> Option<BTreeSet<String>> {
        let is = |pod: &Pod, uid: &String| {
            pod.metadata.uid == *uid || pod.metadata.annotations.get(MIRROR_ANNOTATION) == Some(uid)
        };
        let known = self.known();
        let strays = known.containers.values().filter(|(uid, _)| !bound.iter().any(|pod| is(pod, uid)));
        let names = Vec::from_iter(strays.flat_map(|(_, devices)| devices));
        let is_used = |accelerator: &Accelerator<'_>| {
            let node = match accelerator.hardware {
                Hardware::Gpu(gpu) => Some(gpu.device_node()),
                Hardware::Tpu(tpu) => tpu.nodes.clone().map(|[own, _]| own),
            };
            names
                .iter()
                .any(|name| accelerator.answers_to(name) || node.as_ref().is_some_and(|node| node.path == ***name))
        };
        known.complete.then(|| view.accelerators().into_iter().filter(is_used).map(|it| it.id).collect())
    }
}
