//! What a queue could get at the very most, from a few sums. It spares the searches that would fail for quota.
//!
//! In a full cohort every end of a workload wakes every class of every queue, and nearly all are as short as they were.

use super::Menu;
use crate::{
    ClusterQueue, Victims,
    pool::Pool,
    quota::{Book, Forest, Load, NodeId, SlotId},
};

pub struct Outlook<'a> {
    pub forest: &'a Forest,
    pub pool: &'a Pool,
    pub spec: &'a ClusterQueue,
    pub is_fair: bool,
}

impl<'a> Outlook<'a> {
    /// If not, nothing is known.
    pub fn lacks_quota(&self, menu: &Menu, priority: i32) -> bool {
        menu.courses.iter().any(|course| {
            let mut options = course.options.iter().filter(|it| it.unsuitable.is_none());
            options.all(|it| it.amounts(course.fewest).any(|(slot, amount)| !self.might_get(slot, amount, priority)))
        })
    }

    fn might_get(&self, slot: SlotId, amount: i128, priority: i32) -> bool {
        let (available, mut needed) = (self.forest.available(Book::Soon, self.pool.node, slot), amount);
        let mut own = self.own_victims(slot, priority);
        while needed > available {
            let Some(more) = own.next() else {
                return self.rivals(&Load::from_iter([(slot, needed)])).next().is_some();
            };
            needed -= more;
        }
        true
    }

    fn own_victims(&self, slot: SlotId, priority: i32) -> impl Iterator<Item = i128> {
        let highest = match self.spec.preemption.within_queue {
            Victims::None => None,
            Victims::LowerPriority => priority.checked_sub(1),
            Victims::LowerOrNewer => Some(priority),
            Victims::Any => Some(i32::MAX),
        };
        let of = move |highest| [false, true].into_iter().flat_map(move |runs| self.pool.tenants_up_to(runs, highest));
        highest.into_iter().flat_map(of).filter_map(move |it| it.load.get(slot))
    }

    /// The other branches that borrow, and under fair sharing have as large a share as its own would with so much more.
    pub fn rivals(&self, more: &Load) -> impl Iterator<Item = NodeId> + use<'a> {
        let (forest, mut more) = (self.forest, more.clone());
        let is_owed = !self.is_fair || more.iter().any(|it| forest.holds(self.pool.node, &Load::from_iter([*it])));
        let looks_abroad = self.spec.preemption.in_cohort != Victims::None;
        let path = forest
            .path(self.pool.node)
            .filter_map(move |own| Some((own, forest[own].parent.filter(|_| looks_abroad)?)));
        path.flat_map(move |(own, parent)| {
            let least = (!is_owed).then(|| forest.share(Book::Soon, own, &more)).flatten();
            let slots = Vec::from_iter(more.iter().map(|it| it.0));
            more = forest.passed_up(own, &more);
            let richer = forest[parent].borrowers.iter().rev().take_while(move |it| Some(it.0) >= least);
            richer
                .map(|it| it.1)
                .filter(move |it| *it != own && !least.is_some_and(|least| forest.is_too_poor(*it, least, &slots)))
        })
    }
}
