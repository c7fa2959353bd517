//! The planner, with one queue whose quota is no matter, and a workload for each pod.

use std::{collections::BTreeMap, sync::Arc};

use berth_planner::{
    Amount, ClusterQueue, Cohort, Consolidation, Decision, Demand, Event, Flavor, Holding, Key, Labels, LocalQueue,
    Name, Pace, Placement, Planner, PodSet, PodShape, Quota, Request, ResourceGroup, Settings, State, Time, Uncovered,
    Version, Workload,
};

use super::{Machine, Placer, Size, Spot};
use crate::simulate::machines::Factory;

/// Of the namespace, the flavor and the queues.
const ONLY: &str = "only";

pub struct Berth {
    planner: Planner,
    factory: Factory,
    shapes: BTreeMap<Size, Arc<PodShape>>,
    /// The planner knows them by their numbers.
    gpus: BTreeMap<usize, u32>,
    /// Where pods may move: each with since when it has been where it is.
    running: Option<BTreeMap<usize, (Holding, Time)>>,
    pace: Pace,
    versions: u64,
}

fn key(pod: usize) -> Key {
    Key::new(ONLY, pod.to_string())
}

fn node_of(nodes: &[Vec<Name>]) -> Option<usize> {
    nodes.first()?.first()?.parse().ok()
}

impl Berth {
    pub fn new(is_elastic: bool) -> Self {
        let mut planner = Planner::new(Settings { is_terse: true, ..Settings::default() });
        let quota = Quota { nominal: Amount::units(u64::MAX), ..Quota::default() };
        let groups = vec![ResourceGroup { resources: vec!["pods".into()], flavors: vec![(ONLY.into(), vec![quota])] }];
        let queue = ClusterQueue {
            member: Cohort { groups, ..Cohort::default() },
            namespaces: Some(Vec::new()),
            ..ClusterQueue::default()
        };
        let local = LocalQueue { cluster_queue: ONLY.into(), stopped: false, weight: 1.0, budget: None };
        planner.apply(Event::Namespace(ONLY.into(), Some(Labels::new())));
        planner.apply(Event::Flavor(ONLY.into(), Some(Flavor { is_elastic: Some(is_elastic), ..Flavor::default() })));
        planner.apply(Event::ClusterQueue(ONLY.into(), Some(queue)));
        planner.apply(Event::LocalQueue(Key::new(ONLY, ONLY), Some(local)));
        let (factory, shapes, gpus, pace, versions) = Default::default();
        Self { planner, factory, shapes, gpus, running: is_elastic.then(BTreeMap::new), pace, versions }
    }

    fn tell(&mut self, pod: usize, state: State) {
        self.versions += 1;
        let (version, queue) = (Version(self.versions.to_string()), ONLY.into());
        let workload = Workload {
            version,
            queue,
            priority: 0,
            submitted: (0, 0),
            run_time: None,
            replaces: None,
            gang: None,
            state,
        };
        self.planner.apply(Event::Workload(key(pod), Some(workload)));
    }
}

impl Placer for Berth {
    fn set_node(&mut self, id: usize, machine: Option<&Machine>) {
        self.gpus.extend(machine.map(|it| (id, it.gpus)));
        self.planner.apply(Event::Node(id.to_string(), machine.map(|it| self.factory.node(it))));
    }

    fn place(&mut self, pod: usize, size: &Size, now: Time) -> Option<Spot> {
        let shape = Some(self.shapes.entry(size.clone()).or_insert_with(|| size.shape()).clone());
        let requests = vec![Request::per_pod("pods", Amount::units(1), Uncovered::Refused)];
        let sets = vec![PodSet { name: "pod".into(), count: 1, requests, pod: shape, ..PodSet::default() }];
        self.tell(
            pod,
            State::Pending(Demand::Pods { sets: sets.clone(), may_preempt: false, given_up: vec![ONLY.into()] }),
        );
        let Some((_, Decision::Admit(admission))) = self.planner.decide(now).pop() else {
            self.release(pod);
            return None;
        };
        let seat = self.planner.seats(&key(pod)).pop().expect("a pod that is admitted has a seat");
        let node = seat.node.parse().expect("a node is named by its number");
        let holding = Holding {
            admission,
            pod_sets: sets,
            since: now,
            admitted: Some(now),
            pods_ready: true,
            leaving: false,
            is_moving: false,
            is_cut_off: false,
        };
        self.running.iter_mut().for_each(|all| _ = all.insert(pod, (holding.clone(), now)));
        // A pod that has all of its node's rails is told of none.
        let gpus = if seat.rails.is_empty() && size.gpus > 0 { (0..self.gpus[&node]).collect() } else { seat.rails };
        Some(Spot { node, gpus })
    }

    fn release(&mut self, pod: usize) {
        self.running.iter_mut().for_each(|all| _ = all.remove(&pod));
        self.planner.apply(Event::Workload(key(pod), None));
    }

    fn consolidate(&mut self, now: Time) -> Vec<(usize, usize)> {
        let (rules, mut running, mut moved) =
            (Consolidation::default(), self.running.take().unwrap_or_default(), Vec::new());
        self.planner.decide(now);
        for step in self.planner.consolidate(&rules, &|key| Some(running.get(&key.name.parse().ok()?)?.1)) {
            if !self.pace.allows(step.pods(), &rules, now) {
                continue;
            }
            self.pace.count(step.pods(), now);
            for (pod, to) in step.moves.into_iter().filter_map(|it| Some((it.workload.name.parse().ok()?, it.to))) {
                let (holding, since) = running.get_mut(&pod).expect("only what runs is moved");
                moved.extend(node_of(&to).map(|node| (pod, node)));
                (holding.admission.placement, *since) = (Placement::Nodes(to), now);
                self.tell(pod, State::Holding(holding.clone()));
            }
        }
        self.running = Some(running);
        moved
    }
}
