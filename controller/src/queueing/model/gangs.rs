//! Workloads that hold quota, and their way to their nodes.

use std::{mem, time::Duration};

use berth_api::{
    events::Severity,
    kueue::{
        Verdict,
        conditions::{ADMITTED, EVICTED, FINISHED, MOVING, PODS_READY, WAITING_FOR_NODES},
    },
};
use berth_planner::{Key, Name, Placement, Time};

use super::Model;
use crate::{
    clock,
    queueing::{
        record::Record,
        steering::{BY_NO_NODES, BY_NODES, Flock, Move, Outcome, Remedy, Scene},
        wording,
        writer::{Change, Kind, News, Target, Write},
    },
};

/// How long new nodes are waited for, unless the flavor says.
const NODE_TIME: Duration = Duration::from_mins(10);
/// A workload that has waited for a flavor's nodes in vain leaves the turn to others for this long.
const TURN_TIME: Duration = Duration::from_mins(1);
const POLL: Duration = Duration::from_secs(1);

impl Model {
    /// Before the planner decides, so that a gang's seats are mended with room that nothing new has taken.
    pub(super) fn tend_gangs(&mut self, now: Time) {
        while let Some((_, gang)) = self.gang_deadlines.first().filter(|it| it.0 <= now) {
            self.stale.gangs.insert(gang.clone());
            self.gang_deadlines.pop_first();
        }
        for node in mem::take(&mut self.stale.nodes) {
            self.stale.gangs.extend(self.planner.gangs_on(&node).cloned());
        }
        for gang in mem::take(&mut self.stale.gangs) {
            let mut flock = self.flocks.remove(&gang).unwrap_or_default();
            let Outcome { moves, deadline, .. } = self.tend(&gang, &mut flock, now);
            for (name, step) in moves {
                self.steer(Key::new(&gang.namespace, &name), flock.guests[&name].uid.clone(), step);
            }
            mem::replace(&mut flock.deadline, deadline).map(|old| self.gang_deadlines.remove(&(old, gang.clone())));
            self.gang_deadlines.extend(deadline.map(|it| (it, gang.clone())));
            if !flock.guests.is_empty() || deadline.is_some() || !flock.is_blank() && self.latest(&gang).is_some() {
                self.flocks.insert(gang, flock);
            }
        }
    }

    /// Of the workloads that go by a name: the one that the pods run on, or else any that has not ended.
    pub(super) fn latest(&self, gang: &Key) -> Option<(&Key, &Record)> {
        self.workloads_of(gang).max_by_key(|(key, it)| (it.is(ADMITTED).is_some(), !self.replaced.contains(key)))
    }

    fn workloads_of(&self, gang: &Key) -> impl Iterator<Item = (&Key, &Record)> {
        let names = self.grown.get(gang).into_iter().flatten().chain([gang]);
        let all = names.filter_map(|it| self.workloads.get_key_value(it)).map(|(key, it)| (key, &**it));
        Vec::from_iter(all.filter(|it| it.1.is(FINISHED).is_none())).into_iter()
    }

    fn tend(&mut self, gang: &Key, flock: &mut Flock, now: Time) -> Outcome {
        let is_delayed = |it: &Record| it.remedy.is_none() && it.placement(&self.machines) == Placement::AfterChecks;
        let delayed = Vec::from_iter(self.workloads_of(gang).filter(|it| is_delayed(it.1)).map(|it| it.0.clone()));
        let deadline = delayed.iter().filter_map(|key| self.seat_late(key, now)).min();
        let Some((key, record)) = self.latest(gang) else {
            return Outcome { moves: flock.let_go(None), ..Outcome::default() };
        };
        if record.is(ADMITTED).is_none() || record.is(EVICTED).is_some() {
            flock.reset();
            return Outcome { deadline, ..Outcome::default() };
        }
        let (key, placement) = (key.clone(), record.placement(&self.machines));
        let mut outcome = match placement {
            _ if record.remedy.is_some() => Outcome::default(),
            Placement::Nodes(nodes) if let Some(remedy) = self.reclaimed(record, &nodes) => {
                Outcome { remedy: Some(remedy), ..Outcome::default() }
            }
            Placement::Nodes(nodes) => self.tend_seated(gang, &key, flock, &nodes, now),
            Placement::AwaitsNodes(flavor) => {
                Outcome { moves: flock.let_go(None), ..self.await_nodes(&key, flavor, flock, now) }
            }
            _ => Outcome { moves: flock.let_go(Some(record)), ..Outcome::default() },
        };
        outcome.remedy.take().into_iter().for_each(|remedy| self.remedy(&key, remedy, now));
        Outcome { deadline: outcome.deadline.into_iter().chain(deadline).min(), ..outcome }
    }

    fn tend_seated(&mut self, gang: &Key, key: &Key, flock: &mut Flock, nodes: &[Vec<Name>], now: Time) -> Outcome {
        let record = &self.workloads[key];
        let move_of =
            |since| (since, self.disrupt(&key.namespace, flock.guests.keys(), &mut Default::default()).is_ok());
        let (moving, is_solitary) = (record.since(MOVING).map(move_of), self.usage.is_solitary(&key.namespace, record));
        let (planner, machines, volumes) = (&mut self.planner, &self.machines, &self.prices.volumes);
        let scene = &mut Scene { gang, workload: key, record, planner, machines, volumes, is_solitary, now };
        let Some((since, is_allowed)) = moving else { return flock.tend(scene, nodes) };
        let moving = flock.tend_move(scene, nodes, since, is_allowed);
        let mut outcome = if moving.remedy.is_none() { flock.tend(scene, nodes) } else { Outcome::default() };
        if let Some(Remedy::Stay(_, why)) = &moving.remedy {
            self.tell(Kind::Workload, key, self.workloads[key].uid.clone(), "Stayed", why.clone());
            self.revoke(key);
        } else if !moving.moves.is_empty() {
            self.bequeath(key, now);
        }
        outcome.moves.extend(moving.moves);
        let deadline = outcome.deadline.into_iter().chain(moving.deadline).min();
        Outcome { remedy: moving.remedy.or(outcome.remedy), deadline, ..outcome }
    }

    /// Chooses its nodes once its checks have passed. They may take a while yet to be ready. Returns when to try again.
    fn seat_late(&mut self, key: &Key, now: Time) -> Option<Time> {
        let record = self.workloads.get(key).filter(|it| it.is(EVICTED).is_none())?;
        let checks = &record.status.admission_checks;
        checks.iter().all(|it| it.state == Verdict::Ready).then_some(())?;
        let since = checks.iter().map(|it| clock::of(&it.last_transition_time.0)).max().unwrap_or(record.created);
        let remedy = match self.planner.find_seats(key, &[], &[])? {
            Ok(nodes) => Remedy::Seat(nodes),
            Err(_) if now < since + NODE_TIME => return Some(now + POLL),
            Err(it) => Remedy::Evict {
                reason: BY_NODES,
                message: format!("Its checks have passed, but it {}", wording::shortage(&it)),
            },
        };
        self.remedy(key, remedy, now);
        None
    }

    fn await_nodes(&mut self, key: &Key, flavor: String, flock: &Flock, now: Time) -> Outcome {
        let (record, patience) =
            (&self.workloads[key], self.flavors.get(&flavor).and_then(|it| it.patience).unwrap_or(NODE_TIME));
        let end = record.since(WAITING_FOR_NODES).unwrap_or(now).saturating_add(patience);
        // A job in stages never has all its pods at once.
        let is_served = flock.bound() > 0 && !flock.has_unbound() && (now >= end || record.is(PODS_READY).is_some());
        let remedy = if is_served || flock.bound() >= record.pods_to_run() {
            Remedy::NodesCame
        } else if now < end {
            return Outcome { deadline: Some(end), ..Outcome::default() };
        } else {
            let message = format!("Flavor {flavor} gained no nodes for it within {patience:?}");
            let (all, until) = self.given_up.entry(key.clone()).or_default();
            (*until, _) = (now + TURN_TIME, all.push(flavor));
            Remedy::Evict { reason: BY_NO_NODES, message }
        };
        Outcome { remedy: Some(remedy), ..Outcome::default() }
    }

    /// It holds for this version. The planner hears at once, so that new seats are not given twice.
    pub(super) fn remedy(&mut self, key: &Key, remedy: Remedy, now: Time) {
        let Some(record) = self.workloads.get_mut(key) else { return };
        if matches!(remedy, Remedy::Seat(_)) && record.is(ADMITTED).is_some() {
            let (about, note) = (
                Target { kind: Kind::Workload, key: key.clone() },
                "Some of its pods have been given other nodes".into(),
            );
            self.output.news.push(News {
                about,
                uid: record.uid.clone(),
                severity: Severity::Normal,
                reason: "Reseated".into(),
                note,
            });
        }
        record.remedy = Some(remedy);
        self.stale.untold.push(key.clone());
        self.tell_planner(now);
    }

    pub(super) fn steer(&mut self, pod: Key, uid: String, step: Move) {
        if step == Move::Withdraw {
            let (about, note) =
                (Target { kind: Kind::Pod, key: pod.clone() }, "Deleted, to be made again where it can run".into());
            self.output.news.push(News {
                about,
                uid: uid.clone(),
                severity: Severity::Normal,
                reason: "Withdrawn".into(),
                note,
            });
        }
        self.write(
            Kind::Pod,
            pod,
            Some(Write { urgent: true, uid, version: String::new(), change: Change::Steer(step) }),
        );
    }
}
