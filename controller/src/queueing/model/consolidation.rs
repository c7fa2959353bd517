//! Passes of consolidation: what may move, which steps begin, and the taints that go with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use berth_api::{
    events::Severity,
    kueue::conditions::{self, ADMITTED, EVICTED, FINISHED, MOVING},
    own,
};
use berth_planner::{Gain, Key, Name, Pace, Requirement, SeatState, Step, Time, selects};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;

use super::Model;
use crate::{
    clock,
    digest::{self, Marks},
    queueing::{
        metrics::Owner,
        steering::{MOVE_TIME, Remedy},
        writer::{Change, Kind, News, Target, Write},
    },
};

/// A node that no autoscaler has removed by then is like any other again.
const EMPTY_TIME: Duration = Duration::from_hours(1);

#[derive(Default)]
pub(super) struct Mover {
    /// Each with its selector, and the disruptions that it allows.
    budgets: BTreeMap<Key, (Vec<Requirement>, usize)>,
    pub pace: Pace,
    /// The workloads that are on their way.
    pub moving: BTreeSet<Key>,
    /// What has been written to nodes, until their watch shows it.
    pub written: BTreeMap<String, Marks>,
    pub next_expiry: Option<Time>,
}

/// Pods, by their disruption budgets.
type Disruptions = BTreeMap<Key, usize>;

impl Model {
    pub fn disruption_budget(&mut self, key: Key, object: Option<PodDisruptionBudget>) {
        self.mover.budgets.remove(&key);
        let Some(PodDisruptionBudget { metadata, spec, status }) = object else { return };
        let status = status.filter(|it| it.observed_generation == metadata.generation);
        let allowed = status.and_then(|it| usize::try_from(it.disruptions_allowed?).ok()).unwrap_or(0);
        let selector = spec.and_then(|it| it.selector).map(|it| digest::label_selector(&it));
        self.stale.gangs.extend(self.mover.moving.iter().filter(|it| it.namespace == key.namespace).cloned());
        self.mover.budgets.extend(selector.map(|it| (key, (it, allowed))));
    }

    /// Adds its pods that run. Fails with the name of a budget that they would break.
    pub(super) fn disrupt<'a>(
        &self,
        namespace: &str,
        pods: impl Iterator<Item = &'a String>,
        all: &mut Disruptions,
    ) -> Result<(), Key> {
        let budgets = self.mover.budgets.range(Key::new(namespace, "")..).take_while(|it| it.0.namespace == namespace);
        for labels in pods.filter_map(|it| self.planner.labels_of_pod(&Key::new(namespace, it))) {
            let own = budgets.clone().filter(|(_, it)| selects(&[vec![it.0.clone()]], labels));
            for (index, (name, (_, allowed))) in own.enumerate() {
                let count = all.entry(name.clone()).or_default();
                *count += 1;
                // The API server evicts no pod that has two.
                (*count <= *allowed && index == 0).then_some(()).ok_or_else(|| name.clone())?;
            }
        }
        Ok(())
    }

    /// Since when it has run where it is, if it may be moved now.
    fn settled(&self, key: &Key) -> Option<Time> {
        let (record, flock) = (self.workloads.get(key)?, self.flocks.get(key)?);
        let by_queue = || self.cluster_queues.get(&record.status.admission.as_ref()?.cluster_queue)?.is_movable;
        let may_move = flock.guests.values().all(|it| {
            it.home.is_some()
                && it.is_replaceable
                && it.is_movable.or(record.is_movable).or_else(|| by_queue().filter(|_| it.is_remade)) == Some(true)
                // Each pod may have volumes of its own, of which the planner knows nothing.
                && self.prices.volumes.terms(&it.volumes).next().is_none()
        });
        let is_calm = record.remedy.is_none() && [MOVING, EVICTED, FINISHED].iter().all(|it| record.is(it).is_none());
        // Its seats could not say which ranks are still to run.
        let is_whole = flock.guests.len() == record.seats();
        (may_move && is_calm && is_whole).then_some(())?;
        self.disrupt(&key.namespace, flock.guests.keys(), &mut Disruptions::new()).ok()?;
        let moved = conditions::find(&record.status.conditions, MOVING).map(|it| clock::of(&it.last_transition_time));
        flock.guests.values().map(|it| it.created).chain(moved).chain([record.since(ADMITTED)?]).max()
    }

    /// Begins the steps that it may, and returns the rest.
    pub(super) fn consolidate(&mut self, now: Time) -> Vec<(Step, Option<String>)> {
        let settled = BTreeMap::from_iter(self.flocks.keys().filter_map(|key| Some((key.clone(), self.settled(key)?))));
        let (rules, mut disruptions) = (self.config.savings.rules(), Disruptions::new());
        // Their budgets may not show them yet.
        for (key, flock) in self.mover.moving.iter().filter_map(|it| self.flocks.get_key_value(it)) {
            _ = self.disrupt(&key.namespace, flock.guests.keys(), &mut disruptions);
        }
        let mut left = Vec::new();
        for step in self.planner.consolidate(&rules, &|key| settled.get(key).copied()) {
            let mut with_it = disruptions.clone();
            let mut workloads = step.moves.iter().map(|it| &it.workload);
            let budget =
                workloads.try_for_each(|it| self.disrupt(&it.namespace, self.flocks[it].guests.keys(), &mut with_it));
            let obstacle = match budget {
                Err(name) => Some(format!("PodDisruptionBudget {name}")),
                _ if !self.mover.pace.allows(step.pods(), &rules, now) => {
                    Some(format!("the limit of {} pods an hour", rules.pods_per_hour))
                }
                // The taint would turn them away.
                _ if self.has_arrivals(&step) => Some("other pods on their way to its nodes".into()),
                Ok(()) if !self.config.savings.consolidate => {
                    disruptions = with_it;
                    None
                }
                Ok(()) => {
                    disruptions = with_it;
                    self.begin(step, now);
                    continue;
                }
            };
            left.push((step, obstacle));
        }
        left
    }

    fn has_arrivals(&mut self, step: &Step) -> bool {
        let nodes = BTreeSet::from_iter(step.moves.iter().flat_map(|it| it.to.iter().flatten()));
        let gangs = BTreeSet::from_iter(nodes.iter().flat_map(|it| self.planner.gangs_on(it)).cloned());
        let mut seats = gangs.iter().filter(|it| !self.mover.moving.contains(it)).flat_map(|it| self.planner.seats(it));
        seats.any(|it| it.sitter.is_some() && it.state != SeatState::Bound && nodes.contains(&it.node))
    }

    fn begin(&mut self, step: Step, now: Time) {
        self.mover.pace.count(step.pods(), now);
        let (gain, why) = match &step.gain {
            Gain::EmptyNodes(nodes, _) => ("empty_node", format!("to empty {}", nodes.join(", "))),
            Gain::Room(workload, nodes) => {
                self.planner.keep_for(workload, nodes);
                ("make_room", format!("to make room for Workload {workload}"))
            }
        };
        for it in step.moves {
            let message = format!("It moves to {} {why}", names(&it.to).join(", "));
            tracing::info!(workload = %it.workload, "{message}");
            self.metrics.count(&[Owner::Nobody], "berth_consolidation_moves", &vec![("gain", gain.into())]);
            self.tell(
                Kind::Workload,
                &it.workload,
                self.workloads[&it.workload].uid.clone(),
                "Moving",
                message.clone(),
            );
            self.mover.moving.insert(it.workload.clone());
            self.remedy(&it.workload, Remedy::Move(it.to, message), now);
        }
        if let Gain::EmptyNodes(nodes, _) = &step.gain {
            let emptied = Some(Time::from_secs(now.as_secs()));
            nodes.iter().for_each(|node| self.mark(node, Marks { emptied, ..self.marks(node) }));
        }
    }

    pub(super) fn tell(&mut self, kind: Kind, key: &Key, uid: String, reason: &str, note: String) {
        let about = Target { kind, key: key.clone() };
        self.output.news.push(News { about, uid, severity: Severity::Normal, reason: reason.into(), note });
    }

    /// As they are about to be.
    pub(super) fn marks(&self, node: &str) -> Marks {
        self.mover.written.get(node).copied().unwrap_or_else(|| self.machines.marks(node))
    }

    fn mark(&mut self, node: &str, marks: Marks) {
        if self.marks(node) != marks {
            self.mover.written.insert(node.into(), marks);
            let write =
                Write { urgent: true, uid: String::new(), version: String::new(), change: Change::Taints(marks) };
            self.write(Kind::Node, Key::new("", node), Some(write));
        }
    }

    /// A node is held while a pod is on its way there, and stays marked as emptied until work is placed there.
    pub(super) fn tend_taints(&mut self, now: Time) {
        let (workloads, machines) = (&self.workloads, &self.machines);
        self.mover.moving.retain(|it| workloads.get(it).is_some_and(|it| it.is_moving()));
        self.mover.written.retain(|node, marks| machines.labels(node).is_some() && machines.marks(node) != *marks);
        let ends = self.mover.moving.iter().map(|it| (it, workloads[it].since(MOVING).unwrap_or(now) + MOVE_TIME));
        let coming = Vec::from_iter(ends.chain(self.heirs.on_their_way()).filter(|it| now < it.1));
        let seats = coming.iter().flat_map(|it| self.planner.seats(it.0));
        let held = BTreeSet::from_iter(seats.filter(|it| it.state != SeatState::Bound).map(|it| it.node.to_string()));
        self.mover.next_expiry = coming.iter().map(|it| it.1).min();
        for node in BTreeSet::from_iter(held.iter().chain(self.mover.written.keys()).chain(machines.marked()).cloned())
        {
            let is_empty = !self.planner.has_seats_on(&node);
            let emptied = self.marks(&node).emptied.filter(|at| is_empty && now < at.saturating_add(EMPTY_TIME));
            self.mover.next_expiry =
                self.mover.next_expiry.into_iter().chain(emptied.map(|it| it.saturating_add(EMPTY_TIME))).min();
            self.mark(&node, Marks { is_held: held.contains(&node), emptied });
        }
    }
}

/// At most a few.
fn names(nodes: &[Vec<Name>]) -> Vec<String> {
    BTreeSet::from_iter(nodes.iter().flatten()).into_iter().take(16).map(ToString::to_string).collect()
}

pub(super) fn describe((step, waits_for): &(Step, Option<String>)) -> own::Step {
    let moves = step.moves.iter().map(|it| own::Move {
        workload: it.workload.to_string(),
        from: names(&it.from),
        to: names(&it.to),
    });
    let (empties, makes_room_for) = match &step.gain {
        Gain::EmptyNodes(nodes, _) => (nodes.iter().map(ToString::to_string).collect(), None),
        Gain::Room(workload, _) => (Vec::new(), Some(workload.to_string())),
    };
    own::Step { empties, makes_room_for, moves: moves.collect(), waits_for: waits_for.clone() }
}
