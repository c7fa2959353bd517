//! What the planner keeps for each queue.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::{
    Amount, ClusterQueue, Key, LocalQueue, PastUsage, Time, Trouble,
    backlog::{Backlog, Rank},
    budget::Meter,
    quota::{Load, Name, NodeId, Slots},
};

/// While the forest is up to date they are in the order of their names, and each is at the index of its node.
pub(crate) type Pools = IndexMap<Name, Pool, RandomState>;

/// A ClusterQueue's name. It outlives the object, so that deleting a queue and making it again frees no quota.
#[derive(Default)]
pub(crate) struct Pool {
    pub spec: Option<Arc<ClusterQueue>>,
    pub node: NodeId,
    pub trouble: Option<Trouble>,
    pub local_queues: BTreeSet<Key>,
    pub backlog: Backlog,
    /// Those that count in [`Book::Soon`](crate::quota::Book::Soon), the first to be preempted first.
    pub tenants: BTreeMap<Seniority, Arc<Tenant>>,
    pub promises: BTreeSet<Rank>,
    /// What the head of a strict queue waits for, and keeps others from.
    pub wanted: Option<Load>,
    pub account: Account,
    /// Whether it is among the changes that have yet to be taken.
    pub has_changed: bool,
}

/// A LocalQueue's name, whether or not the object exists.
#[derive(Default)]
pub(crate) struct Local {
    pub spec: Option<LocalQueue>,
    /// By their arrival.
    pub waiting: BTreeMap<u64, Arc<Key>>,
    pub account: Account,
    /// A moving average of its usage, in units of each resource.
    pub past_usage: BTreeMap<String, f64>,
    pub sampled: Option<Time>,
    pub has_changed: bool,
}

/// What a queue's workloads hold.
#[derive(Default)]
pub(crate) struct Account {
    pub reserving: usize,
    pub admitted: usize,
    pub reserved: Load,
    pub used: Load,
    pub meter: Meter,
}

/// A workload that holds quota, or has been promised it.
#[derive(Clone)]
pub(crate) struct Tenant {
    pub rank: Rank,
    pub pool: Name,
    pub local_queue: Key,
    /// The name that its pods have for it.
    pub gang: Arc<Key>,
    pub load: Load,
    /// `None` for a promise.
    pub since: Option<Time>,
    /// The latest that it will run until.
    pub ends: Option<Time>,
    /// Whether another has grown from it.
    pub replaced: bool,
    pub is_cut_off: bool,
}

/// The least has the least to lose: a promise, then the lowest priority, then the newest.
pub(crate) type Seniority = (bool, i32, Reverse<(Option<Time>, u64)>);

impl Pool {
    /// Of those that run, or of those that are promised, up to a priority. The first to go is first.
    pub fn tenants_up_to(&self, runs: bool, priority: i32) -> impl Iterator<Item = &Arc<Tenant>> {
        let (first, last) = (Reverse((Some(Time::MAX), u64::MAX)), Reverse((None, 0)));
        self.tenants.range((runs, i32::MIN, first)..=(runs, priority, last)).map(|(_, it)| it)
    }
}

impl Tenant {
    pub fn seniority(&self) -> Seniority {
        (self.since.is_some(), self.rank.priority.0, Reverse((self.since, self.rank.arrival)))
    }
}

impl Account {
    /// `sign` is 1 to add a workload, and -1 to take it away.
    pub fn count(&mut self, load: &Load, admitted: bool, sign: i8) {
        let used = admitted.then_some((&mut self.admitted, &mut self.used));
        for (count, sum) in [(&mut self.reserving, &mut self.reserved)].into_iter().chain(used) {
            *count = count.wrapping_add_signed(sign.into());
            load.iter().for_each(|&(slot, amount)| sum.add(slot, amount * i128::from(sign)));
        }
    }

    /// Of one resource in all flavors, by the admitted workloads.
    pub fn used_of(&self, resource: &str, slots: &Slots) -> Amount {
        Amount::at_least_zero(self.used.iter().filter(|it| slots.all()[it.0].resource == resource).map(|it| it.1).sum())
    }
}

impl Local {
    pub fn count_waiting(&mut self, rank: &Rank, sign: i8) {
        if sign > 0 {
            self.waiting.insert(rank.arrival, rank.key.clone());
        } else {
            self.waiting.remove(&rank.arrival);
        }
    }

    /// Its weighted past usage, as a number of the same order.
    pub fn burden(&self, rules: &PastUsage) -> u64 {
        let weighted =
            self.past_usage.iter().map(|(resource, used)| used * rules.weights.get(resource).unwrap_or(&1.0));
        let weight = self.spec.as_ref().map_or(1.0, |spec| spec.weight);
        if weight > 0.0 { weighted.sum::<f64>().abs() / weight } else { f64::INFINITY }.to_bits()
    }

    pub fn remember(&mut self, load: &Load, part: f64, slots: &Slots) {
        for &(slot, amount) in load.iter().filter(|it| it.1 > 0) {
            *self.past_usage.entry(slots.all()[slot].resource.clone()).or_default() += part * amount as f64 / 1000.0;
        }
    }
}
