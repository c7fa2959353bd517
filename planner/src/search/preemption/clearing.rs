//! Preemption for a place. The victims that would free one are chosen first, and the queue's policy must then let them go.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use super::{Need, Victim, World};
use crate::{
    placement::Seats,
    pool::Tenant,
    search::{
        Outlook,
        room::{Clearing, Party},
    },
};

/// How many places are tried with other queues' workloads among the victims.
const TRIES: usize = 4;

impl World<'_> {
    pub(super) fn by_clearing(&mut self, need: &Need<'_>, party: &Party) -> Option<(Vec<Victim>, Seats)> {
        let (node, forest) = (need.seeker.node, &*self.forest);
        let (pool, is_fair) = (&self.pools[node], self.settings.fair_sharing.is_some());
        let own = self.candidates(need, node);
        // Victims of its own would lower its share.
        let more = own.iter().fold(need.load.clone(), |load, it| load.beyond(&it.load));
        let outlook = Outlook { forest, pool, spec: need.seeker.queue, is_fair };
        let queues = outlook.rivals(&more).flat_map(|it| forest.queue_ids_under(it));
        let borrowers = queues.filter(|it| forest.borrows_any(*it, &need.short));
        let mut others = Vec::from_iter(borrowers.flat_map(|it| self.candidates(need, it)));
        others.sort_by_key(|it| it.seniority());
        for tries_left in (0..=TRIES).rev() {
            others.retain(|_| tries_left > 0);
            let Clearing { gangs, seats } = self.fewest(party, &others, &own)?;
            let tenants = own.iter().chain(&others).filter(|it| gangs.contains(&it.gang));
            let first = Vec::from_iter(tenants.map(|it| self.pools[&it.pool].node));
            (self.unlifted, self.in_the_way) = (gangs.len(), gangs);
            let victims = self.by_policy(need, &first);
            let gangs = std::mem::take(&mut self.in_the_way);
            self.unlifted = 0;
            if let Some(victims) = victims {
                return Some((victims, seats));
            }
            others.extract_if(.., |it| gangs.contains(&it.gang)).last()?;
        }
        None
    }

    /// Of those with one priority the newest have the least to lose, but the largest may be fewer.
    fn fewest(&mut self, party: &Party, others: &[Arc<Tenant>], own: &[Arc<Tenant>]) -> Option<Clearing> {
        let mut order = [others, own].concat();
        let newest = self.clear(party, &order)?;
        if newest.gangs.len() <= 1 {
            return Some(newest);
        }
        let slots = BTreeSet::from_iter(order.iter().flat_map(|it| it.load.iter().map(|it| it.0)));
        let slot = slots.into_iter().find(|it| berth_layout::is_accelerator(&self.slots.all()[*it].resource));
        let resource = slot.map(|it| &self.slots.all()[it].resource);
        let size = |it: &Tenant| {
            let counted =
                it.load.iter().filter(|it| resource.is_none_or(|name| self.slots.all()[it.0].resource == *name));
            counted.map(|it| it.1).sum::<i128>()
        };
        let (others, own) = order.split_at_mut(others.len());
        [others, own]
            .into_iter()
            .for_each(|all| all.sort_by_key(|it| (it.since.is_some(), it.rank.priority.0, Reverse(size(it)))));
        Some(self.clear(party, &order).filter(|it| it.gangs.len() < newest.gangs.len()).unwrap_or(newest))
    }
}
