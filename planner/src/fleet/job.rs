//! A job on the manager.

use std::{collections::BTreeSet, time::Duration};

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub stage: Stage,
    pub cluster: Option<String>,
    pub nominated: Vec<String>,
    /// Those of its queue, in the operator's order.
    pub workers: Vec<String>,
    /// By pod set: the pods, and the thousandths of an accelerator that each needs.
    pub sets: Vec<(u32, u32)>,
    pub wishes: Wishes,
    /// How often its nodes have been reclaimed.
    pub losses: u32,
    /// The longest that one of its pods may take to stop.
    pub grace: Duration,
    pub quota: Quota,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Stage {
    /// It holds no quota, has been evicted, or waits for another check.
    #[default]
    Idle,
    /// The same, after [`Verdict::Hopeless`](super::Verdict::Hopeless).
    Resting,
    Sought,
    Accepted {
        is_final: bool,
    },
    /// It is about to be evicted. With no cluster it would start on the manager meanwhile.
    Stopping,
    Finished,
    Deleted,
}

/// What its owner has asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wishes {
    /// Both are of workers or regions. With none of the first, any will do.
    pub only: Vec<String>,
    pub preferred: Vec<String>,
    pub spot: Spot,
    /// After so many losses it keeps off preemptible nodes.
    pub most_losses: Option<u32>,
    /// The length of its lease, if it would rather be stopped and started elsewhere than waited for.
    pub failover: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Spot {
    #[default]
    Never,
    Allowed,
    Only,
}

/// What the manager's queue would allow in place of the flavors that the job holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    /// The flavors that it has no quota left for.
    pub spent: BTreeSet<String>,
    /// Whether any flavor is of the manager's own nodes, and if so whether one has quota and room.
    pub room_at_home: Option<bool>,
}

impl Job {
    pub(super) fn takes(&self, is_preemptible: bool) -> bool {
        match self.wishes.spot {
            _ if self.wishes.most_losses.is_some_and(|most| self.losses >= most) => !is_preemptible,
            Spot::Never => !is_preemptible,
            Spot::Allowed => true,
            Spot::Only => is_preemptible,
        }
    }

    pub fn accelerators(&self) -> f64 {
        self.sets.iter().fold(0.0, |sum, (pods, each)| sum + f64::from(*pods) * f64::from(*each) / 1000.0)
    }
}
