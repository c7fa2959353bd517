//! Finds other nodes for the seats that pods cannot have, and gives the gang up if there are none.

use std::{collections::BTreeMap, time::Duration};

use berth_api::kueue::conditions::{self, PODS_READY, WAIT_FOR_RECOVERY};
use berth_planner::{NODE_NAME, Requirement, SeatReport, SeatState, Terms, Test};

use super::{BY_NODES, BY_SCHEDULER, Flock, Outcome, Remedy, Scene, State, evict};
use crate::queueing::{record::Record, wording};

/// The watches disagree for less than this.
const DOUBT: Duration = Duration::from_secs(2);
/// How long another node is looked for.
const SEARCH: Duration = Duration::from_secs(10);
/// How long a pod waits for others to leave its seat before it would rather have another.
const BLOCK_TIME: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_secs(1);

pub(super) enum Loss<'a> {
    /// With the scheduler's words.
    Refused(Vec<&'a SeatReport>, String),
    Gone(Vec<&'a SeatReport>),
    /// Its pod's volumes are on nodes that meet these.
    OutOfReach(&'a SeatReport, Vec<Terms>),
}

impl Flock {
    /// The lost seats that a pod is on its way to. Before a gang has started that is all of them, so that it starts whole.
    pub(super) fn gone<'a>(&self, record: &Record, seats: &'a [SeatReport]) -> Vec<&'a SeatReport> {
        let ready = conditions::find(&record.status.conditions, PODS_READY);
        let has_started = ready.is_some_and(|it| it.status == "True" || it.reason == WAIT_FOR_RECOVERY);
        let mut short = BTreeMap::<usize, isize>::new();
        let waiting = self.guests.values().filter(|it| it.state == State::Gated);
        waiting.filter_map(|it| record.set_index(&it.set)).for_each(|set| *short.entry(set).or_default() += 1);
        let is_starting = !has_started && !short.is_empty();
        let usable = seats.iter().filter(|it| it.sitter.is_none() && it.state != SeatState::Lost);
        usable.for_each(|it| *short.entry(it.set).or_default() -= 1);
        let is_needed = |it: &&SeatReport| it.sitter.is_some() || is_starting || short.get(&it.set) > Some(&0);
        seats.iter().filter(|it| it.state == SeatState::Lost).filter(is_needed).collect()
    }

    pub(super) fn mend(
        &mut self,
        scene: &mut Scene<'_>,
        seats: &[SeatReport],
        loss: Loss<'_>,
        mut outcome: Outcome,
    ) -> Outcome {
        let (now, since) = (scene.now, *self.lost.get_or_insert(scene.now));
        let (lost, terms, reason, cause) = match loss {
            Loss::Gone(_) if !outcome.has_come(since + DOUBT, now) => return outcome,
            Loss::Gone(lost) => (lost, Vec::new(), BY_NODES, "can no longer take its pod".into()),
            Loss::Refused(lost, words) => {
                (lost, Vec::new(), BY_SCHEDULER, format!("is refused by kube-scheduler ({words})"))
            }
            Loss::OutOfReach(seat, terms) => (vec![seat], terms, BY_SCHEDULER, "cannot reach its pod's volumes".into()),
        };
        let cause = format!("Node {} {cause}", lost[0].node);
        let is_stuck = lost.iter().any(|it| self.is_stuck(it));
        // A pod that is alone, and that nothing would make again, is better left to wait.
        let must_stay = seats.len() == 1 && self.guests.values().all(|it| !it.is_replaceable);
        if is_stuck {
            return if must_stay {
                outcome
            } else {
                evict(reason, format!("{cause}, and nothing would make that pod again"))
            };
        }
        let mut found = self.find(scene, &lost, &terms);
        // The volumes may be in another domain, where all can still go.
        if !terms.is_empty() && !matches!(found, Some(Ok(_))) && seats.iter().all(|it| it.sitter.is_none()) {
            found = self.find(scene, &Vec::from_iter(seats), &terms);
        }
        match found {
            Some(Ok(remedy)) => (self.lost, outcome.remedy) = (None, Some(remedy)),
            Some(Err(words)) if now >= since + SEARCH && !must_stay => {
                return evict(reason, format!("{cause}, and there is no other place: it {words}"));
            }
            _ => _ = outcome.has_come(now + POLL, now),
        }
        outcome
    }

    /// What is leaving may never be gone, as on a card that hangs. That is no reason to give the gang up.
    pub(super) fn avoid(&mut self, scene: &mut Scene<'_>, blocked: &[&SeatReport], outcome: &mut Outcome) {
        self.blocked = self.blocked.or(Some(scene.now)).filter(|_| !blocked.is_empty());
        if self.blocked.is_some_and(|since| outcome.has_come(since + BLOCK_TIME, scene.now)) {
            (outcome.remedy, self.blocked) = (self.find(scene, blocked, &[]).and_then(Result::ok), Some(scene.now));
            outcome.has_come(scene.now + BLOCK_TIME, scene.now);
        }
    }

    fn find(&self, scene: &mut Scene<'_>, lost: &[&SeatReport], terms: &[Terms]) -> Option<Result<Remedy, String>> {
        let shunned = self.shunned.keys().map(ToString::to_string).collect();
        let elsewhere = vec![vec![Requirement { key: NODE_NAME.into(), test: Test::NotIn(shunned) }]];
        let lost = Vec::from_iter(lost.iter().map(|it| (it.set, it.index)));
        let found = scene.planner.find_seats(scene.workload, &lost, &[terms, &[elsewhere]].concat())?;
        Some(found.map(Remedy::Seat).map_err(|it| wording::shortage(&it)))
    }
}
