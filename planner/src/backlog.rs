//! The workloads that wait for one ClusterQueue.
//!
//! They are grouped by shape. If one does not fit then neither does any other of its shape, so a pass over the
//! backlog costs one try for each shape and each admission, however many workloads wait.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use crate::{
    Demand, Key, Lack, Reason,
    search::{Menu, Sketch},
    shelf::Shared,
};

/// So many of a class are told when only the numbers of its shortage of room change.
const KEPT_UP_TO_DATE: usize = 8;

/// Everything about a workload, but its age, that decides whether it can be admitted.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    pub priority: i32,
    pub run_time: Option<Duration>,
    pub local_queue: Key,
    pub replaces: Option<Key>,
    pub gang: Option<Arc<Key>>,
    pub demand: Demand,
}

/// A place in the queue; the least is first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub priority: Reverse<i32>,
    pub submitted: (i64, i64),
    pub arrival: u64,
    pub key: Arc<Key>,
}

/// All of a rank that orders it. No two have one arrival.
pub(crate) type Place = (Reverse<i32>, (i64, i64), u64);

impl Rank {
    pub fn place(&self) -> Place {
        (self.priority, self.submitted, self.arrival)
    }
}

pub(crate) type ClassId = u64;

pub(crate) struct Class {
    pub shape: Arc<Shape>,
    pub members: BTreeSet<Rank>,
    /// The first member's.
    pub place: Place,
    /// Worked out once for each state of the queue's spec and its flavors.
    pub menu: Option<Result<Arc<Menu>, Reason>>,
    /// Of that, unless it grows from another.
    pub sketch: Option<Arc<Sketch>>,
    pub reason: Option<Reason>,
    /// For how many pods there seemed to be room when a search last failed.
    pub room_in_vain: u64,
    /// The members that have not been told `reason`, by their arrival.
    untold: BTreeMap<u64, Arc<Key>>,
}

impl Class {
    pub fn has_untold(&self) -> bool {
        !self.untold.is_empty()
    }

    /// Whether a search has failed for it as its queue now is, and all its members know why.
    pub fn is_familiar(&self) -> bool {
        self.sketch.is_some() && self.untold.is_empty() && self.reason.as_ref().is_some_and(Reason::is_from_search)
    }

    /// Whether all its members have been told that it lacks quota, and no more than that.
    pub fn is_known_to_lack_quota(&self) -> bool {
        self.untold.is_empty() && self.reason.as_ref().is_some_and(|it| it.is_passing() && it.lacks().next().is_none())
    }
}

#[derive(Default)]
pub(crate) struct Backlog {
    pub classes: BTreeMap<ClassId, Class>,
    ids: BTreeMap<Shared<Shape>, ClassId>,
    /// The classes with new members.
    fresh: BTreeSet<ClassId>,
    next_id: ClassId,
}

impl Backlog {
    /// Returns the copy of the shape that its other members hold.
    pub fn insert(&mut self, shape: Arc<Shape>, rank: Rank) -> Arc<Shape> {
        self.next_id += 1;
        let id = *self.ids.entry(Shared(shape.clone())).or_insert(self.next_id);
        let (members, untold) = Default::default();
        let class = self.classes.entry(id).or_insert(Class {
            shape,
            members,
            place: rank.place(),
            menu: None,
            sketch: None,
            reason: None,
            room_in_vain: 0,
            untold,
        });
        class.untold.insert(rank.arrival, rank.key.clone());
        class.place = class.place.min(rank.place());
        class.members.insert(rank);
        self.fresh.insert(id);
        class.shape.clone()
    }

    pub fn remove(&mut self, shape: &Arc<Shape>, rank: &Rank) {
        let shape = &Shared(shape.clone());
        let Some((&id, class)) = self.ids.get(shape).and_then(|id| Some((id, self.classes.get_mut(id)?))) else {
            return;
        };
        class.untold.remove(&rank.arrival);
        class.members.remove(rank);
        if let Some(first) = class.members.first() {
            class.place = first.place();
        } else {
            self.classes.remove(&id);
            self.ids.remove(shape);
            self.fresh.remove(&id);
        }
    }

    /// The class whose first member this is.
    pub fn led_by(&self, shape: &Arc<Shape>, rank: &Rank) -> Option<ClassId> {
        self.ids.get(&Shared(shape.clone())).copied().filter(|id| self.classes[id].members.first() == Some(rank))
    }

    /// The classes to try: of those that have new members and those that `woken` picks, the ones that are worth it.
    pub fn due(
        &mut self,
        woken: Option<&dyn Fn(&Class) -> bool>,
        mut is_worth: impl FnMut(&mut Class) -> bool,
    ) -> BTreeSet<ClassId> {
        let mut fresh = mem::take(&mut self.fresh);
        let Some(woken) = woken else {
            fresh.retain(|id| self.classes.get_mut(id).is_some_and(&mut is_worth));
            return fresh;
        };
        let due = self.classes.iter_mut().filter(|(id, it)| fresh.contains(id) || woken(it));
        due.filter_map(|(id, it)| is_worth(it).then_some(*id)).collect()
    }

    pub fn wake(&mut self, classes: &BTreeSet<ClassId>) {
        self.fresh.extend(classes.iter().filter(|it| self.classes.contains_key(it)));
    }

    /// Has some of the classes tried again. Returns whether any of the others waits for room.
    pub fn stir(&mut self, is_helped: impl Fn(&Lack) -> bool) -> bool {
        let lacks = || {
            self.classes.iter().flat_map(|(id, it)| it.reason.iter().flat_map(Reason::lacks).map(move |it| (id, it)))
        };
        self.fresh.extend(lacks().filter(|it| is_helped(it.1)).map(|it| it.0));
        lacks().any(|it| !is_helped(it.1))
    }

    /// Records why a class waits, and returns the members to whom that is news.
    pub fn explain(&mut self, id: ClassId, reason: &Reason) -> Vec<Arc<Key>> {
        let Some(class) = self.classes.get_mut(&id) else { return Vec::new() };
        let mut untold = mem::take(&mut class.untold);
        if let Some(old) = class.reason.replace(reason.clone()).filter(|old| old.has_cause_of(reason)) {
            let first = class.members.iter().take(if old.lacks().eq(reason.lacks()) { 0 } else { KEPT_UP_TO_DATE });
            untold.extend(first.map(|rank| (rank.arrival, rank.key.clone())));
            return untold.into_values().collect();
        }
        class.members.iter().map(|rank| rank.key.clone()).collect()
    }
}
