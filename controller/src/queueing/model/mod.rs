//! What the controller remembers: the planner, and a record of each object that it writes to.

mod gauges;
mod history;
mod prices;
mod queues;
mod waiting;
mod workloads;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_api::kueue::{CheckRule, StopPolicy};
use berth_planner::{Key, Planner, Time};
pub use waiting::Waiting;

use super::{
    metrics::Metrics,
    queue_status::{Meta, Queue},
    record::Record,
    writer::{Kind, News, Target, Write},
};
use crate::{config::Config, digest::Prices};

/// Between rounds of the queues' status.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

pub struct Model {
    config: Arc<Config>,
    /// Otherwise it only follows.
    decides: bool,
    /// When it first decided, once it has.
    started: Option<Time>,
    planner: Planner,
    prices: Prices,
    metrics: Metrics,
    workloads: BTreeMap<Key, Record>,
    cluster_queues: BTreeMap<String, ClusterQueue>,
    local_queues: BTreeMap<Key, LocalQueue>,
    /// Each with the share in its status.
    cohorts: BTreeMap<String, (Meta, Option<i64>)>,
    /// Queues may still name them. As in Kueue they have no metrics, until a workload is admitted there.
    deleted_cohorts: BTreeSet<String>,
    /// The flavors and the admission checks.
    guarded: BTreeMap<Target, Meta>,
    /// The flavors that name a Topology, which is not honoured.
    with_topology: BTreeSet<String>,
    priorities: BTreeMap<String, i32>,
    /// The workloads that have yet to follow a change of their class. Another's priority may have been set by hand.
    reclassed: BTreeSet<Key>,
    /// The workloads that an admitted one has grown from.
    replaced: BTreeSet<Key>,
    deadlines: BTreeSet<(Time, Key)>,
    /// When the queues' status was last looked at, and whether anything has happened since.
    reported: (Time, bool),
    stale: Stale,
    output: Output,
}

struct ClusterQueue {
    queue: Queue,
    rules: Rules,
    unhonoured: Vec<&'static str>,
}

/// What a ClusterQueue's workloads' status depends on.
#[derive(PartialEq)]
struct Rules {
    stop: StopPolicy,
    flavors: Vec<String>,
    checks: Vec<CheckRule>,
    deleted: bool,
}

struct LocalQueue {
    queue: Queue,
    cluster_queue: String,
    stop: StopPolicy,
}

/// What must be looked at again.
#[derive(Default)]
struct Stale {
    workloads: BTreeSet<Key>,
    /// The workloads that the planner has yet to be told of, in the order in which they came.
    untold: Vec<Key>,
    /// The namespaces whose workloads' status may need to change.
    namespaces: BTreeSet<String>,
    /// The same for their cost, or `None` for all, with whether only that of claims may have.
    prices: BTreeMap<Option<String>, bool>,
    priority_classes: BTreeSet<String>,
    guarded: bool,
}

#[derive(Default)]
pub struct Output {
    /// With no write, one that waits is no longer wanted.
    pub writes: Vec<(Target, Option<Write>)>,
    pub news: Vec<News>,
    /// The workloads with admission checks that have changed.
    pub checked: Vec<Key>,
}

impl Model {
    pub fn new(config: Arc<Config>, decides: bool) -> Self {
        let (workloads, cluster_queues, local_queues, cohorts, guarded, priorities) = Default::default();
        let (prices, metrics, with_topology, replaced, deadlines, reported, stale, output) = Default::default();
        Self {
            planner: Planner::new(config.settings()),
            config,
            decides,
            started: None,
            prices,
            metrics,
            workloads,
            cluster_queues,
            local_queues,
            cohorts,
            deleted_cohorts: BTreeSet::new(),
            guarded,
            with_topology,
            priorities,
            reclassed: BTreeSet::new(),
            replaced,
            deadlines,
            reported,
            stale,
            output,
        }
    }

    /// When it must decide even if nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        let report = self.reported.1.then(|| self.reported.0 + REPORT_INTERVAL);
        let all = [self.planner.deadline(), self.deadlines.first().map(|it| it.0), report];
        all.into_iter().flatten().min().filter(|_| self.decides)
    }

    pub fn decide(&mut self, now: Time) -> Output {
        self.mark_due(now);
        self.tell_planner(now);
        if !self.decides {
            (self.stale, self.output) = Default::default();
            return Output::default();
        }
        self.started.get_or_insert(now);
        let (start, decisions) = (Instant::now(), self.planner.decide(now));
        self.note_attempt(&decisions, start.elapsed());
        for (key, decision) in decisions {
            self.workloads.get_mut(&key).into_iter().for_each(|record| record.decision = Some(decision.clone()));
            self.stale.workloads.insert(key);
        }
        mem::take(&mut self.stale.workloads).iter().for_each(|key| self.advance(key, now));
        self.reported.1 = now.abs_diff(self.reported.0) < REPORT_INTERVAL;
        if !self.reported.1 {
            self.reported.0 = now;
            self.report_queues();
        }
        mem::take(&mut self.output)
    }

    fn write(&mut self, kind: Kind, key: Key, write: Option<Write>) {
        self.output.writes.push((Target { kind, key }, write));
    }
}
