//! A Deployment's pod cannot move: it ends with its Workload, and another is made. That one inherits its quota and its seat.

use std::{collections::BTreeMap, time::Duration};

use berth_api::kueue::conditions::FINISHED;
use berth_planner::{Event, Holding, Key, Placement, State, Time, Workload};

use super::Model;
use crate::queueing::{record::Record, steering::MOVE_TIME};

/// How long what has ended is kept for an heir.
const WAKE: Duration = Duration::from_secs(30);

/// By the workload that was moved.
#[derive(Default)]
pub(super) struct Heirs(BTreeMap<Key, Bequest>);

struct Bequest {
    lineage: String,
    /// As it last was, with its new seat.
    estate: Workload,
    heir: Option<Key>,
    is_taken: bool,
    until: Time,
}

impl Heirs {
    /// The gangs whose seats are held, and until when.
    pub fn on_their_way(&self) -> impl Iterator<Item = (&Key, Time)> {
        self.0.iter().map(|(key, it)| (it.heir.as_ref().filter(|_| it.is_taken).unwrap_or(key), it.until))
    }

    pub fn deadline(&self) -> Option<Time> {
        self.0.values().map(|it| it.until).min()
    }

    /// Returns those that the planner must hear of again.
    pub fn expire(&mut self, now: Time) -> Vec<Key> {
        self.0.extract_if(.., |_, it| it.until <= now).flat_map(|(key, it)| it.heir.into_iter().chain([key])).collect()
    }

    /// For a workload that is new.
    pub fn introduce(&mut self, key: &Key, record: &Record) {
        let mut open = self.0.iter_mut().filter(|(old, it)| old.namespace == key.namespace && it.heir.is_none());
        let own = open.find(|it| Some(&it.1.lineage) == record.lineage.as_ref());
        own.into_iter().for_each(|it| it.1.heir = Some(key.clone()));
    }
}

impl Bequest {
    /// What the planner is to know of the old workload. Its pod takes room on its node for as long as it is there.
    fn remains(&self, present: Option<Workload>) -> Option<Workload> {
        let mut workload = present.or_else(|| (!self.is_taken).then(|| self.estate.clone()))?;
        if let (State::Holding(holding), true) = (&mut workload.state, self.is_taken) {
            holding.admission.placement = Placement::Unchecked;
        }
        Some(workload)
    }
}

impl Model {
    /// For a workload whose pod is about to be evicted.
    pub(super) fn bequeath(&mut self, key: &Key, now: Time) -> Option<()> {
        let lineage = self.workloads.get(key)?.lineage.clone().filter(|_| !self.heirs.0.contains_key(key))?;
        let estate = self.for_planner(key, now)?;
        self.heirs
            .0
            .insert(key.clone(), Bequest { lineage, estate, heir: None, is_taken: false, until: now + MOVE_TIME });
        Some(())
    }

    /// For a move that is given up.
    pub(super) fn revoke(&mut self, key: &Key) {
        self.stale.untold.extend(self.heirs.0.remove(key).and_then(|it| it.heir));
    }

    /// Tells the planner of a workload that has moved, or of its heir. Returns `false` for any other.
    pub(super) fn pass_on(&mut self, key: &Key, now: Time) -> bool {
        let found = self.heirs.0.iter().find(|(old, it)| *old == key || it.heir.as_ref() == Some(key));
        let Some((old, mut bequest)) = found.map(|it| it.0.clone()).and_then(|it| self.heirs.0.remove_entry(&it))
        else {
            return false;
        };
        let has_ended =
            self.workloads.get(&old).is_none_or(|it| it.is(FINISHED).is_some() || it.status.admission.is_none());
        let present = self.for_planner(&old, now).filter(|_| !has_ended);
        let heir = bequest.heir.clone().map(|key| (self.for_planner(&key, now), key));
        if has_ended && heir.is_none() {
            bequest.until = bequest.until.min(now + WAKE);
        }
        bequest.is_taken = heir.is_some();
        self.planner.apply(Event::Workload(old.clone(), bequest.remains(present.clone())));
        if let (Some((workload, heir)), State::Holding(Holding { admission, .. })) = (heir, &bequest.estate.state) {
            self.planner.apply(Event::Workload(heir.clone(), workload));
            // With no quota for both, it waits for the old pod to end, and nobody gets in between.
            if !self.planner.admit_as(&heir, admission) && !has_ended {
                bequest.is_taken = false;
                self.planner.apply(Event::Workload(heir.clone(), None));
                self.planner.apply(Event::Workload(old.clone(), bequest.remains(present)));
            }
            self.stale.workloads.insert(heir);
        }
        self.heirs.0.insert(old, bequest);
        true
    }
}
