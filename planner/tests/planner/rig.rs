//! Plays the API server and the jobs' controllers for a planner.

use std::{collections::BTreeMap, time::Duration};

use berth_planner::*;

pub const GPU: &str = "nvidia.com/gpu";

pub fn key(name: &str) -> Key {
    Key::new("team", name)
}

pub fn nominal(gpus: u64) -> Quota {
    Quota { nominal: Amount::units(gpus), ..Quota::default() }
}

pub fn member(parent: Option<&str>, flavors: &[(&str, Quota)]) -> Cohort {
    let flavors = flavors.iter().map(|(name, quota)| (name.to_string(), vec![*quota])).collect();
    let groups = vec![ResourceGroup { resources: vec![GPU.into()], flavors }];
    Cohort { parent: parent.map(Into::into), groups, ..Cohort::default() }
}

pub fn queue(cohort: Option<&str>, flavors: &[(&str, u64)]) -> ClusterQueue {
    let flavors = Vec::from_iter(flavors.iter().map(|(name, gpus)| (*name, nominal(*gpus))));
    ClusterQueue { member: member(cohort, &flavors), namespaces: Some(Vec::new()), ..ClusterQueue::default() }
}

pub fn preempting(queue: ClusterQueue) -> ClusterQueue {
    let preemption =
        Preemption { within_queue: Victims::LowerPriority, in_cohort: Victims::Any, while_borrowing: None };
    ClusterQueue { preemption, ..queue }
}

pub fn pod_set(gpus: u64) -> PodSet {
    let requests = vec![Request::per_pod(GPU, Amount::units(gpus), Uncovered::Refused)];
    PodSet { name: "main".into(), count: 1, requests, ..PodSet::default() }
}

pub fn fair() -> Settings {
    Settings {
        fair_sharing: Some(vec![FairRule::AtMostFinalShare, FairRule::BelowInitialShare]),
        ..Settings::default()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub queue: String,
    pub priority: i32,
    pub sets: Vec<PodSet>,
    pub run_time: Option<Duration>,
    pub replaces: Option<String>,
    pub submitted: i64,
    pub holding: Option<Holding>,
    pub reason: Option<Reason>,
}

pub fn job(queue: &str, priority: i32, gpus: u64) -> Job {
    Job { queue: queue.into(), priority, sets: vec![pod_set(gpus)], ..Job::default() }
}

/// Each ClusterQueue has a LocalQueue of its name. The flavors are `a` and `b`, with that as their label `pool`.
pub struct Rig {
    pub planner: Planner,
    pub settings: Settings,
    pub now: Time,
    pub queues: BTreeMap<String, ClusterQueue>,
    pub cohorts: BTreeMap<String, Cohort>,
    pub jobs: BTreeMap<String, Job>,
    pub nodes: BTreeMap<String, Node>,
    writes: i64,
}

/// A test that fails shows what was stored.
impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let units = |amount: Amount| amount.0 / 1000;
        let quotas = |it: &Cohort| {
            let limits = |quota: &Quota| [quota.borrowing_limit, quota.lending_limit].map(|it| it.map(units));
            let quotas = it.quotas().map(|(flavor, _, it)| format!(" {flavor}={} {:?}", units(it.nominal), limits(it)));
            format!("in {:?}, weight {},{}", it.parent, it.weight, String::from_iter(quotas))
        };
        self.cohorts.iter().for_each(|(name, it)| eprintln!("{name} {}", quotas(it)));
        for (name, ClusterQueue { member, order, preemption, .. }) in &self.queues {
            let jobs = self.jobs.iter().filter(|it| it.1.queue == *name).map(|(name, job)| {
                let flavor =
                    job.holding.iter().flat_map(|it| it.admission.usage()).map(|it| format!(" in {}", it.0.flavor));
                let gpus = job.sets[0].requests[0].amount.map_or(0, units);
                format!(" {name}: {gpus} at {}{};", job.priority, String::from_iter(flavor))
            });
            eprintln!("{name} {} {order:?} {preemption:?}\n   {}", quotas(member), String::from_iter(jobs));
        }
    }
}

impl Rig {
    pub fn new(settings: Settings, queues: impl IntoIterator<Item = (&'static str, ClusterQueue)>) -> Self {
        let queues = queues.into_iter().map(|(name, spec)| (name.into(), spec)).collect();
        let (planner, now, cohorts, jobs, nodes) = Default::default();
        let mut rig = Self { planner, settings, now, queues, cohorts, jobs, nodes, writes: 0 };
        rig.restart();
        rig
    }

    /// A new planner is told all that is stored.
    pub fn restart(&mut self) {
        self.planner = Planner::new(self.settings.clone());
        self.jobs.clone().into_keys().for_each(|name| self.tell(&name));
        self.queues.clone().into_iter().for_each(|(name, spec)| self.set_queue(&name, spec));
        self.cohorts.clone().into_iter().for_each(|(name, spec)| self.set_cohort(&name, spec));
        self.nodes.clone().into_iter().for_each(|(name, node)| self.set_node(&name, Some(node)));
        self.planner.apply(Event::Namespace("team".into(), Some(Labels::new())));
        for name in ["a", "b"] {
            let node_labels = [("pool".into(), name.into())].into();
            self.planner.apply(Event::Flavor(name.into(), Some(Flavor { node_labels, ..Flavor::default() })));
        }
    }

    pub fn set_node(&mut self, name: &str, node: Option<Node>) {
        self.nodes.remove(name);
        self.nodes.extend(node.clone().map(|it| (name.into(), it)));
        self.planner.apply(Event::Node(name.into(), node));
    }

    pub fn set_queue(&mut self, name: &str, spec: ClusterQueue) {
        self.queues.insert(name.into(), spec.clone());
        self.planner.apply(Event::ClusterQueue(name.into(), Some(spec)));
        self.set_local_queue(name, name, |_| ());
    }

    pub fn set_local_queue(&mut self, name: &str, of: &str, edit: impl FnOnce(&mut LocalQueue)) {
        let mut spec = LocalQueue { cluster_queue: of.into(), stopped: false, weight: 1.0, budget: None };
        edit(&mut spec);
        self.planner.apply(Event::LocalQueue(key(name), Some(spec)));
    }

    pub fn set_cohort(&mut self, name: &str, spec: Cohort) {
        self.cohorts.insert(name.into(), spec.clone());
        self.planner.apply(Event::Cohort(name.into(), Some(spec)));
    }

    pub fn submit(&mut self, name: &str, job: Job) -> &mut Self {
        self.jobs.insert(name.into(), Job { submitted: self.writes, ..job });
        self.tell(name);
        self
    }

    pub fn end(&mut self, name: &str) -> &mut Self {
        self.jobs.remove(name);
        self.tell(name);
        self
    }

    pub fn wait(&mut self, minutes: u64) -> &mut Self {
        self.now += Duration::from_mins(minutes);
        self
    }

    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Job)) -> &mut Self {
        self.jobs.get_mut(name).map(change);
        self.tell(name);
        self
    }

    /// As a new version.
    pub fn tell(&mut self, name: &str) {
        self.writes += 1;
        let workload = self.jobs.get(name).cloned().map(|job| Workload {
            version: Version(self.writes.to_string()),
            queue: job.queue,
            priority: job.priority,
            submitted: (job.submitted, 0),
            run_time: job.run_time,
            gang: job.replaces.clone(),
            replaces: job.replaces,
            state: job.holding.map_or(
                State::Pending(Demand::Pods { sets: job.sets, may_preempt: true, given_up: Vec::new() }),
                State::Holding,
            ),
        });
        self.planner.apply(Event::Workload(key(name), workload));
    }

    pub fn write(&mut self, name: &str, decision: Decision) {
        let job = self.jobs.get_mut(name).unwrap();
        match decision {
            Decision::Admit(admission) => {
                assert!(job.holding.is_none(), "{name} is admitted twice");
                let (since, admitted) = (self.now, Some(self.now));
                job.holding = Some(Holding {
                    admission,
                    pod_sets: job.sets.clone(),
                    since,
                    admitted,
                    pods_ready: false,
                    leaving: false,
                    is_moving: false,
                    is_cut_off: false,
                });
            }
            Decision::Preempt(_) => job.holding.as_mut().unwrap().leaving = true,
            Decision::Wait(reason) => return job.reason = Some(reason),
        }
        self.tell(name);
    }

    /// Decides and writes. Returns `name>flavor` for an admission, `name<preemptor` for an eviction and `name:reason`.
    pub fn step(&mut self) -> Vec<String> {
        let variant = |it: &dyn std::fmt::Debug| format!(":{}", format!("{it:?}").split([' ', '(']).next().unwrap());
        let mut told = Vec::new();
        for (Key { name, .. }, decision) in self.planner.decide(self.now) {
            let words = match &decision {
                Decision::Admit(it) => it.usage().map(|(slot, _)| format!(">{}", slot.flavor)).collect(),
                Decision::Preempt(by) => format!("<{}", by.workload.name),
                Decision::Wait(Reason::NoFlavor { obstacles, .. }) => {
                    obstacles.iter().map(|it| variant(&it.1)).collect()
                }
                Decision::Wait(reason) => variant(reason),
            };
            self.write(&name, decision);
            told.push(name + &words);
        }
        told
    }

    pub fn leaving(&self) -> Vec<String> {
        let is_leaving = |job: &Job| job.holding.as_ref().is_some_and(|it| it.leaving);
        self.jobs.iter().filter(|it| is_leaving(it.1)).map(|it| it.0.clone()).collect()
    }

    /// Lets victims stop until there are no more. Returns the admissions and evictions.
    pub fn settle(&mut self) -> Vec<String> {
        let mut history = Vec::new();
        for _ in 0..100 {
            let told = Vec::from_iter(self.step().into_iter().filter(|it| !it.contains(':')));
            if told.is_empty() && self.leaving().is_empty() {
                return history;
            }
            history.extend(told);
            for name in self.leaving() {
                self.edit(&name, |job| job.holding = None);
            }
        }
        panic!("it never settles: {:?}", &history[..20]);
    }

    /// Submits jobs one after another, each of which is admitted.
    pub fn fill(&mut self, prefix: &str, count: usize, job: &Job) {
        for name in (1..=count).map(|index| format!("{prefix}{index}")) {
            assert_eq!(self.submit(&name, job.clone()).wait(1).settle().len(), 1, "{name}");
        }
    }
}
