//! Fair sharing's measure: the largest part that a node borrows of any resource that it could, over its weight.

use std::cmp::Ordering;

use super::{Book, Forest, Load, NodeId, SlotId};

/// It only orders, so it may be a float. It is rounded as Kueue's is, so that the same shares tie.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    /// With no weight, any borrowing is more than all others'.
    weightless: bool,
    thousandths: f64,
}

impl Share {
    pub fn thousandths(self) -> f64 {
        if self.weightless { f64::INFINITY } else { self.thousandths }
    }
}

impl Ord for Share {
    fn cmp(&self, other: &Self) -> Ordering {
        self.weightless.cmp(&other.weightless).then(self.thousandths.total_cmp(&other.thousandths))
    }
}

impl PartialOrd for Share {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Share {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Share {}

impl Forest {
    /// With `more` added to its usage. `None` if it borrows nothing.
    pub fn share(&self, book: Book, node: NodeId, more: &Load) -> Option<Share> {
        let (lendable, node) = (&self[self[node].parent?].lendable, &self[node]);
        let mut by_resource = Load::default();
        for (slot, cell) in &node.cells {
            let borrowed = cell.used(book) + more.get(*slot).unwrap_or(0) - cell.quota;
            if let Some(resource) = self.resources.get(*slot).filter(|_| borrowed > 0) {
                by_resource.add(*resource, borrowed);
            }
        }
        let part = |&(resource, borrowed): &(_, i128)| {
            lendable.get(&resource).filter(|all| **all > 0).map_or(0.0, |all| borrowed as f64 * 1000.0 / *all as f64)
        };
        let part = by_resource.iter().map(part).reduce(f64::max)?;
        let weightless = node.weight == 0.0 && part > 0.0;
        Some(Share { weightless, thousandths: if node.weight == 0.0 { part } else { part / node.weight } })
    }

    /// Whether a node's share is less than `least`, or would be after giving up any of these slots. No rule then lets the
    /// owner of that share take from it.
    pub fn is_too_poor(&self, node: NodeId, least: Share, slots: &[SlotId]) -> bool {
        let falls =
            |slot: &SlotId| self.share(Book::Soon, node, &Load::from_iter([(*slot, -1)])).unwrap_or_default() < least;
        match self[node].share.unwrap_or_default().cmp(&least) {
            Ordering::Equal => self[node].is_queue && slots.iter().all(falls),
            order => order.is_lt(),
        }
    }

    /// Brings the borrowers up to date, from `node` to its root.
    pub(super) fn rank(&mut self, mut node: NodeId) {
        while let Some(parent) = self[node].parent {
            let new = self.share(Book::Soon, node, &Load::default());
            let old = std::mem::replace(&mut self.nodes[node].share, new);
            if old != new {
                let borrowers = &mut self.nodes[parent].borrowers;
                old.map(|old| borrowers.remove(&(old, node)));
                borrowers.extend(new.map(|new| (new, node)));
            }
            node = parent;
        }
    }
}
