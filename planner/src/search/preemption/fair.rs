//! Preemption with fair sharing: from whoever has the largest share, for as long as that is fair.
//!
//! Two queues are compared where their branches part, by the shares of those branches. The seeker's counts its load.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use super::{Need, Victim, World};
use crate::{
    FairRule, Right, Victims,
    pool::Tenant,
    quota::{Book, NodeId, Share},
};

/// Of queues with equal shares, this many are compared by their candidates. Each look costs a walk over a queue.
const MOST_TIES: usize = 32;

struct Hunt<'a> {
    need: &'a Need<'a>,
    /// From the seeker's queue to its root.
    own_path: Vec<NodeId>,
    /// Whether the seeker only takes back its own quota, for which shares do not matter.
    reclaims: bool,
    /// Of each queue that has been looked at, those not yet taken.
    candidates: BTreeMap<NodeId, VecDeque<Arc<Tenant>>>,
    /// Those with nothing more to give by the present rule.
    done: BTreeSet<NodeId>,
}

impl World<'_> {
    pub(super) fn by_fair_shares(
        &mut self,
        need: &Need<'_>,
        rules: &[FairRule],
        first: &[NodeId],
    ) -> Option<Vec<Victim>> {
        let (node, mut victims) = (need.seeker.node, Vec::new());
        self.forest.charge(Book::Soon, node, need.load, 1);
        let (own_path, reclaims) = (self.forest.path(node).collect(), !self.forest.borrows_any(node, &need.short));
        let mut hunt = Hunt { need, own_path, reclaims, candidates: BTreeMap::new(), done: BTreeSet::new() };
        for (queue, rule) in first.iter().flat_map(|queue| rules.first().map(|rule| (*queue, *rule))) {
            victims.extend(std::iter::from_fn(|| self.take_in_the_way(&mut hunt, queue, rule)));
        }
        let mut fits = !victims.is_empty() && self.has_taken_enough(need);
        // Only one that borrows can lose anything.
        let is_in_the_way = |it: &NodeId| hunt.next_of(self, *it).is_some_and(|it| self.in_the_way.contains(&it.gang));
        let is_hopeless = first.iter().filter(|it| !self.borrows_from(node, **it, need)).any(is_in_the_way);
        for (index, rule) in rules.iter().enumerate().filter(|_| !is_hopeless) {
            hunt.done.clear();
            while let Some(queue) = (!fits).then(|| self.richest(&mut hunt, self.forest[node].root)).flatten() {
                let victim = self.take_from(&mut hunt, queue, *rule, usize::MAX);
                // The later rules are the laxer, and take one workload of a queue at most.
                hunt.done.extend((victim.is_none() || index > 0).then_some(queue));
                victims.extend(victim);
                fits = self.has_taken_enough(need);
            }
        }
        self.forest.charge(Book::Soon, node, need.load, -1);
        let victims = self.spare(victims, |world| world.is_met(need, true));
        fits.then_some(victims)
    }

    fn has_taken_enough(&mut self, need: &Need<'_>) -> bool {
        self.forest.charge(Book::Soon, need.seeker.node, need.load, -1);
        let fits = self.is_met(need, true);
        self.forest.charge(Book::Soon, need.seeker.node, need.load, 1);
        fits
    }

    /// Whether the queue's whole branch borrows, up to where it meets the seeker's.
    fn borrows_from(&self, seeker: NodeId, queue: NodeId, need: &Need<'_>) -> bool {
        let mut branch = self.forest.path(queue).take_while(|it| self.forest.path(seeker).all(|own| own != *it));
        branch.all(|it| self.forest.borrows_any(it, &need.short))
    }

    /// The place is of no use unless these go, whoever is richer.
    fn take_in_the_way(&mut self, hunt: &mut Hunt<'_>, queue: NodeId, rule: FairRule) -> Option<Victim> {
        let is_next = hunt.next_of(self, queue).is_some_and(|it| self.in_the_way.contains(&it.gang));
        (is_next && self.borrows_from(hunt.need.seeker.node, queue, hunt.need))
            .then(|| self.take_from(hunt, queue, rule, 1))?
    }

    /// The queue to take from next, below `node`.
    fn richest(&self, hunt: &mut Hunt<'_>, node: NodeId) -> Option<NodeId> {
        if hunt.done.contains(&node) {
            return None;
        }
        if self.forest[node].is_queue {
            return hunt.next_of(self, node).map(|_| node);
        }
        let own = hunt.own_path.iter().copied().find(|it| self.forest[*it].parent == Some(node));
        let looks_abroad = hunt.need.seeker.queue.preemption.in_cohort != Victims::None;
        // No rule lets a branch take from one with a smaller share.
        let least = own.filter(|_| !hunt.reclaims).map_or(Share::default(), |own| self.share_of(own));
        loop {
            let others = self.forest[node].borrowers.iter().rev().take_while(|it| looks_abroad && it.0 >= least);
            let is_open = |it: &NodeId| !hunt.done.contains(it);
            let others =
                others.map(|it| it.1).filter(|it| Some(*it) != own && self.forest.borrows_any(*it, &hunt.need.short));
            let others = others.filter(is_open).filter(|it| !self.forest.is_too_poor(*it, least, &hunt.need.short));
            let children = Vec::from_iter(others.take(MOST_TIES).chain(own.filter(is_open)));
            self.spend(2 + children.len() / 4);
            let most = children.iter().map(|it| self.share_of(*it)).max()?;
            // Of equals, a cohort is first, then the queue whose next candidate has the least to lose.
            let child = children.into_iter().filter(|it| self.share_of(*it) == most).min_by_key(|it| {
                let is_queue = self.forest[*it].is_queue;
                let next = is_queue.then(|| hunt.next_of(self, *it)).flatten().map(|tenant| tenant.seniority());
                (is_queue, next.map(|it| it.0), Some(*it) == own, next)
            })?;
            match self.richest(hunt, child) {
                None => hunt.done.insert(child),
                found => return found,
            };
        }
    }

    /// Lifts the first of the queue's candidates that may be taken, of the first so many.
    fn take_from(&mut self, hunt: &mut Hunt<'_>, node: NodeId, rule: FairRule, most: usize) -> Option<Victim> {
        let theirs = self.forest.path(node).take_while(|it| !hunt.own_path.contains(it)).last();
        let ours =
            theirs.and_then(|it| hunt.own_path.iter().find(|own| self.forest[**own].parent == self.forest[it].parent));
        let candidates = hunt.candidates.get_mut(&node)?;
        for index in 0..candidates.len().min(most) {
            let mut victim = Victim { tenant: candidates[index].clone(), node, right: Right::FairSharing };
            let before = theirs.map(|it| self.share_of(it));
            self.lift(&victim);
            match (theirs.zip(ours), rule) {
                (None, _) => victim.right = Right::WithinQueue,
                _ if hunt.reclaims => victim.right = Right::Reclaim,
                (Some((theirs, ours)), FairRule::AtMostFinalShare) if self.share_of(*ours) <= self.share_of(theirs) => {
                }
                (Some((_, ours)), FairRule::BelowInitialShare) if Some(self.share_of(*ours)) < before => {}
                _ => {
                    self.put_back(&victim);
                    continue;
                }
            }
            candidates.remove(index);
            return Some(victim);
        }
        None
    }

    fn share_of(&self, node: NodeId) -> Share {
        self.forest[node].share.unwrap_or_default()
    }
}

impl Hunt<'_> {
    fn next_of(&mut self, world: &World<'_>, queue: NodeId) -> Option<Arc<Tenant>> {
        self.candidates.entry(queue).or_insert_with(|| world.candidates(self.need, queue).into()).front().cloned()
    }
}
