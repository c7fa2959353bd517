//! What a queue could get at the very most, from a few sums. It spares the searches that would fail for quota.
//!
//! In a full cohort every end of a workload wakes every class of every queue, and nearly all are as short as they were.

use super::Menu;
use crate::{
    ClusterQueue, PodSet, Victims,
    pool::Pool,
    quota::{Book, Forest, Load, SlotId},
};

pub struct Outlook<'a> {
    pub forest: &'a Forest,
    pub pool: &'a Pool,
    pub spec: &'a ClusterQueue,
    pub is_fair: bool,
}

impl Outlook<'_> {
    /// If not, nothing is known.
    pub fn lacks_quota(&self, menu: &Menu, sets: &[PodSet], priority: i32) -> bool {
        menu.courses.iter().any(|course| {
            let PodSet { count, min_count, .. } = sets[course.pod_set];
            let fewest = min_count.unwrap_or(count).min(count);
            let mut options = course.options.iter().filter(|it| it.unsuitable.is_none());
            options.all(|it| it.amounts(fewest).any(|(slot, amount)| !self.might_get(slot, amount, priority)))
        })
    }

    fn might_get(&self, slot: SlotId, amount: i128, priority: i32) -> bool {
        let (available, mut needed) = (self.forest.available(Book::Soon, self.pool.node, slot), amount);
        let mut own = self.own_victims(slot, priority);
        while needed > available {
            let Some(more) = own.next() else { return self.might_take_abroad(&Load::from_iter([(slot, needed)])) };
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

    /// Whether another branch borrows, and under fair sharing has as large a share as its own would with so much more.
    pub fn might_take_abroad(&self, more: &Load) -> bool {
        let (forest, mut more) = (self.forest, more.clone());
        let is_owed = !self.is_fair || more.iter().any(|it| forest.holds(self.pool.node, &Load::from_iter([*it])));
        let mut is_behind = |own| {
            let Some(parent) = forest[own].parent else { return false };
            let richest = forest[parent].borrowers.iter().rfind(|it| it.1 != own);
            let is_behind = richest.is_some_and(|it| is_owed || Some(it.0) >= forest.share(Book::Soon, own, &more));
            more = forest.passed_up(own, &more);
            is_behind
        };
        self.spec.preemption.in_cohort != Victims::None && forest.path(self.pool.node).any(&mut is_behind)
    }
}
