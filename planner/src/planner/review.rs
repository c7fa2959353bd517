//! Bounds the work of one decision, however much waits.
//!
//! In a full cluster any end may let any workload preempt, and nearly every search for that fails. So a decision has an
//! allowance of steps. Past it, only what seems to fit as things are is searched for, and preempts nobody. The queues that
//! were passed over are reviewed in turn, a little in each later decision. While any waits for that, the allowance goes
//! only to the queues whose own workloads have changed.

use std::{
    collections::{BTreeSet, VecDeque},
    mem,
    time::Duration,
};

use foldhash::HashSet;

use super::Planner;
use crate::{Time, backlog::ClassId, quota::Name};

/// A step is about a microsecond of work.
const USUAL_EFFORT: usize = 1000;
/// So that a large batch of events has more.
const EFFORT_PER_QUEUE: usize = 8;
const STEPS_TO_LOOK: usize = 2;
/// Reviews rest four times as long as they work.
const REST_PER_STEP: Duration = Duration::from_micros(4);

#[derive(Default)]
pub(super) struct Review {
    allowance: usize,
    spent: usize,
    heard: HashSet<Name>,
    line: VecDeque<Name>,
    in_line: HashSet<Name>,
    /// The queue whose turn it is, and the classes that it has not got to.
    turn: Option<(Name, BTreeSet<ClassId>)>,
    is_under_way: bool,
    /// The queue under review, until it has tried a class. So a review ends, whatever others spend.
    owed: Option<Name>,
    due: Time,
    turns: usize,
}

impl Review {
    pub fn spend(&mut self, steps: usize) {
        self.spent = self.spent.saturating_add(steps);
    }

    /// For each class that is tried in full.
    pub fn look(&mut self, queue: &Name) {
        self.owed.take_if(|it| it == queue);
        self.spend(STEPS_TO_LOOK);
    }

    pub fn is_spent(&self) -> bool {
        self.spent >= self.allowance
    }

    /// When as much again may be spent.
    pub fn rested(&self, now: Time) -> Time {
        now.saturating_add(REST_PER_STEP.saturating_mul(self.spent.try_into().unwrap_or(u32::MAX)))
    }

    pub fn hear(&mut self, queue: &Name) {
        self.heard.insert(queue.clone());
    }

    /// Whether the queue must make do with what fits.
    pub fn hurries(&self, queue: &Name) -> bool {
        self.owed.as_ref() != Some(queue) && (self.is_spent() || !self.line.is_empty() && !self.heard.contains(queue))
    }

    pub fn postpone(&mut self, queue: &Name) {
        if !self.in_line.contains(queue) {
            self.in_line.insert(queue.clone());
            self.line.push_back(queue.clone());
        }
    }

    pub fn postpone_class(&mut self, queue: &Name, class: ClassId) {
        match self.turn.as_mut().filter(|it| self.is_under_way && it.0 == *queue) {
            Some((_, left)) => _ = left.insert(class),
            None => self.postpone(queue),
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        (self.turn.is_some() || !self.line.is_empty()).then_some(self.due)
    }
}

impl Planner {
    /// How many ClusterQueues have workloads that are owed a search for victims, or a fresh reason.
    pub fn queues_behind(&self) -> usize {
        let Review { line, in_line, turn, .. } = &self.review;
        line.len() + turn.iter().filter(|it| !in_line.contains(&it.0)).count()
    }

    /// How many turns they have had in all.
    pub fn queues_reviewed(&self) -> usize {
        self.review.turns
    }

    pub(super) fn grant_allowance(&mut self) {
        let review = &mut self.review;
        review.heard = self.marks.due.keys().cloned().collect();
        let effort = self.settings.effort.unwrap_or(USUAL_EFFORT + EFFORT_PER_QUEUE * review.heard.len());
        (review.allowance, review.spent) = (effort.max(1), 0);
    }

    pub(super) fn catch_up(&mut self) {
        if self.review.deadline().is_some_and(|due| due <= self.now) {
            let review = &mut self.review;
            (review.allowance, review.spent, review.is_under_way) = (review.allowance.div_ceil(2), 0, true);
            while !self.review.is_spent() && self.mark_next_turn().is_some() {
                self.admit_all(false);
                self.review.turn.take_if(|it| it.1.is_empty());
                self.review.owed = None;
                self.review.spend(1);
            }
            (self.review.due, self.review.is_under_way) = (self.review.rested(self.now), false);
        }
        if self.review.deadline().is_none() {
            self.vigil = Default::default();
        }
    }

    fn mark_next_turn(&mut self) -> Option<()> {
        let Review { line, in_line, turn, heard, turns, owed, .. } = &mut self.review;
        if turn.is_none() {
            let name = line.pop_front().inspect(|it| _ = in_line.remove(it))?;
            let all = self.pools.get(&name).into_iter().flat_map(|it| it.backlog.classes.keys().copied());
            (*turn, *turns) = (Some((name, all.collect())), *turns + 1);
        }
        let (name, left) = turn.as_mut()?;
        let classes = mem::take(left);
        self.pools.get_mut(name).into_iter().for_each(|it| it.backlog.wake(&classes));
        self.marks.visit(name, false);
        (*heard, *owed) = (HashSet::from_iter([name.clone()]), Some(name.clone()));
        Some(())
    }
}
