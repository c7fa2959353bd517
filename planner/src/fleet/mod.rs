//! Which cluster a job runs in.
//!
//! ```text
//! seek:    offers ──► one is admitted ──► Commit: the cluster is written into the job's Workload
//! follow:  its job is sent ──► Accept ──► … ──► it is withdrawn, and seen to be gone ──► Clear
//! ```
//!
//! An offer is a copy of the Workload, and starts nothing. [`Order::Run`] is given only for the cluster that the stored
//! Workload names, and that name is cleared only when the worker has been seen to be rid of the job, or its lease has run
//! out. So a job runs in one cluster at a time, even though a [`Dispatch`] is kept only in memory.

mod follow;
mod job;
mod posts;
mod rank;
mod seek;
mod workers;

use std::{collections::BTreeMap, time::Duration};

pub use job::*;
pub use posts::*;
pub use workers::*;

use crate::Time;

/// One job's dealings with the workers.
#[derive(Default)]
pub struct Dispatch {
    /// By the worker.
    posts: BTreeMap<String, Post>,
    orders_given: u64,
    refusals: rank::Refusals,
    /// Why it is being taken from its cluster.
    leaving: Option<Excuse>,
    /// Since when that cluster has not been among the workers.
    missed: Option<Time>,
    /// How many workers the incremental dispatcher has nominated, and when.
    round: (usize, Time),
    /// [`Fleet::epoch`] when no worker could run it.
    given_up: Option<u64>,
    /// When it last went back to try the manager's own nodes.
    went_home: Time,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub verdict: Option<Verdict>,
    /// The workers that have a new order.
    pub orders: Vec<String>,
    pub deadline: Option<Time>,
}

/// What the Workload should say. It is given again until it does.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Seek {
        nominated: Vec<String>,
        excuses: Vec<(String, Excuse)>,
    },
    /// No worker could ever run it, so it gives up its quota.
    Hopeless(Vec<(String, Excuse)>),
    /// That may have changed.
    Wake,
    /// It gives up its quota, since the manager's own nodes have room.
    GoHome,
    Commit(String),
    /// Its pods are bound: those that there are so far, or all of them.
    Accept {
        is_final: bool,
    },
    /// Its worker does not answer. It is waited for, perhaps only until then.
    CutOff(Option<Time>),
    /// It has lost its cluster, and queues again.
    Retry(Excuse),
    /// It is in no cluster. With why, if it left one that had yet to run it.
    Clear(Option<Excuse>),
}

/// Why a worker does not run it.
#[derive(Clone, Debug, PartialEq)]
pub enum Excuse {
    /// In the worker's words.
    Said(String),
    /// It ran on preemptible nodes, and they were taken.
    Reclaimed(String),
    CutOff,
    Silent,
    NoRoom,
    /// The dispatcher has not named it.
    NotNominated,
    TooSmall,
    /// By the job's own wishes.
    Unsuitable,
    /// The manager has no quota for the flavors that the worker has.
    NoQuota,
    /// It has lately failed to get nodes.
    Avoided,
    NodesOverdue,
    /// Another worker has room now.
    Outrun,
}

/// One call of [`Dispatch::plan`].
struct Turn<'a> {
    dispatch: &'a mut Dispatch,
    job: &'a Job,
    fleet: &'a mut Fleet,
    now: Time,
    plan: Plan,
}

impl Dispatch {
    /// `job` is the stored Workload, and no older than the one of the last call.
    pub fn plan(&mut self, job: &Job, fleet: &mut Fleet, now: Time) -> Plan {
        let home = job.cluster.as_ref().filter(|_| job.stage != Stage::Finished);
        self.posts.retain(|name, post| {
            let is_current = if home == Some(name) { post.serial.is_some() } else { post.answer != Answer::Gone };
            is_current && fleet.workers.contains_key(name)
        });
        let mut plan = Plan::default();
        for (name, post) in self.posts.iter_mut().filter(|it| it.1.serial.is_none()) {
            self.orders_given += 1;
            post.serial = Some(self.orders_given);
            plan.orders.push(name.clone());
        }
        self.leaving.take_if(|_| home.is_none());
        self.refusals.expire(fleet, now);
        let mut turn = Turn { dispatch: self, job, fleet, now, plan };
        let verdict = match (home, job.stage) {
            (Some(worker), _) => turn.follow(worker),
            (None, Stage::Sought) => turn.seek(),
            (None, _) => turn.rest(),
        };
        Plan { verdict, ..turn.plan }
    }

    /// Whether it can be forgotten, for a job that is neither sought nor in a cluster.
    pub fn is_idle(&self) -> bool {
        self.posts.is_empty()
    }
}

impl Turn<'_> {
    /// If not, the job is looked at again when it has.
    fn has_come(&mut self, time: Time) -> bool {
        if self.now < time {
            self.plan.deadline = Some(self.plan.deadline.map_or(time, |it| it.min(time)));
        }
        time <= self.now
    }

    fn look_again_in(&mut self, pause: Duration) {
        self.has_come(self.now + pause);
    }

    fn order(&mut self, worker: &str, order: Order) {
        if self.dispatch.order(worker, order, self.now) {
            self.plan.orders.push(worker.into());
        }
    }

    fn withdraw_all_but(&mut self, kept: &[&str]) {
        for worker in Vec::from_iter(self.dispatch.posts.keys().filter(|it| !kept.contains(&it.as_str())).cloned()) {
            self.order(&worker, Order::Withdraw);
        }
    }

    fn rest(&mut self) -> Option<Verdict> {
        self.withdraw_all_but(&[]);
        self.dispatch.round = Default::default();
        match self.job.stage {
            Stage::Accepted { .. } => Some(Verdict::Retry(Excuse::Silent)),
            Stage::Resting => (self.dispatch.given_up != Some(self.fleet.epoch(self.job))).then_some(Verdict::Wake),
            Stage::Idle => (!self.job.nominated.is_empty()).then_some(Verdict::Clear(None)),
            _ => None,
        }
    }
}
