//! Preemption without fair sharing: by priority, and from those that have borrowed what is the seeker's.

use super::{Need, Victim, World};
use crate::{
    Right, Victims,
    quota::{Book, NodeId},
};

struct Candidate {
    victim: Victim,
    /// The lowest cohort that has both it and the seeker.
    meeting: NodeId,
    /// Whether the load is within the quota of the seeker's side of that cohort.
    is_owed: bool,
}

impl World<'_> {
    pub(super) fn by_reclaiming(&mut self, need: &Need<'_>) -> Option<Vec<Victim>> {
        let (node, rules) = (need.seeker.node, need.seeker.queue.preemption);
        let is_under_quota =
            need.short.iter().map(|it| self.forest.cell(node, *it)).all(|it| it.used(Book::Soon) < it.quota);
        let must_borrow = rules.while_borrowing.is_none() && !is_under_quota;
        let mut candidates = self.in_other_queues(need, must_borrow);
        let attempts: &[bool] = if candidates.is_empty() || must_borrow {
            &[true]
        } else if rules.while_borrowing.is_none() && candidates.iter().all(|it| !it.is_owed) {
            &[false, true]
        } else {
            &[true, false]
        };
        let own =
            self.candidates(need, node).into_iter().map(|tenant| Victim { tenant, node, right: Right::WithinQueue });
        candidates.extend(own.map(|victim| Candidate { victim, meeting: node, is_owed: true }));
        // A promise, or an admission of this same decision, is given up before anything that runs.
        candidates.sort_by_key(|it| it.victim.tenant.since.is_some_and(|since| since != self.now));
        candidates.sort_by_key(|it| !self.in_the_way.contains(&it.victim.tenant.gang));
        attempts.iter().find_map(|borrowing| self.attempt(need, &candidates, *borrowing))
    }

    fn in_other_queues(&self, need: &Need<'_>, owed_only: bool) -> Vec<Candidate> {
        let (seeker, forest) = (need.seeker, &*self.forest);
        let (mut found, mut load, mut is_owed) = (Vec::new(), need.load.clone(), false);
        let path = forest.path(seeker.node).filter(|_| seeker.queue.preemption.in_cohort != Victims::None);
        for (side, meeting) in path.filter_map(|side| Some((side, forest[side].parent?))) {
            is_owed |= forest.holds(side, &load);
            load = forest.passed_up(side, &load);
            let mut next = Vec::from_iter((is_owed || !owed_only).then_some(meeting));
            while let Some(node) = next.pop() {
                let borrowers = forest[node].borrowers.iter().map(|it| it.1);
                next.extend(borrowers.filter(|it| *it != side && forest.borrows_any(*it, &need.short)));
                for tenant in forest[node].is_queue.then(|| self.candidates(need, node)).into_iter().flatten() {
                    let is_low = |most| tenant.rank.priority > seeker.rank.priority && tenant.rank.priority.0 <= most;
                    let borrowing = !is_owed && seeker.queue.preemption.while_borrowing.is_some_and(is_low);
                    let right = if borrowing { Right::WhileBorrowing } else { Right::Reclaim };
                    found.push(Candidate { victim: Victim { tenant, node, right }, meeting, is_owed });
                }
            }
        }
        found.sort_by_key(|it| (!it.is_owed, it.victim.tenant.seniority()));
        found
    }

    fn attempt(&mut self, need: &Need<'_>, candidates: &[Candidate], borrowing: bool) -> Option<Vec<Victim>> {
        let (mut victims, fits) = (Vec::new(), |world: &Self| world.is_met(need, borrowing));
        for Candidate { victim, meeting, is_owed } in candidates {
            let is_excused = borrowing && !is_owed && victim.right == Right::Reclaim;
            let borrows = |it| self.forest.borrows_any(it, &need.short);
            if !is_excused && self.forest.path(victim.node).take_while(|it| it != meeting).all(borrows) {
                self.lift(victim);
                victims.push(victim.clone());
                if fits(self) {
                    return Some(self.spare(victims, fits));
                }
            }
        }
        victims.iter().for_each(|victim| self.put_back(victim));
        None
    }
}
