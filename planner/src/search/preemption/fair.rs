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
    pub(super) fn by_fair_shares(&mut self, need: &Need<'_>, rules: &[FairRule]) -> Option<Vec<Victim>> {
        let (node, mut victims) = (need.seeker.node, Vec::new());
        self.forest.charge(Book::Soon, node, need.load, 1);
        let (own_path, reclaims) = (self.forest.path(node).collect(), !self.forest.borrows_any(node, &need.short));
        let mut hunt = Hunt { need, own_path, reclaims, candidates: BTreeMap::new(), done: BTreeSet::new() };
        let mut fits = false;
        for (index, rule) in rules.iter().enumerate() {
            hunt.done.clear();
            while let Some(queue) = (!fits).then(|| self.richest(&mut hunt, self.forest[node].root)).flatten() {
                let victim = self.take_from(&mut hunt, queue, *rule);
                // The later rules are the laxer, and take one workload of a queue at most.
                hunt.done.extend((victim.is_none() || index > 0).then_some(queue));
                victims.extend(victim);
                self.forest.charge(Book::Soon, node, need.load, -1);
                fits = self.is_met(need, true);
                self.forest.charge(Book::Soon, node, need.load, 1);
            }
        }
        self.forest.charge(Book::Soon, node, need.load, -1);
        let victims = self.spare(victims, |world| world.is_met(need, true));
        fits.then_some(victims)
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
            let children = Vec::from_iter(others.filter(is_open).take(MOST_TIES).chain(own.filter(is_open)));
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

    /// Lifts the first of the queue's candidates that may be taken.
    fn take_from(&mut self, hunt: &mut Hunt<'_>, node: NodeId, rule: FairRule) -> Option<Victim> {
        let theirs = self.forest.path(node).take_while(|it| !hunt.own_path.contains(it)).last();
        let ours =
            theirs.and_then(|it| hunt.own_path.iter().find(|own| self.forest[**own].parent == self.forest[it].parent));
        let candidates = hunt.candidates.get_mut(&node)?;
        for index in 0..candidates.len() {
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
