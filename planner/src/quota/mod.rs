//! The trees of cohorts and ClusterQueues: what each may use, and what it does.
//!
//! Usage is kept in two [`Book`]s, which differ while preemptions are under way. A workload is admitted only if it fits
//! both, so it takes neither what a victim still holds nor what has been promised to a preemptor.

mod build;
mod share;
mod slots;

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::Arc,
};

pub use share::Share;
pub use slots::{Load, SlotId, Slots};

use crate::Flaw;

/// Holds until the trees are built again.
pub type NodeId = usize;
pub type Name = Arc<str>;

#[derive(Clone, Copy, PartialEq)]
pub enum Book {
    /// What is held at this moment.
    Now,
    /// What will be held when the evicted have left, and those who wait for them have come.
    Soon,
}

#[derive(Default)]
pub struct Forest {
    nodes: Vec<Node>,
    cohorts: BTreeMap<Name, NodeId>,
    /// By slot: a number for its resource.
    resources: Vec<usize>,
}

#[derive(Default)]
pub struct Node {
    pub name: Name,
    pub is_queue: bool,
    pub parent: Option<NodeId>,
    pub children: Vec<NodeId>,
    pub root: NodeId,
    pub flaw: Option<Flaw>,
    /// Of the tree below it.
    pub height: usize,
    /// The children that borrow in [`Book::Soon`].
    pub borrowers: BTreeSet<(Share, NodeId)>,
    /// Its entry among its parent's borrowers.
    pub share: Option<Share>,
    pub cells: BTreeMap<SlotId, Cell>,
    weight: f64,
    /// By resource, in all flavors: the most that it could lend its children.
    lendable: BTreeMap<usize, i128>,
}

/// One slot of one node.
#[derive(Clone, Copy, Default)]
pub struct Cell {
    /// Its own, and what its children lend.
    pub quota: i128,
    /// The part that it does not lend.
    kept: i128,
    /// Its quota and its borrowing limit.
    ceiling: Option<i128>,
    /// By book. A cohort's is what its children use beyond what they keep.
    used: [i128; 2],
}

impl Cell {
    pub fn used(&self, book: Book) -> i128 {
        self.used[book as usize]
    }

    /// How much of a change in its usage shows in its parent's.
    fn passed_up(&self, book: Book, change: i128) -> i128 {
        let beyond = self.used(book) - self.kept;
        (beyond + change).max(0) - beyond.max(0)
    }
}

impl std::ops::Index<NodeId> for Forest {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.nodes[node]
    }
}

impl Forest {
    pub fn cohorts(&self) -> &BTreeMap<Name, NodeId> {
        &self.cohorts
    }

    /// From `node` up to its root.
    pub fn path(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        iter::successors(Some(node), |node| self[*node].parent)
    }

    pub fn queues_under(&self, node: NodeId) -> impl Iterator<Item = &Name> {
        self.queue_ids_under(node).map(|it| &self[it].name)
    }

    pub fn queue_ids_under(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        let mut next = vec![node];
        iter::from_fn(move || next.pop().inspect(|it| next.extend(&self[*it].children))).filter(|it| self[*it].is_queue)
    }

    pub fn cell(&self, node: NodeId, slot: SlotId) -> Cell {
        self[node].cells.get(&slot).copied().unwrap_or_default()
    }

    /// `sign` is 1 to add the load, and -1 to take it away.
    pub fn charge(&mut self, book: Book, queue: NodeId, load: &Load, sign: i128) {
        for &(slot, amount) in load.iter() {
            let (mut node, mut change) = (Some(queue), amount * sign);
            while let Some(Node { cells, parent, .. }) = node.filter(|_| change != 0).map(|it| &mut self.nodes[it]) {
                let cell = cells.entry(slot).or_default();
                let passed_up = cell.passed_up(book, change);
                cell.used[book as usize] += change;
                (node, change) = (*parent, passed_up);
            }
        }
        if book == Book::Soon {
            self.rank(queue);
        }
    }

    /// What a node does not lend is its own even when its cohort is overdrawn, as after a quota was lowered.
    pub fn available(&self, book: Book, node: NodeId, slot: SlotId) -> i128 {
        let cell = self.cell(node, slot);
        let used = cell.used(book);
        let Some(parent) = self[node].parent else { return (cell.quota - used).max(0) };
        let allowed = cell.ceiling.map_or(i128::MAX, |ceiling| ceiling - used.max(cell.kept));
        (cell.kept - used).max(0) + self.available(book, parent, slot).min(allowed).max(0)
    }

    /// What would be available if nothing ran.
    pub fn potential(&self, node: NodeId, slot: SlotId) -> i128 {
        let cell = self.cell(node, slot);
        let Some(parent) = self[node].parent else { return cell.quota };
        (cell.kept + self.potential(parent, slot)).min(cell.ceiling.unwrap_or(i128::MAX))
    }

    pub fn fits(&self, book: Book, queue: NodeId, load: &Load) -> bool {
        load.iter().all(|&(slot, amount)| amount <= self.available(book, queue, slot))
    }

    /// The lowest node, from `queue` up, whose own quota would hold this much more.
    pub fn lowest_holding(&self, queue: NodeId, slot: SlotId, mut amount: i128) -> Option<NodeId> {
        self.path(queue).find(|node| {
            let cell = self.cell(*node, slot);
            let holds = cell.used(Book::Soon) + amount <= cell.quota;
            amount = cell.passed_up(Book::Soon, amount);
            holds
        })
    }

    /// How far up the tree the load must borrow: 0 for not at all.
    pub fn reach(&self, queue: NodeId, load: &Load) -> usize {
        let lender = |&(slot, amount): &(_, _)| self.lowest_holding(queue, slot, amount).unwrap_or(self[queue].root);
        load.iter().map(|it| self[lender(it)].height).max().unwrap_or(0)
    }

    pub fn borrows_any(&self, node: NodeId, slots: &[SlotId]) -> bool {
        slots.iter().map(|slot| self.cell(node, *slot)).any(|cell| cell.used(Book::Soon) > cell.quota)
    }

    /// The part of a further load on `node` that would show in its parent.
    pub fn passed_up(&self, node: NodeId, load: &Load) -> Load {
        load.iter().map(|&(slot, amount)| (slot, self.cell(node, slot).passed_up(Book::Soon, amount))).collect()
    }

    /// Whether the node's own quota would hold a further load.
    pub fn holds(&self, node: NodeId, load: &Load) -> bool {
        load.iter()
            .map(|it| (self.cell(node, it.0), it.1))
            .all(|(cell, more)| cell.used(Book::Soon) + more <= cell.quota)
    }

    /// As much of the load as the queue may have: within its own quota, or if it would borrow, within its limit.
    pub fn entitlement(&self, queue: NodeId, load: &Load) -> Load {
        let borrows = !self.holds(queue, load);
        let allowed = |&(slot, amount): &(_, i128)| {
            let cell = self.cell(queue, slot);
            let most = if borrows { cell.ceiling } else { Some(cell.quota) };
            (slot, most.map_or(amount, |most| amount.min(most - cell.used(Book::Soon)).max(0)))
        };
        load.iter().map(allowed).collect()
    }
}
