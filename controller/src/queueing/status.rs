//! Works out the change of status that a decision calls for.

use std::collections::BTreeSet;

use berth_api::{
    kueue::{
        self, ClusterQueue, FlavorUsage, LocalQueue, PodSetAssignment, QueueLoad, ResourceUsage, Workload,
        conditions::{self, ACTIVE, ADMITTED, EVICTED, Editor, QUOTA_RESERVED},
    },
    quantity::Quantity,
};
use berth_planner::{Admission, Decision, QueueStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use serde_json::json;

use super::{wording, writer::Write};

/// An object's status as the API server has it.
pub struct Status {
    version: String,
    generation: Option<i64>,
    conditions: Vec<Condition>,
    unhonoured: Vec<&'static str>,
    /// Queues only.
    load: Option<Box<QueueLoad>>,
}

impl Status {
    pub fn of_cluster_queue(object: &ClusterQueue) -> Self {
        let status = object.status.clone().unwrap_or_default();
        Self::new(&object.metadata, status.conditions, object.spec.unhonoured(), Some(status.load))
    }

    pub fn of_local_queue(object: &LocalQueue) -> Self {
        let status = object.status.clone().unwrap_or_default();
        Self::new(&object.metadata, status.conditions, object.spec.unhonoured(), Some(status.load))
    }

    pub fn of_workload(object: &Workload) -> Self {
        let conditions = object.status.as_ref().map(|status| status.conditions.clone()).unwrap_or_default();
        Self::new(&object.metadata, conditions, object.spec.unhonoured(), None)
    }

    fn new(
        meta: &ObjectMeta,
        conditions: Vec<Condition>,
        unhonoured: Vec<&'static str>,
        load: Option<QueueLoad>,
    ) -> Self {
        let version = meta.resource_version.clone().unwrap_or_default();
        Self { version, generation: meta.generation, conditions, unhonoured, load: load.map(Box::new) }
    }

    /// `None` if the status says so already.
    pub fn write_for(&self, decision: &Decision, flavors_with_topology: &BTreeSet<String>) -> Option<Write> {
        let mut conditions = self.conditions.clone();
        let mut editor = Editor::new(&mut conditions, self.generation);
        let mut unhonoured: Vec<_> = self.unhonoured.iter().map(ToString::to_string).collect();
        let (mut status, mut changed) = (json!({}), false);
        match decision {
            Decision::Admit(_, admission) => {
                let reserved = format!("Quota reserved in ClusterQueue {}", admission.cluster_queue);
                editor.set(QUOTA_RESERVED, true, QUOTA_RESERVED, &reserved);
                editor.set(ADMITTED, true, ADMITTED, "The workload may run");
                if conditions::is_true(&self.conditions, EVICTED) {
                    editor.set(EVICTED, false, QUOTA_RESERVED, reserved);
                }
                (status, changed) = (json!({ "admission": stored(admission) }), true);
            }
            Decision::Deactivate(_) => editor.set(EVICTED, true, "Deactivated", "spec.active is false"),
            Decision::Wait(_, reason) => {
                let (reason, message) = wording::waiting(reason);
                editor.set(QUOTA_RESERVED, false, reason, message);
            }
            Decision::ClusterQueueStatus(_, queue) | Decision::LocalQueueStatus(_, queue) => {
                let local = matches!(decision, Decision::LocalQueueStatus(..));
                let (reason, message) = wording::activity(queue.inactive.as_ref(), local);
                editor.set(ACTIVE, queue.inactive.is_none(), reason, message);
                let load = load(queue);
                let flavors = load.flavors_usage.iter().flatten().filter(|it| flavors_with_topology.contains(&it.name));
                unhonoured.extend(flavors.map(|flavor| format!("spec.topologyName of ResourceFlavor {}", flavor.name)));
                (status, changed) = (json!(load), self.load.as_deref() != Some(&load));
            }
        }
        editor.set_unhonoured(&unhonoured);
        (changed || conditions != self.conditions).then(|| {
            status["conditions"] = json!(conditions);
            let patch = json!({ "metadata": { "resourceVersion": self.version }, "status": status });
            Write { urgent: matches!(decision, Decision::Admit(..) | Decision::Deactivate(_)), patch }
        })
    }
}

fn stored(admission: &Admission) -> kueue::Admission {
    let assignments = admission.pod_sets.iter().map(|set| PodSetAssignment {
        name: set.pod_set.clone(),
        count: set.count.try_into().ok(),
        flavors: set.usage.iter().map(|(slot, _)| (slot.resource.clone(), slot.flavor.clone())).collect(),
        resource_usage: set
            .usage
            .iter()
            .map(|(slot, n)| (slot.resource.clone(), Quantity::new(&slot.resource, n.0)))
            .collect(),
    });
    kueue::Admission { cluster_queue: admission.cluster_queue.clone(), pod_set_assignments: assignments.collect() }
}

/// With no admission checks, every workload that reserves quota is admitted too.
fn load(queue: &QueueStatus) -> QueueLoad {
    let slots: Vec<_> = queue.usage.iter().collect();
    let flavors = slots.chunk_by(|(a, _), (b, _)| a.flavor == b.flavor).map(|slots| {
        let resources = slots.iter().map(|(slot, amount)| ResourceUsage {
            name: slot.resource.clone(),
            total: Quantity::new(&slot.resource, amount.0),
        });
        FlavorUsage { name: slots[0].0.flavor.clone(), resources: resources.collect() }
    });
    let flavors = Some(flavors.collect::<Vec<_>>());
    let count = |count: usize| Some(count.try_into().unwrap_or(i32::MAX));
    QueueLoad {
        pending_workloads: count(queue.pending),
        reserving_workloads: count(queue.admitted),
        admitted_workloads: count(queue.admitted),
        flavors_reservation: flavors.clone(),
        flavors_usage: flavors,
    }
}
