//! A job that has its cluster: whether it really runs there, and its way out.

use std::time::Duration;

use super::{
    Answer, Cause, Dispatcher, Excuse, Footing, Grant, Link, Order, Stage, Turn, Verdict,
    rank::{Room, Scope},
};
use crate::Time;

/// Between the clocks of two clusters, and for a worker to act on a lease that has run out.
const LEASE_MARGIN: Duration = Duration::from_secs(10);
/// A worker that fails for less long is not worth a word.
const HICCUP: Duration = Duration::from_secs(5);
/// Some jobs make no pod for a while.
const POD_TIME: Duration = Duration::from_secs(5);
/// A job in stages never has all its pods at once.
const STAGE_TIME: Duration = Duration::from_mins(1);
/// A pod that the scheduler refuses may only have come before its claims.
const SCHEDULER_TIME: Duration = Duration::from_secs(2);
/// An autoscaler that means to add nodes has said so by then.
const AUTOSCALER_TIME: Duration = Duration::from_secs(30);

impl Turn<'_> {
    pub(super) fn follow(&mut self, name: &str) -> Option<Verdict> {
        let is_wanted = matches!(self.job.stage, Stage::Sought | Stage::Accepted { .. });
        let worker = self.fleet.workers.get(name);
        let missed = if worker.is_some() { None } else { self.dispatch.missed.or(Some(self.now)) };
        self.dispatch.missed = missed;
        if let Some(Link::Connecting(since) | Link::Lost(since)) = worker.map(|it| it.link).or(missed.map(Link::Lost)) {
            let lease = self.job.wishes.failover.map(|it| it + self.job.grace + LEASE_MARGIN);
            let patience = match worker {
                None if self.job.stage == Stage::Deleted => Some(Duration::ZERO),
                Some(it) if !it.is_berth => lease.or(self.fleet.rules.lost_time),
                _ => lease,
            };
            let end = patience.map(|it| since + it);
            self.withdraw_all_but(&[name]);
            if !end.is_some_and(|it| self.has_come(it)) {
                return self.has_come(since + HICCUP).then_some(Verdict::CutOff(end));
            }
            self.dispatch.leaving.get_or_insert(Excuse::CutOff);
            self.order(name, Order::Withdraw);
            return self.leave(true);
        }
        if is_wanted && self.dispatch.leaving.is_none() {
            self.order(name, Order::Run);
            match self.judge(name) {
                Ok(verdict) => return verdict,
                Err(excuse) => self.dispatch.leaving = Some(excuse),
            }
        }
        // Another worker may have admitted it meanwhile.
        if self.job.stage != Stage::Sought {
            self.withdraw_all_but(&[]);
        }
        self.order(name, Order::Withdraw);
        self.leave(self.dispatch.posts[name].answer == Answer::Gone)
    }

    fn leave(&self, is_gone: bool) -> Option<Verdict> {
        let excuse = self.dispatch.leaving.clone();
        match self.job.stage {
            Stage::Accepted { .. } => excuse.map(Verdict::Retry),
            Stage::Stopping | Stage::Finished => None,
            Stage::Sought => is_gone.then_some(Verdict::Clear(excuse)),
            Stage::Idle | Stage::Resting | Stage::Deleted => is_gone.then_some(Verdict::Clear(None)),
        }
    }

    /// Fails with why it must leave.
    fn judge(&mut self, name: &str) -> Result<Option<Verdict>, Excuse> {
        let post = &self.dispatch.posts[name];
        let (answer, since, flavors) = (post.answer.clone(), post.since, post.flavors.clone());
        let (cause, excuse) = match answer {
            Answer::Silent | Answer::Gone => return Ok(None),
            Answer::Admitted(grant) => match self.stranded(name, &grant) {
                Some(trouble) => trouble,
                None => return Ok(self.accept(&grant, since)),
            },
            Answer::Never(message) => {
                self.note_refusal(name, &[], Scope::Ever, &Excuse::Said(message.clone()));
                return Err(Excuse::Said(message));
            }
            Answer::Failed { cause, message } => (cause, Excuse::Said(message)),
            Answer::Waiting(message) | Answer::Preparing { message, .. } => (Cause::Other, Excuse::Said(message)),
        };
        let has_run = matches!(self.job.stage, Stage::Accepted { .. });
        let is_reclaimed = cause != Cause::Other && has_run && self.fleet.workers[name].is_preemptible(&flavors);
        if cause == Cause::StockOut || is_reclaimed {
            self.avoid(name, &flavors);
        }
        // A worker that reports will show it when it has room again.
        let scope =
            if self.fleet.workers[name].is_berth && cause != Cause::Other { Scope::Now } else { Scope::Anything };
        self.note_refusal(name, &flavors, scope, &excuse);
        Err(match excuse {
            Excuse::Said(message) if is_reclaimed => Excuse::Reclaimed(message),
            other => other,
        })
    }

    fn accept(&mut self, grant: &Grant, sent: Time) -> Option<Verdict> {
        let (pods, is_whole) =
            (self.job.sets.iter().map(|it| u64::from(it.0)).sum(), grant.bound > 0 && grant.unbound == 0);
        let is_final = self.job.stage == Stage::Accepted { is_final: true }
            || grant.is_ready
            || is_whole && (u64::from(grant.bound) >= pods || self.has_come(sent + STAGE_TIME));
        let has_no_pod = grant.bound + grant.unbound == 0 && grant.footing != Footing::AwaitsNodes;
        let is_accepted = self.job.stage != Stage::Sought || is_final || is_whole;
        (is_accepted || has_no_pod && self.has_come(sent + POD_TIME)).then_some(Verdict::Accept { is_final })
    }

    /// Whether its pods should wait there no longer. Meanwhile, the workers that seem to have room are asked.
    fn stranded(&mut self, name: &str, grant: &Grant) -> Option<(Cause, Excuse)> {
        let is_final = self.job.stage == Stage::Accepted { is_final: true };
        let has_run = is_final && grant.bound > 0;
        let refused = grant.refused.as_ref().filter(|_| grant.footing != Footing::Placed && !has_run);
        let Some((since, message)) = refused.filter(|it| self.has_come(it.0 + SCHEDULER_TIME)) else {
            self.withdraw_all_but(&[name]);
            return None;
        };
        // It has work to lose, and its next pod may only be waiting for another's end.
        if is_final && !self.fleet.workers[name].is_preemptible(&grant.flavors) {
            return self
                .has_come(*since + self.fleet.rules.node_time)
                .then_some((Cause::StockOut, Excuse::NodesOverdue));
        }
        let prospects = self.prospects();
        let cause = if grant.footing == Footing::AwaitsNodes { Cause::Other } else { Cause::StockOut };
        if self.fleet.rules.dispatcher != Dispatcher::External {
            self.weigh_answers(&prospects);
            if self.winner(&prospects).is_some() {
                return Some((
                    cause,
                    if cause == Cause::Other { Excuse::Outrun } else { Excuse::Said(message.clone()) },
                ));
            }
            self.offer_where_it_fits(&prospects);
            self.await_pardons();
        }
        if self.has_come(*since + self.fleet.rules.node_time) {
            return Some((Cause::StockOut, Excuse::NodesOverdue));
        }
        let has_hope = prospects.iter().any(|it| it.worker != name && it.room < Room::Later && self.is_open(it, true));
        let is_forsaken = cause == Cause::StockOut && has_hope && self.has_come(*since + AUTOSCALER_TIME);
        is_forsaken.then(|| (cause, Excuse::Said(message.clone())))
    }
}
