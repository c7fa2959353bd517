//! Which of the workloads that wait for a [review](super::review) seem to fit as things are, by counting quota and cards.
//!
//! Quota that comes free wakes its own tree. Room may come free for any tree, so those that have the quota keep a vigil.

use std::{collections::BTreeMap, sync::Arc};

use super::Planner;
use crate::{
    Needs,
    backlog::{Class, ClassId},
    quota::{Book, Forest, Load, Name, NodeId},
    search::{Proposal, Serving},
    shelf::Shared,
    terrain::Terrain,
};

/// The room for pods of which nothing is known.
const ENDLESS: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Vigil {
    /// By the address of the needs, which menus share.
    kinds: BTreeMap<usize, Kind>,
    /// The root that was woken last.
    last: NodeId,
}

struct Kind {
    needs: Arc<Needs>,
    /// By root.
    trees: BTreeMap<NodeId, Watch>,
}

/// In pods.
struct Watch {
    least: u64,
    /// Only more room than this is news.
    seen: u64,
}

pub(super) struct Lookout<'a> {
    pub forest: &'a Forest,
    pub terrain: &'a mut Terrain,
    pub vigil: &'a mut Vigil,
    pub queue: NodeId,
}

impl Lookout<'_> {
    /// If not, its tree is woken when there is more room.
    pub fn seems_to_fit(&mut self, class: &mut Class) -> bool {
        let room = self.room(class);
        class.room_in_vain = class.room_in_vain.min(room);
        room > class.room_in_vain
    }

    /// Only its load and its reach, in the first flavors that seem to have it.
    fn estimate(&mut self, class: &Class) -> Option<Proposal> {
        let mut load = Load::default();
        for options in &class.sketch.as_ref()?.0 {
            let serving = options.iter().find(|it| self.room_in(it) > 0)?;
            serving.load.iter().for_each(|&(slot, amount)| load.add(slot, amount));
        }
        Some(Proposal { reach: self.forest.reach(self.queue, &load), load, ..Proposal::default() })
    }

    /// For how many pods of its tightest set, in the flavors that have the quota and room for them all.
    fn room(&mut self, class: &Class) -> u64 {
        let Some(sketch) = &class.sketch else {
            return if matches!(class.menu, Some(Err(_))) && class.reason.is_some() { 0 } else { ENDLESS };
        };
        let rooms = sketch.0.iter().map(|all| all.iter().map(|it| self.room_in(it)).fold(0, u64::saturating_add));
        rooms.min().unwrap_or(ENDLESS)
    }

    fn room_in(&mut self, &Serving { ref load, pods, ref needs, ref elastic }: &Serving) -> u64 {
        if ![Book::Soon, Book::Now].into_iter().all(|book| self.forest.fits(book, self.queue, load)) {
            return 0;
        }
        let may_grow = elastic.as_ref().is_some_and(|it| !self.terrain.scaling.contains_key(it));
        let Some(Shared(needs)) = needs.as_ref().filter(|_| !may_grow) else { return ENDLESS };
        let Some(room) = self.terrain.cluster.room_for(needs) else { return ENDLESS };
        let kind = self.vigil.kinds.entry(Arc::as_ptr(needs).addr());
        let trees = &mut kind.or_insert_with(|| Kind { needs: needs.clone(), trees: BTreeMap::new() }).trees;
        let watch = trees.entry(self.forest[self.queue].root).or_insert(Watch { least: pods.into(), seen: room });
        (watch.least, watch.seen) = (watch.least.min(pods.into()), watch.seen.min(room));
        if room < pods.into() { 0 } else { room }
    }
}

impl Planner {
    pub(super) fn seems_to_fit(&mut self, name: &Name, class: ClassId) -> bool {
        let (mut lookout, class) = self.lookout(name, class);
        lookout.seems_to_fit(class)
    }

    pub(super) fn estimate(&mut self, name: &Name, class: ClassId) -> Option<Proposal> {
        let (mut lookout, class) = self.lookout(name, class);
        lookout.estimate(class)
    }

    /// Counting does not see all that a search does, such as racks, and nodes that are kept for others.
    pub(super) fn note_failure(&mut self, name: &Name, class: ClassId) {
        let is_behind = self.review.deadline().is_some();
        let (mut lookout, class) = self.lookout(name, class);
        class.room_in_vain = is_behind.then(|| lookout.room(class)).filter(|it| *it < ENDLESS).unwrap_or(0);
    }

    fn lookout(&mut self, name: &Name, class: ClassId) -> (Lookout<'_>, &mut Class) {
        let pool = self.pools.get_mut(name).expect("a pool outlasts a decision");
        let class = pool.backlog.classes.get_mut(&class).expect("a class that is tried has members");
        (Lookout { forest: &self.forest, terrain: &mut self.terrain, vigil: &mut self.vigil, queue: pool.node }, class)
    }

    /// One tree at a time, as it may well take all the room. Returns whether there was any.
    pub(super) fn wake_for_room(&mut self) -> bool {
        let (Vigil { kinds, last }, mut roots) = (&mut self.vigil, Vec::new());
        for Kind { needs, trees } in kinds.values_mut() {
            let room = self.terrain.cluster.room_for(needs).unwrap_or(ENDLESS);
            trees.values_mut().for_each(|it| it.seen = it.seen.min(room));
            roots.extend(trees.iter().filter(|(_, it)| room > it.seen && room >= it.least).map(|it| *it.0));
        }
        let Some(root) = roots.into_iter().min_by_key(|it| (it <= last, *it)) else { return false };
        kinds.retain(|_, it| (it.trees.remove(&root), !it.trees.is_empty()).1);
        self.forest.queues_under(root).take(1).for_each(|name| self.marks.wake_tree(name));
        *last = root;
        true
    }
}
