//! The pools that a job could go to, the best first, and those that have refused it.

use std::{collections::BTreeMap, time::Duration};

use super::{Dispatcher, Excuse, Fleet, Link, Pool, Turn, Worker};
use crate::Time;

/// A refusal is never believed for longer, since a worker's summary does not show all that it depends on.
const MEMORY: Duration = Duration::from_secs(55);
/// Nor is a worker asked again sooner.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Room {
    Now,
    Unknown,
    NewNodes,
    /// Once other work has left.
    Later,
    Never,
}

pub(super) struct Prospect {
    pub worker: String,
    pub flavor: String,
    pub room: Room,
    pub is_avoided: bool,
}

/// What a refusal was of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    /// Running it at once. That holds until the worker's summary changes.
    Now,
    Disturbing,
    /// Running it at all, for a while.
    Anything,
    /// The same, until the worker is set up otherwise.
    Ever,
}

struct Refusal {
    excuse: Excuse,
    at: Time,
    /// The worker's, then.
    revision: u64,
    epoch: u64,
}

/// By the worker and the flavor.
#[derive(Default)]
pub(super) struct Refusals(BTreeMap<(String, String, Scope), Refusal>);

impl Refusal {
    fn end(&self, scope: Scope, worker: &Worker) -> Time {
        let is_outdated = scope == Scope::Now && worker.revision != self.revision
            || scope != Scope::Anything && worker.epoch != self.epoch;
        self.at + if is_outdated { PAUSE } else { MEMORY }
    }
}

impl Refusals {
    pub fn expire(&mut self, fleet: &Fleet, now: Time) {
        self.0.retain(|key, it| fleet.workers.get(&key.0).is_some_and(|worker| now < it.end(key.2, worker)));
    }

    pub fn next_end(&self, fleet: &Fleet) -> Option<Time> {
        self.0.iter().filter_map(|(key, it)| Some(it.end(key.2, fleet.workers.get(&key.0)?))).min()
    }

    fn of(&self, worker: &str, flavor: &str) -> impl Iterator<Item = (Scope, &Excuse)> {
        let key = |scope| (worker.to_owned(), flavor.to_owned(), scope);
        self.0.range(key(Scope::Now)..=key(Scope::Ever)).map(|(key, it)| (key.2, &it.excuse))
    }
}

impl Turn<'_> {
    /// Those of its queue that its owner allows, in the operator's order.
    pub(super) fn allowed(&self) -> impl Iterator<Item = &String> {
        let only = &self.job.wishes.only;
        self.job.workers.iter().filter(|it| only.is_empty() || self.place_among(only, it).is_some())
    }

    fn place_among(&self, names: &[String], worker: &String) -> Option<usize> {
        let region = self.fleet.workers.get(worker).and_then(|it| it.region.as_ref());
        names.iter().position(|it| it == worker || Some(it) == region)
    }

    pub(super) fn is_up(&self, worker: &str) -> bool {
        self.fleet.workers.get(worker).is_some_and(|it| it.link == Link::Up)
    }

    fn room(&self, pool: &Pool) -> Room {
        match pool.nodes {
            _ if self.fleet.rules.dispatcher != Dispatcher::Ranked && !pool.holds(&self.job.sets, |it| it.free) => {
                Room::Unknown
            }
            None => Room::Unknown,
            _ if pool.holds(&self.job.sets, |it| it.free) => Room::Now,
            _ if pool.is_elastic => Room::NewNodes,
            _ if pool.holds(&self.job.sets, |it| it.all) => Room::Later,
            _ => Room::Never,
        }
    }

    /// By their room, then by the owner's preference, then by price, then in the operator's order.
    pub(super) fn prospects(&self) -> Vec<Prospect> {
        let mut all = Vec::new();
        for name in self.allowed().filter(|it| self.is_up(it)) {
            let (worker, preference) = (&self.fleet.workers[name], self.place_among(&self.job.wishes.preferred, name));
            for (flavor, pool) in &worker.pools {
                let (room, is_avoided) = (self.room(pool), self.now < worker.avoided_until(flavor));
                if room != Room::Never && self.job.takes(pool.is_preemptible) && !self.job.quota.spent.contains(flavor)
                {
                    let rank = ((room, preference.unwrap_or(usize::MAX)), pool.price.unwrap_or(f64::MAX));
                    all.push((rank, Prospect { worker: name.clone(), flavor: flavor.clone(), room, is_avoided }));
                }
            }
        }
        all.sort_by(|(one, _), (other, _)| one.0.cmp(&other.0).then(one.1.total_cmp(&other.1)));
        all.into_iter().map(|it| it.1).collect()
    }

    /// Room that is there already needs no autoscaler, so a flavor that is avoided may still be asked for that.
    pub(super) fn is_open(&self, it: &Prospect, may_disturb: bool) -> bool {
        let other = if may_disturb { Scope::Now } else { Scope::Disturbing };
        let is_harmless = it.room == Room::Now && (!may_disturb || self.fleet.rules.dispatcher != Dispatcher::Ranked);
        (is_harmless || !it.is_avoided) && self.dispatch.refusals.of(&it.worker, &it.flavor).all(|it| it.0 == other)
    }

    pub(super) fn note_refusal(&mut self, name: &str, flavors: &[String], scope: Scope, excuse: &Excuse) {
        let Some(worker @ Worker { revision, epoch, .. }) = self.fleet.workers.get(name) else { return };
        let all = worker.pools.keys().filter(|it| it.is_empty() || flavors.is_empty() || flavors.contains(it));
        for flavor in all {
            let refusal = Refusal { excuse: excuse.clone(), at: self.now, revision: *revision, epoch: *epoch };
            self.dispatch.refusals.0.insert((name.into(), flavor.clone(), scope), refusal);
        }
    }

    pub(super) fn avoid(&mut self, name: &str, flavors: &[String]) {
        let Some(worker) = self.fleet.workers.get_mut(name) else { return };
        let all = Vec::from_iter(worker.pools_of(flavors).map(|it| (it.0.clone(), self.now)));
        worker.failures.extend(all);
    }

    /// For a worker that has no offer, with whether that is for good.
    pub(super) fn excuse(&self, name: &str) -> (Excuse, bool) {
        let Some(worker) = self.fleet.workers.get(name).filter(|it| it.link == Link::Up) else {
            return (Excuse::CutOff, false);
        };
        let of_pool = |(flavor, pool): (&String, &Pool)| match self.dispatch.refusals.of(name, flavor).last() {
            _ if !self.job.takes(pool.is_preemptible) => (3, Excuse::Unsuitable),
            _ if self.room(pool) == Room::Never => (2, Excuse::TooSmall),
            Some((scope, excuse)) => (u8::from(scope == Scope::Ever), excuse.clone()),
            None if self.job.quota.spent.contains(flavor) => (0, Excuse::NoQuota),
            None if self.now < worker.avoided_until(flavor) => (0, Excuse::Avoided),
            None => (0, Excuse::NoRoom),
        };
        // That of the pool which came nearest.
        let (distance, excuse) =
            worker.pools.iter().map(of_pool).min_by_key(|it| it.0).unwrap_or((3, Excuse::Unsuitable));
        (excuse, distance > 0)
    }
}
