//! The workers, as the manager sees them.

use std::{collections::BTreeMap, time::Duration};

use super::Job;
use crate::Time;

/// After a flavor has failed to get nodes, no job asks it for any for so long.
const AVOIDANCE: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct Fleet {
    pub rules: Rules,
    pub workers: BTreeMap<String, Worker>,
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub dispatcher: Dispatcher,
    /// How long new nodes are waited for.
    pub node_time: Duration,
    /// How long a worker that is cut off is waited for, if it does not run Berth.
    pub lost_time: Option<Duration>,
}

impl Default for Rules {
    fn default() -> Self {
        Self { dispatcher: Dispatcher::Ranked, node_time: Duration::from_mins(10), lost_time: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dispatcher {
    Ranked,
    AllAtOnce,
    /// So many more at a time.
    Incremental(usize),
    External,
}

#[derive(Clone, Debug)]
pub struct Worker {
    pub link: Link,
    pub is_berth: bool,
    pub region: Option<String>,
    /// By the flavor. A worker that tells of none has one, with an empty name.
    pub pools: BTreeMap<String, Pool>,
    /// The first changes with what it could run now, and the second with what it could ever run.
    pub revision: u64,
    pub epoch: u64,
    /// By the flavor: when it last failed a job of this manager's for want of nodes.
    pub failures: BTreeMap<String, Time>,
}

/// Since when.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Connecting(Time),
    Up,
    Lost(Time),
}

/// The nodes of one flavor.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pool {
    /// Of one accelerator for an hour.
    pub price: Option<f64>,
    pub is_preemptible: bool,
    pub is_elastic: bool,
    /// When the worker last failed to get nodes for it.
    pub stock_out: Option<Time>,
    /// Those that take pods. `None` if the worker cannot tell.
    pub nodes: Option<Vec<Nodes>>,
}

/// Like nodes, with the thousandths of an accelerator that each has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nodes {
    pub count: u32,
    pub all: u32,
    pub free: u32,
}

impl Pool {
    /// By accelerators alone, so it may be too hopeful. The worker's own planner has the last word.
    pub fn holds(&self, sets: &[(u32, u32)], room: fn(&Nodes) -> u32) -> bool {
        let nodes = || self.nodes.iter().flatten();
        let places = |each: u32| nodes().map(|it| u64::from(it.count) * u64::from(room(it) / each)).sum::<u64>();
        // A pod takes the room of all the smaller ones that would fit in it.
        let needed = |each: u32| sets.iter().map(|it| u64::from(it.0) * u64::from(it.1 / each)).sum::<u64>();
        nodes().next().is_some() && sets.iter().filter(|it| it.1 > 0).all(|it| needed(it.1) <= places(it.1))
    }
}

impl Worker {
    pub fn new(now: Time) -> Self {
        let (pools, failures) = ([Default::default()].into(), BTreeMap::new());
        Self { link: Link::Connecting(now), is_berth: false, region: None, pools, revision: 0, epoch: 0, failures }
    }

    pub(super) fn avoided_until(&self, flavor: &str) -> Time {
        let failures = self.pools.get(flavor).and_then(|it| it.stock_out).max(self.failures.get(flavor).copied());
        failures.map_or(Time::ZERO, |it| it + AVOIDANCE)
    }

    /// Of the dearest.
    pub fn price(&self, flavors: &[String]) -> Option<f64> {
        self.pools_of(flavors).filter_map(|it| it.1.price).reduce(f64::max)
    }

    pub fn is_preemptible(&self, flavors: &[String]) -> bool {
        self.pools_of(flavors).any(|it| it.1.is_preemptible)
    }

    pub(super) fn pools_of(&self, flavors: &[String]) -> impl Iterator<Item = (&String, &Pool)> {
        self.pools.iter().filter(move |it| it.0.is_empty() || flavors.contains(it.0))
    }
}

impl Fleet {
    /// Changes when one of its workers may have become able to run a job.
    pub(super) fn epoch(&self, job: &Job) -> u64 {
        job.workers.iter().filter_map(|it| self.workers.get(it)).map(|it| it.epoch + 1).sum()
    }
}
