//! Plans moves of work that runs: to open room for what waits, and to empty nodes.
//!
//! A move takes only room that is free now, so no step waits for another. Work leaves a node that it empties only for
//! nodes that are in use, so each such step leaves one fewer in use, and none can undo another.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Planner, seats::Stir, workloads::Standing};
use crate::{
    Admission, Budget, Consolidation, Fill, Gain, Key, Move, Name, Spent, Step, Time,
    placement::{NodeId, Seats},
    pool::Tenant,
    quota::Book,
    terrain::Earmark,
};

/// In one plan.
const MOST_NODES_TRIED: usize = 512;
const MOST_QUEUES_TRIED: usize = 16;

/// A plan as it is made.
struct Draft<'a> {
    rules: &'a Consolidation,
    settled: &'a dyn Fn(&Key) -> Option<Time>,
    moved: BTreeSet<Arc<Key>>,
    /// Nothing moves to these, and none of the next is emptied.
    closed: BTreeSet<NodeId>,
    filled: BTreeSet<NodeId>,
    supposed: Vec<Seats>,
    steps: Vec<Step>,
}

/// A node with little on it, and the gangs that are there.
type Sparse = (NodeId, BTreeSet<Arc<Key>>);

impl Draft<'_> {
    fn is_untouched(&self, (id, gangs): &Sparse) -> bool {
        !self.filled.contains(id) && gangs.is_disjoint(&self.moved)
    }
}

impl Planner {
    /// Changes nothing. `settled` says since when a workload has run where it is, if it may be moved. Call it after a decision.
    pub fn consolidate(&mut self, rules: &Consolidation, settled: &dyn Fn(&Key) -> Option<Time>) -> Vec<Step> {
        let (moved, closed, filled, supposed, steps) = Default::default();
        let mut draft = Draft { rules, settled, moved, closed, filled, supposed, steps };
        self.open_room(&mut draft);
        draft.closed.extend(self.terrain.earmarks.values().flat_map(|it| &it.nodes));
        self.empty_nodes(&mut draft);
        draft.supposed.iter().rev().for_each(|it| self.terrain.cluster.unsuppose(it));
        draft.steps
    }

    /// The number of its pods, if it may move. A job that has grown goes by another's name, and stays.
    fn movable(&mut self, draft: &Draft<'_>, gang: &Key) -> Option<usize> {
        let hold = self.workloads.get(gang)?.hold().filter(|it| it.is_in(Book::Now) && it.is_in(Book::Soon))?;
        let is_old = (draft.settled)(gang)?.saturating_add(draft.rules.min_age) <= self.now;
        let tenant = Some(hold.tenant.clone()).filter(|it| is_old && !it.replaced && !draft.moved.contains(gang))?;
        self.would_keep_quota(&tenant).then(|| self.terrain.cluster.settled_pods(gang))?
    }

    /// A pod that is made anew may need an admission of its own.
    fn would_keep_quota(&mut self, tenant: &Tenant) -> bool {
        let (Tenant { pool, local_queue, load, .. }, node) = (tenant, self.pools[&tenant.pool].node);
        self.forest.charge(Book::Soon, node, load, -1);
        let fits = self.forest.fits(Book::Soon, node, load);
        self.forest.charge(Book::Soon, node, load, 1);
        let is_spent = |it: (&Budget, Spent)| it.1.hours >= it.0.hours;
        fits && self.open(pool).is_ok()
            && self.feeds(local_queue).is_ok()
            && ![&Key::new("", &**pool), local_queue].into_iter().any(|it| self.read_meter(it).is_some_and(is_spent))
    }

    fn pods_of(&mut self, draft: &Draft<'_>, gangs: &BTreeSet<Arc<Key>>) -> Option<usize> {
        gangs.iter().map(|it| self.movable(draft, it)).sum()
    }

    fn open_room(&mut self, draft: &mut Draft<'_>) {
        let head = |name: &Name| {
            let classes = self.pools.get(name)?.backlog.classes.iter();
            let lacking =
                classes.filter(|it| it.1.reason.iter().any(|it| it.is_passing() && it.lacks().next().is_some()));
            lacking.filter_map(|(id, it)| Some((it.members.first()?.clone(), name.clone(), *id))).min()
        };
        let heads = BTreeSet::from_iter(self.roomless.iter().filter_map(head));
        let tenants = self.pools.values().take_while(|_| !heads.is_empty()).flat_map(|it| it.tenants.values());
        let mut order = Vec::from_iter(tenants.map(|it| (it.clone(), (0, None))));
        order.retain_mut(|(tenant, rank)| {
            let Some(pods) = self.movable(draft, &tenant.gang) else { return false };
            let cluster = &self.terrain.cluster;
            *rank = (pods, cluster.nodes_of(&tenant.gang).into_iter().map(|it| (cluster.load(it), it)).min());
            true
        });
        order.sort_by_key(|it| it.1);
        let (mut order, mut kept) = (Vec::from_iter(order.into_iter().map(|it| it.0)), BTreeSet::new());
        for (rank, name, class) in heads.into_iter().take(MOST_QUEUES_TRIED) {
            order.retain(|it| !draft.moved.contains(&it.gang));
            let found = self.search(&name, class, |world, seeker, _| world.make_way(&seeker, &order, true));
            let Some((gangs, Earmark { nodes, .. })) = found else { continue };
            let is_affordable = self.pods_of(draft, &gangs).is_some_and(|it| it <= draft.rules.pods_per_hour);
            if is_affordable && nodes.is_disjoint(&draft.filled) && nodes.is_disjoint(&kept) {
                let names = nodes.iter().map(|it| self.terrain.cluster.name(*it).clone()).collect();
                self.try_step(draft, Gain::Room((*rank.key).clone(), names), &nodes, &gangs);
                kept.extend(nodes);
            }
        }
    }

    fn empty_nodes(&mut self, draft: &mut Draft<'_>) {
        let sparse = self.terrain.cluster.sparse_nodes(draft.rules.pods_per_node).into_iter();
        let mut nodes =
            Vec::from_iter(sparse.filter_map(|(id, gangs)| Some((self.pods_of(draft, &gangs)?, id, gangs))));
        nodes.retain(|it| it.0 <= draft.rules.pods_per_node);
        nodes.sort_by_cached_key(|it| (it.0, self.terrain.cluster.allocated_on(it.1), it.1));
        let mut left = Vec::from_iter(nodes.into_iter().take(MOST_NODES_TRIED).map(|it| (it.1, it.2)));
        left.retain(|it| !draft.closed.contains(&it.0) && draft.is_untouched(it));
        // First only into nodes that stay in use whatever happens, so that nothing has to move twice.
        draft.closed.extend(left.iter().map(|it| it.0));
        self.empty_each(draft, &mut left);
        left.iter().for_each(|it| _ = draft.closed.remove(&it.0));
        while self.empty_each(draft, &mut left) {}
    }

    /// Leaves those that could still be emptied. Returns whether it has added a step.
    fn empty_each(&mut self, draft: &mut Draft<'_>, nodes: &mut Vec<Sparse>) -> bool {
        let before = draft.steps.len();
        for node @ (id, gangs) in &*nodes {
            let cluster = &self.terrain.cluster;
            // A node that has been filled must stay in use without that.
            let keeps_filled = || gangs.iter().flat_map(|it| cluster.nodes_of(it)).any(|it| draft.filled.contains(&it));
            if draft.is_untouched(node) && !keeps_filled() {
                let all = || nodes.iter().filter(|it| it.1.is_subset(gangs)).map(|it| it.0);
                let names = all().map(|it| cluster.name(it).clone()).collect();
                let gain = Gain::EmptyNodes(names, all().map(|it| u32::from(cluster.cards_on(it))).sum());
                self.try_step(draft, gain, &[*id].into(), gangs);
            }
        }
        nodes.retain(|it| draft.is_untouched(it));
        draft.steps.len() > before
    }

    /// Adds it to the plan if all the gangs have somewhere to go other than the `cleared` nodes.
    fn try_step(&mut self, draft: &mut Draft<'_>, gain: Gain, cleared: &BTreeSet<NodeId>, gangs: &BTreeSet<Arc<Key>>) {
        let (cluster, mut found) = (&mut self.terrain.cluster, Vec::new());
        let newly = Vec::from_iter(cleared.iter().copied().filter(|it| draft.closed.insert(*it)));
        let mut gangs = Vec::from_iter(gangs);
        gangs.sort_by_cached_key(|it| Reverse(cluster.size_of(it)));
        let may_open = matches!(gain, Gain::Room(..));
        found.extend(gangs.iter().map_while(|it| cluster.suppose_move(it, &mut draft.closed, may_open)));
        if found.len() < gangs.len() {
            found.iter().rev().for_each(|it| cluster.unsuppose(it));
            return newly.iter().for_each(|it| _ = draft.closed.remove(it));
        }
        let mut moves = Vec::new();
        for (gang, seats) in gangs.into_iter().zip(found) {
            draft.moved.insert(gang.clone());
            // It may leave these empty too.
            draft.closed.extend(cluster.nodes_of(gang));
            draft.filled.extend(seats.iter().flatten());
            let from = self.workloads[gang].hold().and_then(|it| it.nodes().cloned()).unwrap_or_default();
            let to = seats.iter().map(|all| all.iter().map(|it| cluster.name(*it).clone()).collect()).collect();
            moves.push(Move { workload: (**gang).clone(), from, to });
            draft.supposed.push(seats);
        }
        draft.steps.push(Step { gain, moves });
    }

    /// Keeps later work off the nodes that are being cleared for a workload.
    pub fn keep_for(&mut self, workload: &Key, nodes: &[Name]) -> Option<()> {
        let entry = self.workloads.get(workload)?;
        let Standing::Waiting(shape) = &entry.standing else { return None };
        let (queue, rank) = (Name::from(self.feeds(&shape.local_queue).ok()?), entry.rank.clone());
        let nodes = nodes.iter().filter_map(|it| self.terrain.cluster.known(it)).collect();
        self.earmark(queue, Earmark { rank, nodes, binds_all: true });
        self.stir(true, Stir::All);
        Some(())
    }

    /// Admits a workload that stands in for one that was moved, with what that one had, ahead of all that wait. Returns
    /// whether there was quota for it.
    pub fn admit_as(&mut self, key: &Key, admission: &Admission) -> bool {
        if self.marks.is_stale() {
            self.replant();
        }
        let Some((key, entry)) = self.workloads.get_key_value(key) else { return false };
        let Standing::Waiting(shape) = &entry.standing else { return true };
        let (key, shape, name) = (key.clone(), shape.clone(), Name::from(&*admission.cluster_queue));
        let (load, Some(pool)) = (self.slots.load(admission), self.pools.get(&name)) else { return false };
        let may = [Book::Now, Book::Soon].into_iter().all(|book| self.forest.fits(book, pool.node, &load))
            && self.feeds(&shape.local_queue).is_ok_and(|it| *it == *name)
            && self.bar_shape(&name, &shape).is_none();
        if may {
            self.grant(&key, &name, shape, admission.clone(), Vec::new(), true);
        }
        may
    }

    /// Of all nodes.
    pub fn fill(&mut self) -> Fill {
        self.terrain.cluster.fills([crate::Labels::new()].iter()).pop().unwrap_or_default()
    }

    /// Of the nodes that have its labels.
    pub fn fill_by_flavor(&mut self) -> BTreeMap<String, Fill> {
        let fills = self.terrain.cluster.fills(self.flavors.values().map(|it| &it.node_labels));
        self.flavors.keys().cloned().zip(fills).collect()
    }

    /// Of the nodes where a ClusterQueue's workloads have been placed.
    pub fn fill_by_queue(&mut self) -> BTreeMap<Name, Fill> {
        let tenants = self.pools.values().flat_map(|it| it.tenants.values()).filter(|it| it.since.is_some());
        self.terrain.cluster.fills_by(&tenants.map(|it| (&*it.gang, &it.pool)).collect())
    }
}
