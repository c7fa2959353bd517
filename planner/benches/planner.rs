//! A full cluster in which work ends, arrives and is preempted. `hack/bench planner` runs it.

#[path = "../tests/planner/machines.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod machines;

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use berth_planner::*;
use machines::{RACK, ask, machine, plain, pods};

const QUEUES_IN_COHORT: usize = 100;
const NODES_PER_QUEUE: usize = 5;
const WAITING_PER_QUEUE: usize = 50;
/// Pods, and the GPUs of each.
const SIZES: [(u32, u32); 5] = [(1, 1), (1, 2), (1, 4), (1, 8), (2, 8)];
const SINGLE_EVENTS: usize = 1000;
const BATCHES: usize = 10;

/// Plays the API server: each decision comes back as a new version.
struct World {
    planner: Planner,
    dice: fastrand::Rng,
    queues: usize,
    sets: Vec<PodSet>,
    /// Each with its index in `sets`.
    jobs: BTreeMap<Key, (Workload, usize)>,
    /// And some that no longer do.
    running: Vec<Key>,
    events: VecDeque<(Key, Option<State>)>,
    serial: i64,
    admissions: usize,
    preemptions: usize,
}

impl World {
    fn new(queues: usize) -> Self {
        let fair_sharing = Some(vec![FairRule::AtMostFinalShare, FairRule::BelowInitialShare]);
        let mut planner = Planner::new(Settings { fair_sharing, ..Settings::default() });
        planner.apply(Event::Flavor("f".into(), Some(Flavor::default())));
        for index in 0..queues {
            let (name, nominal) = (format!("team-{index}"), Amount::units(8 * NODES_PER_QUEUE as u64));
            let flavors = vec![("f".into(), vec![Quota { nominal, ..Quota::default() }])];
            let groups = vec![ResourceGroup { resources: vec!["nvidia.com/gpu".into()], flavors }];
            let parent = Some(format!("cohort-{}", index / QUEUES_IN_COHORT));
            let queue = ClusterQueue {
                member: Cohort { parent, groups, ..Cohort::default() },
                namespaces: Some(Vec::new()),
                preemption: Preemption {
                    within_queue: Victims::LowerPriority,
                    in_cohort: Victims::Any,
                    while_borrowing: None,
                },
                ..ClusterQueue::default()
            };
            let local = LocalQueue { cluster_queue: name.clone(), stopped: false, weight: 1.0, budget: None };
            planner.apply(Event::Namespace(name.clone(), Some(Labels::new())));
            planner.apply(Event::ClusterQueue(name.clone(), Some(queue)));
            planner.apply(Event::LocalQueue(Key::new(name, "q"), Some(local)));
        }
        for index in 0..queues * NODES_PER_QUEUE {
            let (name, rack) = (format!("node-{index}"), format!("rack-{}", index / 16));
            planner.apply(Event::Node(name.clone(), Some(machine(&name, &[(RACK, &rack)]))));
        }
        let sets = SIZES.map(|(count, gpus)| pods(count, gpus.into(), plain(&[ask("gpu", gpus)]), |_| ())).into();
        let (dice, (jobs, running, events)) = (fastrand::Rng::with_seed(1), Default::default());
        Self { planner, dice, queues, sets, jobs, running, events, serial: 0, admissions: 0, preemptions: 0 }
    }

    fn pending(&self, size: usize) -> State {
        State::Pending(Demand::Pods { sets: vec![self.sets[size].clone()], may_preempt: true, given_up: Vec::new() })
    }

    fn submit(&mut self) {
        self.serial += 1;
        let key = Key::new(format!("team-{}", self.dice.usize(..self.queues)), format!("job-{}", self.serial));
        let (size, priority) = (self.dice.usize(..SIZES.len()), [0, 0, 0, 0, 0, 0, 0, 1, 1, 2][self.dice.usize(..10)]);
        let (version, queue, submitted) = (Version(String::new()), "q".into(), (self.serial, 0));
        let state = State::Pending(Demand::Resting);
        let job = Workload { version, queue, priority, submitted, run_time: None, replaces: None, gang: None, state };
        self.jobs.insert(key.clone(), (job, size));
        self.events.push_back((key, Some(self.pending(size))));
    }

    /// One that runs ends, and another is submitted.
    fn churn(&mut self) {
        let key = self.running.swap_remove(self.dice.usize(..self.running.len()));
        if self.jobs.remove(&key).is_some() {
            self.events.push_back((key, None));
            self.submit();
        }
    }

    /// Takes up to so many events and decides. Returns the planner's time.
    fn step(&mut self, count: usize) -> Duration {
        let mut events = Vec::new();
        for (key, state) in self.events.drain(..count.min(self.events.len())) {
            self.serial += 1;
            let version = Version(self.serial.to_string());
            let job =
                self.jobs.get(&key).zip(state).map(|((job, _), state)| Workload { version, state, ..job.clone() });
            events.push(Event::Workload(key, job));
        }
        let (now, start) = (Time::from_millis(self.serial.unsigned_abs()), Instant::now());
        events.into_iter().for_each(|event| self.planner.apply(event));
        let (decisions, time) = (self.planner.decide(now), start.elapsed());
        for (key, decision) in decisions {
            let Some(&(_, size)) = self.jobs.get(&key) else { continue };
            let state = match decision {
                Decision::Admit(admission) => {
                    assert!(matches!(admission.placement, Placement::Nodes(_)), "{admission:?}");
                    self.admissions += 1;
                    self.running.push(key.clone());
                    let (pod_sets, since, admitted) = (vec![self.sets[size].clone()], now, Some(now));
                    let (pods_ready, leaving, is_moving, is_cut_off) = (true, false, false, false);
                    State::Holding(Holding {
                        admission,
                        pod_sets,
                        since,
                        admitted,
                        pods_ready,
                        leaving,
                        is_moving,
                        is_cut_off,
                    })
                }
                Decision::Preempt(_) => {
                    self.preemptions += 1;
                    self.running.retain(|it| *it != key);
                    self.pending(size)
                }
                Decision::Wait(_) => continue,
            };
            self.events.push_back((key, Some(state)));
        }
        time
    }

    fn settle(&mut self) -> Duration {
        std::iter::from_fn(|| (!self.events.is_empty()).then(|| self.step(usize::MAX))).sum()
    }

    /// Of the admissions since the last call.
    fn rate(&mut self, time: Duration) -> String {
        format!("{:.0}", std::mem::take(&mut self.admissions) as f64 / time.as_secs_f64())
    }
}

fn peak_mebibytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").expect("this is Linux");
    let peak =
        status.lines().find_map(|it| it.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<usize>().ok());
    peak.expect("a process has a peak") / 1024
}

fn main() {
    println!(
        "| Waiting | Queues | Nodes | Admissions a second: filling, in churn | An event: median, p99 | Preemptions | Peak memory |"
    );
    println!("|---|---|---|---|---|---|---|");
    let sizes = Vec::from_iter(std::env::args().filter_map(|it| it.parse().ok()));
    for queues in if sizes.is_empty() { vec![2, 4] } else { sizes } {
        let mut world = World::new(queues);
        (0..queues * WAITING_PER_QUEUE).for_each(|_| world.submit());
        let time = world.settle();
        let filling = world.rate(time);
        while world.jobs.len() - world.running.len() < queues * WAITING_PER_QUEUE {
            world.submit();
        }
        world.settle();

        let mut times = Vec::from_iter((0..SINGLE_EVENTS).map(|_| {
            while world.events.is_empty() {
                world.churn();
            }
            world.step(1)
        }));
        times.sort();
        let (median, p99) = (times[SINGLE_EVENTS / 2], times[SINGLE_EVENTS * 99 / 100]);

        world.admissions = 0;
        let batch = |_| {
            // The controller takes many events at once when it is behind.
            (0..queues).for_each(|_| world.churn());
            world.settle()
        };
        let time = (0..BATCHES).map(batch).sum();
        let (churn, waiting, nodes) = (world.rate(time), queues * WAITING_PER_QUEUE, queues * NODES_PER_QUEUE);
        let (preemptions, memory) = (world.preemptions, peak_mebibytes());
        println!(
            "| {waiting} | {queues} | {nodes} | {filling}, {churn} | {median:.0?}, {p99:.1?} | {preemptions} | {memory} MiB |"
        );
    }
}
