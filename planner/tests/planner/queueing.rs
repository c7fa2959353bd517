//! The planner through its public interface: scenarios, then random histories under an independent audit.

use std::collections::BTreeMap;

use berth_planner::*;
use proptest::prelude::*;

const GPU: &str = "nvidia.com/gpu";

fn key(name: impl ToString) -> Key {
    Key::new("team", name.to_string())
}

fn gpus(count: u64) -> Resources {
    [(GPU.to_owned(), Amount::units(count))].into()
}

fn queue(flavors: &[(&str, u64)]) -> ClusterQueue {
    let flavors = flavors.iter().map(|(name, quota)| (name.to_string(), gpus(*quota))).collect();
    let groups = vec![ResourceGroup { resources: vec![GPU.into()], flavors }];
    ClusterQueue { groups, namespaces: Some(Vec::new()), ..ClusterQueue::default() }
}

fn pod_set(count: u64) -> PodSet {
    PodSet { name: "main".into(), count: 1, requests: gpus(count), ..PodSet::default() }
}

fn workload(version: impl ToString, state: State) -> Workload {
    let version = Version(version.to_string());
    Workload { version, queue: "lq".into(), priority: 0, submitted: (0, 0), active: true, state }
}

fn pending(name: &str, pod_sets: &[PodSet]) -> Event {
    Event::Workload(key(name), Some(workload(1, State::Pending(pod_sets.into()))))
}

fn gone(name: &str) -> Event {
    Event::Workload(key(name), None)
}

fn set_queue(queue: ClusterQueue) -> Event {
    Event::ClusterQueue("cq".into(), Some(queue))
}

fn local_queue(stopped: bool) -> Event {
    Event::LocalQueue(key("lq"), Some(LocalQueue { cluster_queue: "cq".into(), stopped }))
}

fn planner(queue: ClusterQueue) -> Planner {
    let mut planner = Planner::default();
    let flavor = |name: &str| {
        let node_labels = [("pool".to_owned(), name.to_owned())].into();
        Event::Flavor(name.into(), Some(Flavor { node_labels, ..Flavor::default() }))
    };
    let namespace = Event::Namespace("team".into(), Some(Labels::new()));
    step(&mut planner, [namespace, flavor("a"), flavor("b"), set_queue(queue), local_queue(false)]);
    planner
}

/// The decisions about workloads, as `name>flavor` for an admission and `name:reason` for a wait.
fn step(planner: &mut Planner, events: impl IntoIterator<Item = Event>) -> Vec<String> {
    events.into_iter().for_each(|event| planner.apply(event));
    let variant = |debug: String| debug.split([' ', '(']).next().unwrap().to_owned();
    let describe = |decision| match decision {
        Decision::Admit(key, admission) => {
            Some(admission.usage().fold(key.name, |text, (slot, _)| format!("{text}>{}", slot.flavor)))
        }
        Decision::Wait(key, Reason::NoFlavor { obstacles, .. }) => {
            Some(obstacles.iter().fold(key.name, |text, (_, why)| format!("{text}:{}", variant(format!("{why:?}")))))
        }
        Decision::Wait(key, reason) => Some(format!("{}:{}", key.name, variant(format!("{reason:?}")))),
        Decision::Deactivate(key) => Some(format!("{} stops", key.name)),
        _ => None,
    };
    planner.decide().into_iter().filter_map(describe).collect()
}

#[test]
fn best_effort_lets_a_small_workload_pass_and_strict_does_not() {
    let events = || [pending("x", &[pod_set(6)]), pending("y", &[pod_set(4)]), pending("z", &[pod_set(2)])];
    assert_eq!(step(&mut planner(queue(&[("a", 8)])), events()), ["x>a", "y:QuotaInUse", "z>a"]);

    let mut strict = planner(ClusterQueue { strict: true, ..queue(&[("a", 8)]) });
    assert_eq!(step(&mut strict, events()), ["x>a", "y:QuotaInUse", "z:Behind"]);
    assert_eq!(step(&mut strict, [gone("y")]), ["z>a"]);
}

#[test]
fn an_admission_holds_until_another_version_is_seen() {
    let mut planner = planner(queue(&[("a", 8)]));
    assert_eq!(step(&mut planner, [pending("x", &[pod_set(8)]), pending("y", &[pod_set(8)])]), ["x>a", "y:QuotaInUse"]);
    assert!(step(&mut planner, [pending("x", &[pod_set(1)])]).is_empty());
    // The write lost to an edit. The workload has kept its place.
    let edited = Event::Workload(key("x"), Some(workload(2, State::Pending(vec![pod_set(8)]))));
    assert_eq!(step(&mut planner, [edited]), ["x>a"]);
}

#[test]
fn freed_quota_tells_only_the_workload_that_gets_it() {
    let mut planner = planner(queue(&[("a", 1)]));
    assert_eq!(step(&mut planner, (0..1000).map(|n| pending(&n.to_string(), &[pod_set(1)]))).len(), 1000);
    assert_eq!(step(&mut planner, [gone("0")]), ["1>a"]);
}

#[test]
fn a_queue_made_again_or_shrunk_still_counts_what_runs() {
    let mut planner = planner(queue(&[("a", 8)]));
    step(&mut planner, [pending("x", &[pod_set(8)]), pending("y", &[pod_set(1)])]);
    assert_eq!(step(&mut planner, [Event::ClusterQueue("cq".into(), None)]), ["y:QueueInactive"]);
    assert_eq!(step(&mut planner, [Event::LocalQueue(key("lq"), None)]), ["y:NoLocalQueue"]);
    assert_eq!(step(&mut planner, [set_queue(queue(&[("a", 2)])), local_queue(false)]), ["y:QuotaInUse"]);
    assert_eq!(step(&mut planner, [gone("x")]), ["y>a"]);
}

#[test]
fn pod_sets_of_one_workload_add_up_and_spill_to_the_next_flavor() {
    let mut planner = planner(queue(&[("a", 8), ("b", 6)]));
    assert_eq!(step(&mut planner, [pending("x", &[pod_set(7), pod_set(7)])]), ["x:OverQuota:OverQuota"]);
    assert_eq!(step(&mut planner, [pending("y", &[pod_set(6), pod_set(6)])]), ["y>a>b"]);
}

#[test]
fn selectors_and_taints_rule_flavors_out() {
    let mut planner = planner(queue(&[("a", 8), ("b", 8)]));
    let on = |key: &str, value: &str| {
        let requirement = Requirement { key: key.into(), test: Test::In(vec![value.into()]) };
        PodSet { node_terms: vec![vec![requirement]], ..pod_set(1) }
    };
    let events = [pending("x", &[on("pool", "b")]), pending("y", &[on("zone", "z")]), pending("z", &[on("pool", "c")])];
    assert_eq!(step(&mut planner, events), ["x>b", "y>a", "z:NodeSelector:NodeSelector"]);

    let taints = vec![Taint { key: "spot".into(), value: "true".into(), effect: "NoSchedule".into() }];
    let tolerant =
        PodSet { tolerations: vec![Toleration { key: Some("spot".into()), value: None, effect: None }], ..pod_set(1) };
    let tainted = Event::Flavor("a".into(), Some(Flavor { taints, ..Flavor::default() }));
    assert_eq!(
        step(&mut planner, [gone("z"), tainted, pending("p", &[pod_set(1)]), pending("q", &[tolerant])]),
        ["p>b", "q>a"]
    );
}

#[test]
fn nics_need_quota_only_where_the_queue_covers_them() {
    let nics = |amount| PodSet { if_covered: [("nic".to_owned(), amount)].into(), ..pod_set(1) };
    let events = || [pending("all", &[nics(None)]), pending("four", &[nics(Some(Amount::units(4)))])];
    assert_eq!(step(&mut planner(queue(&[("a", 8)])), events()), ["all>a", "four>a"]);

    let mut covering = queue(&[("a", 8)]);
    covering.groups[0].resources.push("nic".into());
    covering.groups[0].flavors[0].1.insert("nic".into(), Amount::units(2));
    assert_eq!(step(&mut planner(covering), events()), ["all:UnknownAmount", "four:OverQuota"]);

    let cpu = PodSet { requests: [("cpu".to_owned(), Amount(1))].into(), ..pod_set(1) };
    assert_eq!(step(&mut planner(queue(&[("a", 8)])), [pending("x", &[cpu])]), ["x:NotCovered"]);
}

#[test]
fn a_namespace_is_let_in_when_it_gains_the_label() {
    let selector = vec![Requirement { key: "gpu".into(), test: Test::Exists }];
    let mut planner = planner(ClusterQueue { namespaces: Some(selector), ..queue(&[("a", 8)]) });
    assert_eq!(step(&mut planner, [pending("x", &[pod_set(1)])]), ["x:NamespaceNotSelected"]);
    let labels = [("gpu".to_owned(), String::new())].into();
    assert_eq!(step(&mut planner, [Event::Namespace("team".into(), Some(labels))]), ["x>a"]);
}

#[test]
fn a_deactivated_workload_holds_its_quota_until_it_has_stopped() {
    let mut planner = planner(queue(&[("a", 1)]));
    let usage = vec![(Slot { flavor: "a".into(), resource: GPU.into() }, Amount::units(1))];
    let pod_sets = vec![Assignment { pod_set: "main".into(), count: 1, usage }];
    let inactive =
        |version, state| Event::Workload(key("x"), Some(Workload { active: false, ..workload(version, state) }));
    let running = inactive(1, State::Admitted(Admission { cluster_queue: "cq".into(), pod_sets }));
    assert_eq!(step(&mut planner, [running, pending("y", &[pod_set(1)])]), ["x stops", "y:QuotaInUse"]);
    assert_eq!(step(&mut planner, [inactive(2, State::Pending(vec![pod_set(1)]))]), ["x:Inactive", "y>a"]);
}

#[derive(Clone, Debug)]
enum Action {
    Submit {
        gpus: u64,
        priority: i32,
    },
    Finish(prop::sample::Index),
    /// The watch shows a new version: with the admission if the write won, and without it if not.
    Observe(prop::sample::Index, bool),
    Resize(u64),
    Stop(bool),
    Restart,
    Decide,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => (1..6_u64, 0..3).prop_map(|(gpus, priority)| Action::Submit { gpus, priority }),
        2 => any::<prop::sample::Index>().prop_map(Action::Finish),
        2 => any::<(prop::sample::Index, bool)>().prop_map(|(index, won)| Action::Observe(index, won)),
        1 => (0..12_u64).prop_map(Action::Resize),
        1 => prop::bool::weighted(0.3).prop_map(Action::Stop),
        1 => Just(Action::Restart),
        4 => Just(Action::Decide),
    ]
}

/// A workload as the API server has it, and the admission that is on its way there.
struct Stored {
    gpus: u64,
    workload: Workload,
    in_flight: Option<Admission>,
}

impl Stored {
    fn holds(&self) -> bool {
        self.in_flight.is_some() || matches!(self.workload.state, State::Admitted(_))
    }
}

proptest! {
    /// The audit admits by the plainest method, one workload at a time, and must get the same list.
    #[test]
    fn admissions_are_exactly_those_that_fit_in_order(strict: bool, actions in prop::collection::vec(action(), 0..120)) {
        let (mut quota, mut stopped) = (8, false);
        let spec = |quota| ClusterQueue { strict, ..queue(&[("a", quota)]) };
        let mut live = planner(spec(quota));
        let mut store = BTreeMap::<Key, Stored>::new();
        for (time, action) in (0..).zip(actions) {
            let pick = |index: prop::sample::Index| store.keys().nth(index.index(store.len().max(1))).cloned();
            match action {
                Action::Submit { gpus, priority } => {
                    let workload = Workload { priority, submitted: (time, 0), ..workload(time, State::Pending(vec![pod_set(gpus)])) };
                    live.apply(Event::Workload(key(time), Some(workload.clone())));
                    store.insert(key(time), Stored { gpus, workload, in_flight: None });
                }
                Action::Finish(index) => if let Some(key) = pick(index) {
                    store.remove(&key);
                    live.apply(Event::Workload(key, None));
                },
                Action::Observe(index, won) => if let Some(key) = pick(index) {
                    let stored = store.get_mut(&key).unwrap();
                    stored.workload.version = Version(time.to_string());
                    if let Some(admission) = stored.in_flight.take().filter(|_| won) {
                        stored.workload.state = State::Admitted(admission);
                    }
                    live.apply(Event::Workload(key, Some(stored.workload.clone())));
                },
                Action::Resize(size) => {
                    quota = size;
                    live.apply(set_queue(spec(quota)));
                }
                Action::Stop(stop) => {
                    stopped = stop;
                    live.apply(local_queue(stop));
                }
                Action::Restart => {
                    live = planner(spec(quota));
                    live.apply(local_queue(stopped));
                    for (key, stored) in &mut store {
                        stored.in_flight = None;
                        live.apply(Event::Workload(key.clone(), Some(stored.workload.clone())));
                    }
                }
                Action::Decide => {
                    let mut used: u64 = store.values().filter(|stored| stored.holds()).map(|stored| stored.gpus).sum();
                    let mut waiting: Vec<_> = store.iter().filter(|(_, stored)| !stored.holds() && !stopped).collect();
                    waiting.sort_by_key(|(_, stored)| (-stored.workload.priority, stored.workload.submitted));
                    let mut expected = Vec::new();
                    for (key, stored) in waiting {
                        if used + stored.gpus <= quota {
                            used += stored.gpus;
                            expected.push(key.clone());
                        } else if strict {
                            break;
                        }
                    }
                    let mut admitted = Vec::new();
                    for decision in live.decide() {
                        match decision {
                            Decision::Admit(key, admission) => {
                                store.get_mut(&key).unwrap().in_flight = Some(admission);
                                admitted.push(key);
                            }
                            Decision::ClusterQueueStatus(_, status) => {
                                prop_assert_eq!(Vec::from_iter(status.usage.into_values()), [Amount::units(used)]);
                                prop_assert_eq!(status.pending + status.admitted, store.len());
                            }
                            _ => {}
                        }
                    }
                    prop_assert_eq!(admitted, expected);
                }
            }
        }
    }
}
