//! Turns what has been marked into the classes that are worth a try.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use super::{Planner, seats::Stir, vigil::Lookout};
use crate::{
    Lack,
    backlog::{Class, ClassId},
    quota::{Name, NodeId, SlotId},
};

const CLASSES_PER_STEP: usize = 6;

impl Planner {
    /// Marks what a change on the nodes may have helped, or has made of a promise.
    fn follow_room(&mut self) {
        let stirred = mem::take(&mut self.marks.stirred);
        if stirred == Stir::None {
            return;
        }
        self.roomless.retain(|name| {
            self.marks.visit(name, false);
            let is_helped = |lack: &Lack| stirred == Stir::All || *lack == Lack::Company;
            self.pools.get_mut(name).is_some_and(|pool| pool.backlog.stir(is_helped))
        });
        let shaken = self.terrain.cluster.take_shaken();
        let promises = self
            .promises
            .values()
            .filter(|it| it.could_move && !self.review.hurries(&it.tenant.pool) || shaken.contains(&it.tenant.gang));
        promises.for_each(|it| self.marks.visit(&it.tenant.pool, false));
    }

    /// By root: each queue to visit, with the classes to try.
    pub(super) fn due_trees(&mut self) -> BTreeMap<NodeId, BTreeMap<Name, BTreeSet<ClassId>>> {
        self.follow_room();
        let mut freed = BTreeMap::<_, Option<Vec<SlotId>>>::new();
        for (name, slots) in mem::take(&mut self.marks.freed) {
            let Some(pool) = self.pools.get(&name) else { continue };
            let all = freed.entry(self.forest[pool.node].root).or_insert(Some(Vec::new()));
            // A lower share lets a queue preempt for any resource.
            match (all.as_mut(), slots.filter(|_| self.settings.fair_sharing.is_none())) {
                (Some(all), Some(slots)) => all.extend(slots),
                _ => *all = None,
            }
        }
        let mut trees = BTreeMap::from_iter(freed.keys().map(|root| (*root, BTreeMap::new())));
        let marked = mem::take(&mut self.marks.due);
        let marked = BTreeMap::from_iter(marked.iter().filter_map(|it| Some((self.pools.get(it.0)?.node, *it.1))));
        let woken = freed.keys().flat_map(|root| self.forest.queue_ids_under(*root));
        let woken = woken.filter(|it| !marked.contains_key(it)).map(|it| (it, None));
        for (node, mark) in marked.iter().map(|it| (*it.0, Some(*it.1))).chain(woken) {
            let (name, pool) = (&self.forest[node].name, &mut self.pools[node]);
            let root = self.forest[pool.node].root;
            let slots = if mark == Some(true) { Some(&None) } else { freed.get(&root) };
            let is_helped = |class: &Class| match (slots, &class.menu) {
                (Some(Some(slots)), Some(menu)) => menu.as_ref().is_ok_and(|menu| menu.has_any(slots)),
                _ => true,
            };
            let (is_hurried, mut counted) = (self.review.hurries(name), 0);
            let (forest, terrain, vigil) = (&self.forest, &mut self.terrain, &mut self.vigil);
            let mut lookout = Lookout { forest, terrain, vigil, queue: pool.node };
            let due = pool.backlog.due(slots.map(|_| &is_helped as _), |class| {
                counted += usize::from(is_hurried);
                !is_hurried || class.has_untold() || lookout.seems_to_fit(class)
            });
            if counted > 0 {
                self.review.postpone(name);
                self.review.spend(counted / CLASSES_PER_STEP);
            }
            let tree = trees.entry(root).or_default();
            if !due.is_empty() || mark.is_some() {
                tree.insert(name.clone(), due);
            }
        }
        trees
    }
}
