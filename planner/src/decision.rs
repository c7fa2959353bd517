//! What the planner decides, and why.

use crate::{Admission, Amount, Key, Usage};

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Admit(Key, Admission),
    /// The workload was made inactive. It holds its quota until whoever runs it removes the admission.
    Deactivate(Key),
    /// Given for each new version of a waiting workload, and when the reason changes.
    Wait(Key, Reason),
    ClusterQueueStatus(String, QueueStatus),
    LocalQueueStatus(Key, QueueStatus),
}

/// Why a workload waits. No reason holds a figure that changes with each admission, as that would have the status
/// of every waiting workload rewritten each time.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    Inactive,
    Invalid(String),
    NoLocalQueue(String),
    QueueInactive(Inactive),
    NamespaceNotSelected {
        cluster_queue: String,
    },
    NotCovered {
        cluster_queue: String,
        resource: String,
    },
    UnknownAmount {
        cluster_queue: String,
        resource: String,
    },
    /// What stands in the way, for each flavor of one resource group.
    NoFlavor {
        pod_set: String,
        obstacles: Vec<(String, Obstacle)>,
    },
    /// An earlier workload does not fit, and the queue is strict.
    Behind {
        cluster_queue: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Taint(String),
    NodeSelector,
    /// It would not fit if the queue were empty.
    OverQuota {
        resource: String,
        needed: Amount,
        quota: Amount,
    },
    QuotaInUse {
        resource: String,
        needed: Amount,
        quota: Amount,
    },
}

/// Why a queue admits nothing.
#[derive(Clone, Debug, PartialEq)]
pub enum Inactive {
    LocalQueueStopped,
    NoClusterQueue(String),
    ClusterQueueStopped(String),
    Faulty { cluster_queue: String, fault: String },
    NoFlavor { cluster_queue: String, flavor: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct QueueStatus {
    pub inactive: Option<Inactive>,
    pub pending: usize,
    pub admitted: usize,
    /// Has every slot of the ClusterQueue, used or not.
    pub usage: Usage,
}
