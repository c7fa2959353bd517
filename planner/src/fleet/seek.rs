//! Finds a worker that admits a job.
//!
//! Berth's own dispatcher asks one worker at a time. Those that seem to have room are asked only whether it fits now. If none
//! says yes, one may preempt or provision, and while it does no other is asked to.

use std::time::Duration;

use super::{
    Answer, Cause, Dispatcher, Excuse, Link, Order, Post, Terms, Turn, Verdict,
    rank::{Prospect, Room, Scope},
};

/// A worker that has not answered by then holds up the job no longer.
const ANSWER_TIME: Duration = Duration::from_secs(3);
/// Its offer stands for longer, since the worker may only have many to get through.
const SILENCE: Duration = Duration::from_mins(2);
/// Of the incremental dispatcher, as in Kueue.
const ROUND_TIME: Duration = Duration::from_mins(5);
/// Nothing tells of a change in the manager's own quota and room.
const POLL: Duration = Duration::from_secs(2);
/// The room at home is an estimate, so it may not be there.
const HOME_PAUSE: Duration = Duration::from_mins(1);

impl Turn<'_> {
    pub(super) fn seek(&mut self) -> Option<Verdict> {
        let links = Vec::from_iter(self.allowed().filter_map(|it| Some(self.fleet.workers.get(it)?.link)));
        if links.into_iter().any(|it| matches!(it, Link::Connecting(since) if !self.has_come(since + ANSWER_TIME))) {
            return None;
        }
        let prospects = self.prospects();
        self.weigh_answers(&prospects);
        if let Some(worker) = self.winner(&prospects) {
            self.withdraw_all_but(&[&worker]);
            return Some(Verdict::Commit(worker));
        }
        let dispatcher = self.fleet.rules.dispatcher;
        let nominated = match dispatcher {
            Dispatcher::Ranked if self.offer_in_turn(&prospects) => return None,
            Dispatcher::Ranked => self.offers().map(|it| it.0.clone()).collect(),
            _ => self.offer_to_nominated(&prospects),
        };
        if dispatcher != Dispatcher::External && self.offers().next().is_none() && self.offer_to_avoided(prospects) {
            return None;
        }
        self.wait(nominated)
    }

    /// A worker that reports nothing is avoided whole, though another job may well fit there.
    fn offer_to_avoided(&mut self, mut prospects: Vec<Prospect>) -> bool {
        prospects.retain(|it| !self.fleet.workers[&it.worker].is_berth);
        prospects.iter_mut().for_each(|it| it.is_avoided = false);
        self.offer(&prospects, true, |_| true)
    }

    fn wait(&mut self, nominated: Vec<String>) -> Option<Verdict> {
        let is_passed_over =
            |name: &String| self.fleet.rules.dispatcher != Dispatcher::Ranked && !nominated.contains(name);
        let excuse = |name: &String| match self.offers().find(|it| it.0 == name).map(|it| &it.2.answer) {
            Some(Answer::Waiting(message) | Answer::Preparing { message, .. }) => {
                (Excuse::Said(message.clone()), false)
            }
            Some(_) => (Excuse::Silent, false),
            None => match self.excuse(name) {
                (Excuse::NoRoom, _) if is_passed_over(name) => (Excuse::NotNominated, false),
                other => other,
            },
        };
        let (excuses, are_final): (Vec<_>, Vec<_>) =
            self.allowed().map(|name| (name, excuse(name))).map(|(name, it)| ((name.clone(), it.0), it.1)).unzip();
        let quota = &self.job.quota;
        if quota.room_at_home == Some(true) && self.has_come(self.dispatch.went_home + HOME_PAUSE) {
            self.dispatch.went_home = self.now;
            return Some(Verdict::GoHome);
        }
        if are_final.into_iter().all(|it| it) && self.fleet.rules.dispatcher != Dispatcher::External {
            self.dispatch.given_up = Some(self.fleet.epoch(self.job));
            return Some(Verdict::Hopeless(excuses));
        }
        if !quota.spent.is_empty() || quota.room_at_home.is_some() {
            self.look_again_in(POLL);
        }
        self.await_pardons();
        Some(Verdict::Seek { nominated, excuses })
    }

    pub(super) fn await_pardons(&mut self) {
        let workers = self.allowed().filter_map(|it| self.fleet.workers.get(it));
        let avoided = workers.flat_map(|worker| worker.pools.keys().map(|it| worker.avoided_until(it)));
        let ends = avoided.chain(self.dispatch.refusals.next_end(self.fleet)).filter(|it| self.now < *it).min();
        ends.map(|it| self.has_come(it));
    }

    /// Those on workers that answer.
    fn offers(&self) -> impl Iterator<Item = (&String, &Terms, &Post)> {
        let posts = self.dispatch.posts.iter().filter(|it| self.is_up(it.0));
        posts.filter_map(|(name, it)| if let Order::Offer(terms) = &it.order { Some((name, terms, it)) } else { None })
    }

    /// Withdraws the offers that have come to nothing.
    pub(super) fn weigh_answers(&mut self, prospects: &[Prospect]) {
        let is_ranked = self.fleet.rules.dispatcher == Dispatcher::Ranked;
        let mut offers = Vec::from_iter(self.offers().map(|it| (it.2.since, it.0.clone(), it.1.clone())));
        offers.sort_by_key(|it| it.0);
        let (mut has_place_in_line, mut is_preparing) = (false, false);
        for (since, name, terms) in offers {
            let Post { answer, answered, flavors, .. } = &self.dispatch.posts[&name];
            let (answer, answered, got) = (answer.clone(), *answered, flavors.clone());
            let is_usable = |flavor: &String| prospects.iter().any(|it| it.worker == name && it.flavor == *flavor);
            let worker = &self.fleet.workers[&name];
            let (is_berth, got) = (worker.is_berth, Vec::from_iter(worker.pools_of(&got).map(|it| it.0.clone())));
            let scope = if terms.may_disturb { Scope::Disturbing } else { Scope::Now };
            // Another worker's copy stays, since nothing else would show that it has gained room.
            let is_passing = is_ranked && is_berth;
            let (scope, excuse) = match answer {
                Answer::Silent if is_passing && self.has_come(since + SILENCE) => (Scope::Anything, Excuse::Silent),
                Answer::Never(message) => (Scope::Ever, Excuse::Said(message)),
                Answer::Failed { cause, message } => {
                    if cause == Cause::StockOut {
                        self.avoid(&name, if got.is_empty() { &terms.flavors } else { &got });
                    }
                    (
                        if cause == Cause::StockOut && is_berth { Scope::Disturbing } else { Scope::Anything },
                        Excuse::Said(message),
                    )
                }
                Answer::Preparing { .. } if self.has_come(answered + self.fleet.rules.node_time) => {
                    self.avoid(&name, &got);
                    (Scope::Disturbing, Excuse::NodesOverdue)
                }
                // Its queue there lacks the flavor.
                Answer::Admitted(_) | Answer::Preparing { .. }
                    if !got.is_empty()
                        && !terms.flavors.is_empty()
                        && !got.iter().any(|it| terms.flavors.contains(it)) =>
                {
                    (Scope::Ever, Excuse::Unsuitable)
                }
                Answer::Admitted(_)
                    if !got.is_empty() && !self.job.takes(self.fleet.workers[&name].is_preemptible(&got)) =>
                {
                    (Scope::Ever, Excuse::Unsuitable)
                }
                Answer::Admitted(it) if it.flavors.iter().any(|it| self.job.quota.spent.contains(it)) => {
                    (Scope::Anything, Excuse::NoQuota)
                }
                Answer::Preparing { .. }
                    if is_ranked && terms.may_disturb && std::mem::replace(&mut is_preparing, true) =>
                {
                    (scope, Excuse::Outrun)
                }
                Answer::Waiting(message)
                    if is_passing && (!terms.may_disturb || std::mem::replace(&mut has_place_in_line, true)) =>
                {
                    (scope, Excuse::Said(message))
                }
                Answer::Waiting(_) if !terms.flavors.is_empty() && !terms.flavors.iter().any(is_usable) => {
                    (scope, Excuse::NoQuota)
                }
                _ => continue,
            };
            self.note_refusal(&name, &terms.flavors, scope, &excuse);
            self.order(&name, Order::Withdraw);
        }
    }

    pub(super) fn winner(&self, prospects: &[Prospect]) -> Option<String> {
        let rank = |(name, _, post): (&String, _, &Post)| {
            let Answer::Admitted(grant) = &post.answer else { return None };
            let place = prospects.iter().position(|it| it.worker == *name).unwrap_or(usize::MAX);
            let is_allowed = self.allowed().any(|it| it == name);
            is_allowed.then(|| (grant.footing == super::Footing::AwaitsNodes, place, name.clone()))
        };
        self.offers().filter_map(rank).min().map(|it| it.2)
    }

    fn awaits_an_answer(&mut self) -> bool {
        let asked = self.offers().filter(|it| it.2.answer == Answer::Silent).map(|it| it.2.since).max();
        asked.is_some_and(|it| !self.has_come(it + ANSWER_TIME))
    }

    /// To the best that is `wanted` and has no offer. Returns whether an answer is now awaited.
    fn offer(&mut self, prospects: &[Prospect], may_disturb: bool, wanted: impl Fn(&Prospect) -> bool) -> bool {
        let is_free = |it: &Prospect| match self.dispatch.posts.get(&it.worker).map(|it| &it.order) {
            None | Some(Order::Withdraw) => self.job.cluster.as_ref() != Some(&it.worker),
            Some(Order::Offer(terms)) => may_disturb && !terms.may_disturb,
            Some(Order::Run) => false,
        };
        let mut open = prospects.iter().filter(|it| wanted(it) && is_free(it) && self.is_open(it, may_disturb));
        let Some(best) = open.next() else { return false };
        // While it waits for others to leave, any of the worker's flavors will do.
        let others = open.filter(|it| may_disturb && best.room != Room::NewNodes && it.worker == best.worker);
        let flavors = [best].into_iter().chain(others).map(|it| it.flavor.clone()).collect();
        self.order(&best.worker, Order::Offer(Terms { flavors, may_disturb }));
        self.look_again_in(ANSWER_TIME);
        true
    }

    pub(super) fn offer_where_it_fits(&mut self, prospects: &[Prospect]) -> bool {
        self.awaits_an_answer() || self.offer(prospects, false, |it| it.room == Room::Now)
    }

    fn offer_in_turn(&mut self, prospects: &[Prospect]) -> bool {
        self.offer_where_it_fits(prospects)
            || !self.offers().any(|it| matches!(it.2.answer, Answer::Preparing { .. }))
                && (self.offer(prospects, false, |it| it.room == Room::Unknown)
                    || self.offer(prospects, true, |it| it.room == Room::NewNodes)
                    || self.offer(prospects, true, |_| true))
    }

    fn offer_to_nominated(&mut self, prospects: &[Prospect]) -> Vec<String> {
        let mut nominated = Vec::from_iter(self.allowed().cloned());
        match self.fleet.rules.dispatcher {
            Dispatcher::External => nominated.retain(|it| self.job.nominated.contains(it)),
            Dispatcher::Incremental(step) => {
                let is_live = |turn: &Self, name: &String| {
                    turn.offers().any(|it| it.0 == name)
                        || prospects.iter().any(|it| it.worker == *name && turn.is_open(it, true))
                };
                let (mut count, since) = self.dispatch.round;
                if count == 0 {
                    count = step.max(self.job.nominated.len());
                } else if count < nominated.len() && self.has_come(since + ROUND_TIME) {
                    count += step;
                }
                while count < nominated.len() && !nominated[..count].iter().any(|it| is_live(self, it)) {
                    count += step;
                }
                if count != self.dispatch.round.0 {
                    self.dispatch.round = (count, self.now);
                    self.look_again_in(ROUND_TIME);
                }
                nominated.truncate(count);
            }
            _ => {}
        }
        self.withdraw_all_but(&Vec::from_iter(nominated.iter().map(String::as_str)));
        while self.offer(prospects, true, |it| nominated.contains(&it.worker)) {}
        nominated
    }
}
