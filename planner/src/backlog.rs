//! The workloads that wait for one ClusterQueue.
//!
//! They are grouped by shape. If one does not fit then neither does any other of its shape, so a pass over the
//! backlog costs one try for each shape and each admission, however many workloads wait.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use crate::{Key, PodSet, Reason};

/// Everything about a workload that decides whether it can be admitted.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    pub local_queue: Key,
    pub pod_sets: Vec<PodSet>,
}

/// A place in the queue; the least is first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub priority: Reverse<i32>,
    pub submitted: (i64, i64),
    pub arrival: u64,
    pub key: Key,
}

#[derive(Default)]
struct Class {
    members: BTreeSet<Rank>,
    reason: Option<Reason>,
    /// The members that have not been told `reason`.
    untold: BTreeSet<Rank>,
}

#[derive(Default)]
pub(crate) struct Backlog {
    classes: BTreeMap<Arc<Shape>, Class>,
    /// The shapes with new members.
    fresh: BTreeSet<Arc<Shape>>,
    len: usize,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the copy of the shape that its other members hold.
    pub fn insert(&mut self, shape: Arc<Shape>, rank: Rank) -> Arc<Shape> {
        let shape = self.classes.get_key_value(&shape).map_or(shape, |(known, _)| known.clone());
        let class = self.classes.entry(shape.clone()).or_default();
        class.untold.insert(rank.clone());
        self.len += usize::from(class.members.insert(rank));
        self.fresh.insert(shape.clone());
        shape
    }

    pub fn remove(&mut self, shape: &Shape, rank: &Rank) {
        let Some(class) = self.classes.get_mut(shape) else { return };
        class.untold.remove(rank);
        self.len -= usize::from(class.members.remove(rank));
        if class.members.is_empty() {
            self.classes.remove(shape);
        }
    }

    pub fn first(&self, shape: &Shape) -> Option<Rank> {
        self.classes.get(shape)?.members.first().cloned()
    }

    /// The shapes to try, by their first members: all of them, or only those that have new members.
    pub fn heads(&mut self, all: bool) -> BTreeMap<Rank, Arc<Shape>> {
        let fresh = mem::take(&mut self.fresh);
        let head = |shape: &Arc<Shape>| Some((self.first(shape)?, shape.clone()));
        if all { self.classes.keys().filter_map(head).collect() } else { fresh.iter().filter_map(head).collect() }
    }

    /// Records why a shape waits, and returns the members to whom that is news.
    pub fn explain(&mut self, shape: &Shape, reason: &Reason) -> Vec<Key> {
        let Some(class) = self.classes.get_mut(shape) else { return Vec::new() };
        let untold = mem::take(&mut class.untold);
        let unchanged = class.reason.replace(reason.clone()).is_some_and(|old| old == *reason);
        if unchanged { &untold } else { &class.members }.iter().map(|rank| rank.key.clone()).collect()
    }
}
