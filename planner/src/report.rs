//! What the planner can say of its queues.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{Amount, Flaw, Inactive, Key, Quota, Slot, Spent, Time};

/// The objects whose reports may differ from the last ones.
#[derive(Debug, Default)]
pub struct Changes {
    pub cluster_queues: BTreeSet<Arc<str>>,
    pub local_queues: BTreeSet<Key>,
    pub cohorts: BTreeSet<Arc<str>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueReport {
    pub inactive: Option<Inactive>,
    pub pending: usize,
    /// Those of `pending` that are in line for quota: not set aside until something changes.
    pub in_line: usize,
    /// The workloads that hold quota, and those of them that have passed their checks.
    pub reserving: usize,
    pub admitted: usize,
    /// Every slot of the ClusterQueue, in the order of its spec.
    pub slots: Vec<SlotReport>,
    /// In thousandths, with fair sharing.
    pub share: Option<f64>,
    /// A LocalQueue's, and when it was sampled.
    pub past_usage: Option<(BTreeMap<String, f64>, Time)>,
    pub spent: Option<Spent>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SlotReport {
    pub slot: Slot,
    pub quota: Quota,
    pub reserved: Amount,
    pub used: Amount,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CohortReport {
    pub flaw: Option<Flaw>,
    /// From its parent to its root.
    pub ancestors: Vec<Arc<str>>,
    pub share: Option<f64>,
    pub admitted: usize,
    /// The quota that its members share, and what all of them hold.
    pub slots: Vec<(Slot, Amount, Amount)>,
}

/// A workload that waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InLine<'a> {
    pub workload: &'a Key,
    pub local_queue: &'a Key,
    pub priority: i32,
}
