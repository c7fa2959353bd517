//! Finds whom to preempt: victims are taken in order until the load fits, and then each is spared that can be.

mod clearing;
mod fair;
mod reclaim;

use std::{cmp::Reverse, sync::Arc};

use super::{Licence, Seeker, Victim, World, room::Party};
use crate::{
    Victims,
    placement::{self, Seats},
    pool::Tenant,
    quota::{Book, Load, NodeId, SlotId},
};

/// A load that does not fit, and the slots that it is short of.
struct Need<'a> {
    seeker: &'a Seeker<'a>,
    load: &'a Load,
    short: Vec<SlotId>,
}

impl Seeker<'_> {
    pub(super) fn may_preempt(&self) -> bool {
        let rules = self.queue.preemption;
        matches!(self.licence, Licence::Restrained | Licence::Full)
            && (rules.within_queue != Victims::None || rules.in_cohort != Victims::None)
    }
}

impl World<'_> {
    /// Without leave to preempt while borrowing, the load must be within the quota of the queue or of a cohort that has
    /// others to reclaim from.
    pub(super) fn may_preempt_for(&self, seeker: &Seeker<'_>, load: &Load) -> bool {
        let (rules, node, forest) = (seeker.queue.preemption, seeker.node, &*self.forest);
        let is_fair = self.settings.fair_sharing.is_some() && rules.in_cohort != Victims::None;
        let is_due = |&(slot, amount): &(_, _)| {
            amount <= forest.cell(node, slot).quota.max(forest.available(Book::Soon, node, slot))
                || forest.lowest_holding(node, slot, amount).is_some_and(|it| forest[it].parent.is_some())
        };
        is_fair || rules.while_borrowing.is_some() || load.iter().all(is_due)
    }

    /// None are needed if those that are leaving will free enough.
    pub(super) fn find_victims(&mut self, seeker: &Seeker<'_>, load: &Load) -> Option<Vec<Victim>> {
        let is_short = |(slot, amount): &&(_, i128)| *amount > self.forest.available(Book::Soon, seeker.node, *slot);
        let need = Need { seeker, load, short: load.iter().filter(is_short).map(|it| it.0).collect() };
        if need.short.is_empty() { Some(Vec::new()) } else { self.by_policy(&need, &[]) }
    }

    /// The same for a load that has no nodes as things are.
    pub(super) fn find_place(
        &mut self,
        seeker: &Seeker<'_>,
        load: &Load,
        party: &Party,
    ) -> Option<(Vec<Victim>, Seats)> {
        match self.seats(party, placement::Book::Soon) {
            Ok(seats) => Some((self.find_victims(seeker, load)?, seats)),
            Err(_) => self.by_clearing(
                &Need { seeker, load, short: load.iter().filter(|it| it.1 > 0).map(|it| it.0).collect() },
                party,
            ),
        }
    }

    /// `first` are the queues of the gangs that are in the way.
    fn by_policy(&mut self, need: &Need<'_>, first: &[NodeId]) -> Option<Vec<Victim>> {
        match &self.settings.fair_sharing {
            Some(rules) => self.by_fair_shares(need, rules, first),
            None => self.by_reclaiming(need),
        }
    }

    /// The workloads of one queue that the seeker's policy lets it preempt, the first to go first.
    fn candidates(&self, need: &Need<'_>, queue: NodeId) -> Vec<Arc<Tenant>> {
        let Seeker { rank, node, replaces, licence, .. } = need.seeker;
        let (pool, rules) = (&self.pools[queue], need.seeker.queue.preemption);
        let policy = if queue == *node { rules.within_queue } else { rules.in_cohort };
        // Quota that is only promised goes by shares alone. Otherwise the first to ask would keep it, and more be evicted.
        let is_by_shares = self.settings.fair_sharing.is_some() && queue != *node && policy != Victims::None;
        let is_allowed = |policy, tenant: &Tenant| match policy {
            Victims::None => false,
            Victims::LowerPriority => tenant.rank.priority > rank.priority,
            Victims::LowerOrNewer => (tenant.rank.priority, tenant.rank.submitted) > (rank.priority, rank.submitted),
            Victims::Any => true,
        };
        let min_run_time = pool.spec.as_ref().map(|spec| spec.min_run_time).filter(|time| !time.is_zero());
        let is_safe = |tenant: &Tenant| {
            let is_young =
                tenant.since.zip(min_run_time).is_some_and(|(since, time)| self.now < since.saturating_add(time));
            is_young
                || tenant.is_cut_off
                || tenant.replaced
                || replaces.is_some_and(|(key, _)| *key == *tenant.rank.key)
        };
        let mut found = Vec::new();
        for runs in
            [false, true].into_iter().filter(|runs| policy != Victims::None && (*runs || *licence == Licence::Full))
        {
            let policy = if is_by_shares && !runs { Victims::Any } else { policy };
            let highest = if policy == Victims::Any { i32::MAX } else { rank.priority.0 };
            let tenants = pool.tenants_up_to(runs, highest);
            found.extend(
                tenants.filter(|it| is_allowed(policy, it) && it.load.uses_any(&need.short) && !is_safe(it)).cloned(),
            );
        }
        if let Some(rules) = self.settings.past_usage.as_ref().filter(|_| pool.spec.iter().any(|it| it.by_past_usage)) {
            let burden = |it: &Tenant| self.locals.get(&it.local_queue).map_or(0, |local| local.burden(rules));
            found.sort_by_cached_key(|tenant| (tenant.since.is_some(), Reverse(burden(tenant))));
        }
        self.spend(1 + found.len() / 4);
        found.sort_by_key(|it| !self.in_the_way.contains(&it.gang));
        found
    }

    fn is_met(&self, need: &Need<'_>, borrowing: bool) -> bool {
        let (node, may_borrow) = (need.seeker.node, borrowing && need.seeker.licence == Licence::Full);
        self.unlifted == 0
            && self.forest.fits(Book::Soon, node, need.load)
            && (may_borrow || self.forest.holds(node, need.load))
    }

    /// `victims` have been lifted, and `fits` is then true. Puts all back, and returns those that are needed.
    fn spare(&mut self, mut victims: Vec<Victim>, fits: impl Fn(&Self) -> bool) -> Vec<Victim> {
        for index in (0..victims.len()).rev() {
            self.put_back(&victims[index]);
            if fits(self) {
                victims.remove(index);
            } else {
                self.lift(&victims[index]);
            }
        }
        victims.iter().for_each(|victim| self.put_back(victim));
        victims
    }
}
