//! The planner's reasons in words. Each comes with Kueue's name for it, which programs match on.

use berth_api::{
    kueue::conditions::{EXCEEDS_MAX_QUOTA, MISCONFIGURED, NO_MATCHING_FLAVOR},
    quantity::format,
};
use berth_planner::{Inactive, Obstacle, Reason};

pub fn waiting(reason: &Reason) -> (&'static str, String) {
    match reason {
        Reason::Inactive => ("Deactivated", "spec.active is false; set it to true to join the queue".into()),
        Reason::Invalid(why) => (MISCONFIGURED, why.clone()),
        Reason::NoLocalQueue(name) => (
            MISCONFIGURED,
            format!("spec.queueName: this namespace has no LocalQueue {name:?}; create it, or correct the name"),
        ),
        Reason::QueueInactive(inactive) => match activity(Some(inactive), false) {
            ("Stopped", message) => ("Suspended", message),
            (_, message) => (MISCONFIGURED, message),
        },
        Reason::NamespaceNotSelected { cluster_queue } => (
            MISCONFIGURED,
            format!(
                "spec.namespaceSelector of ClusterQueue {cluster_queue} leaves this namespace out; {{}} selects all"
            ),
        ),
        Reason::NotCovered { cluster_queue, resource } => (
            NO_MATCHING_FLAVOR,
            format!("ClusterQueue {cluster_queue} has no quota for {resource}; add it to spec.resourceGroups"),
        ),
        Reason::UnknownAmount { cluster_queue, resource } => (
            MISCONFIGURED,
            format!("ClusterQueue {cluster_queue} counts {resource}, so a claim cannot ask for All; give a count"),
        ),
        Reason::Behind { cluster_queue } => (
            "WaitingForQuota",
            format!("An earlier workload waits in ClusterQueue {cluster_queue}, which is StrictFIFO"),
        ),
        Reason::NoFlavor { pod_set, obstacles } => {
            let any = |test: fn(&Obstacle) -> bool| obstacles.iter().any(|(_, obstacle)| test(obstacle));
            let reason = if any(|it| matches!(it, Obstacle::QuotaInUse { .. })) {
                "WaitingForQuota"
            } else if any(|it| matches!(it, Obstacle::OverQuota { .. })) {
                EXCEEDS_MAX_QUOTA
            } else {
                NO_MATCHING_FLAVOR
            };
            let each: Vec<_> = obstacles.iter().map(|(flavor, it)| obstacle(flavor, it)).collect();
            (reason, format!("Pod set {pod_set} {}", each.join("; ")))
        }
    }
}

fn obstacle(flavor: &str, obstacle: &Obstacle) -> String {
    match obstacle {
        Obstacle::Taint(key) => format!("does not tolerate the taint {key} of flavor {flavor}"),
        Obstacle::NodeSelector => format!("selects other nodes than those of flavor {flavor}"),
        Obstacle::OverQuota { resource, needed, quota } | Obstacle::QuotaInUse { resource, needed, quota } => {
            let than = if let Obstacle::OverQuota { .. } = obstacle { "the whole" } else { "is free of the" };
            let (needed, quota) = (format(resource, needed.0), format(resource, quota.0));
            format!("needs {needed} {resource}, more than {than} quota of {quota} in flavor {flavor}")
        }
    }
}

/// The Active condition of a ClusterQueue, or of a LocalQueue.
pub fn activity(inactive: Option<&Inactive>, local: bool) -> (&'static str, String) {
    let own = |reason| if local { "ClusterQueueIsInactive" } else { reason };
    match inactive {
        None => ("Ready", "Workloads can be admitted".into()),
        Some(Inactive::LocalQueueStopped) => {
            ("Stopped", "The LocalQueue is stopped; set spec.stopPolicy to None".into())
        }
        Some(Inactive::NoClusterQueue(name)) => {
            ("ClusterQueueDoesNotExist", format!("ClusterQueue {name} does not exist; create it"))
        }
        Some(Inactive::ClusterQueueStopped(name)) => {
            (own("Stopped"), format!("ClusterQueue {name} is stopped; set spec.stopPolicy to None"))
        }
        Some(Inactive::Faulty { cluster_queue, fault }) => {
            (own("Invalid"), format!("ClusterQueue {cluster_queue}: {fault}"))
        }
        Some(Inactive::NoFlavor { cluster_queue, flavor }) => (
            own("FlavorNotFound"),
            format!("ClusterQueue {cluster_queue} uses ResourceFlavor {flavor}, which does not exist; create it"),
        ),
    }
}
