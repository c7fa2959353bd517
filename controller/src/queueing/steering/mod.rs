//! Leads each workload's pods to their seats, and mends or undoes a gang that has lost some.
//!
//! ```text
//! gated ──► sent to its seat ──► bound
//!   ▲              │ the room is taken, the node fails, or the scheduler refuses
//!   └── withdrawn ◄┴── the seat moves within its domain; if it cannot, the workload is evicted
//! ```
//!
//! A seat is moved only while a pod waits for it, so a gang that runs is never disturbed for one that it does not need.

mod claims;
mod guest;
mod mending;
mod moving;
mod seating;
mod write;

use std::{collections::BTreeMap, time::Duration};

use berth_planner::{Key, Name, Planner, SeatReport, SeatState, Time};
use guest::State;
pub use guest::{Guest, gang_of, has_lost_claims, occupant};
use mending::Loss;
pub use moving::MOVE_TIME;
use seating::Offers;
pub use write::{Move, write};

use super::record::Record;
use crate::digest::{Machines, Volumes};

/// While the scheduler refuses a pod: when its claims may take any rail, when it gets another node, and when its gang is undone.
const WIDEN: Duration = Duration::from_secs(6);
const MOVE: Duration = Duration::from_secs(12);
const UNDO: Duration = Duration::from_secs(26);
/// Those are counted from its node's last change of layout, for at most this long.
const LAYOUT_TIME: Duration = Duration::from_secs(60);
/// Nothing in a pod shows that it names the wrong claims. They are checked after this long, and whenever the wait has doubled.
const SILENCE: Duration = Duration::from_secs(10);
/// A card may be back, or a stalled pod have started, within this time.
const FAULT_TIME: Duration = Duration::from_secs(20);
/// How long a node that has refused a pod is passed over when a seat moves.
const SHUN_TIME: Duration = Duration::from_hours(1);
/// A refusal after this long is a new matter.
const MEMORY: Duration = Duration::from_secs(60);

/// The pods that name one workload.
#[derive(Default)]
pub struct Flock {
    pub guests: BTreeMap<String, Guest>,
    /// Since when a seat that is needed has been lost, and since when pods have been refused.
    lost: Option<Time>,
    refused: Option<Time>,
    /// Since when a pod has waited for others to leave its seat.
    blocked: Option<Time>,
    /// Until when.
    shunned: BTreeMap<Name, Time>,
    pub deadline: Option<Time>,
}

/// What a workload's next version is to show.
#[derive(Clone, Debug, PartialEq)]
pub enum Remedy {
    Seat(Vec<Vec<Name>>),
    /// These three are of consolidation. A move may be given up before it has begun. The text says why.
    Move(Vec<Vec<Name>>, String),
    Stay(Vec<Vec<Name>>, String),
    Moved,
    /// Its pods have found the nodes that they waited for.
    NodesCame,
    /// It runs in another cluster, on these flavors.
    Recharge(berth_planner::Admission),
    Evict {
        reason: &'static str,
        message: String,
    },
}

pub struct Scene<'a> {
    pub gang: &'a Key,
    pub workload: &'a Key,
    pub record: &'a Record,
    pub planner: &'a mut Planner,
    pub machines: &'a Machines,
    pub volumes: &'a Volumes,
    /// Whether a share of a card is to be all of it.
    pub is_solitary: bool,
    pub now: Time,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// By the pod's name.
    pub moves: Vec<(String, Move)>,
    pub remedy: Option<Remedy>,
    pub deadline: Option<Time>,
}

impl Outcome {
    /// If not, the gang is looked at again when it has.
    fn has_come(&mut self, time: Time, now: Time) -> bool {
        self.deadline = self.deadline.into_iter().chain((time > now).then_some(time)).min();
        time <= now
    }
}

/// The reasons for an eviction.
pub const BY_NODES: &str = "NodeFailures";
pub const BY_NO_NODES: &str = "NodesTimeout";
pub const BY_SCHEDULER: &str = "PodsUnschedulable";

impl Flock {
    pub fn set(&mut self, name: String, guest: Option<Guest>) {
        let old = self.guests.remove(&name);
        let Some(mut guest) = guest else { return };
        if let Some(old) =
            old.filter(|it| it.uid == guest.uid && (it.state == State::Bound) == (guest.state == State::Bound))
        {
            (guest.offered, guest.troubled, guest.ignored) = (old.offered, old.troubled, old.ignored);
        }
        self.guests.insert(name, guest);
    }

    /// For a workload that holds no quota.
    pub fn reset(&mut self) {
        (self.lost, self.refused, self.blocked) = (None, None, None);
    }

    /// Whether nothing is lost if it is forgotten.
    pub fn is_blank(&self) -> bool {
        self.guests.is_empty() && self.shunned.is_empty() && self.refused.is_none()
    }

    pub fn bound(&self) -> usize {
        self.guests.values().filter(|it| it.state == State::Bound).count()
    }

    pub fn has_unbound(&self) -> bool {
        self.bound() < self.guests.len()
    }

    /// For an admitted workload that has these nodes.
    pub fn tend(&mut self, scene: &mut Scene<'_>, nodes: &[Vec<Name>]) -> Outcome {
        let (mut outcome, now, mut seats) = (Outcome::default(), scene.now, scene.planner.seats(scene.gang));
        // The rest are of a workload that grows from this one.
        seats.retain(|it| nodes.get(it.set).and_then(|all| all.get(it.index)) == Some(&it.node));
        self.shunned.retain(|_, until| *until > now);
        let refused = self.watch_sitters(scene, &seats, nodes, &mut outcome);
        if outcome.remedy.is_some() {
            return outcome;
        }
        let is_whole = seats.iter().all(|it| it.state == SeatState::Bound);
        self.refused = self.refused.filter(|since| !is_whole && now < *since + MEMORY);
        self.refused = self.refused.or((!refused.is_empty()).then(|| now.saturating_sub(MOVE)));
        self.shunned.extend(refused.iter().map(|it| (it.0.node.clone(), now + SHUN_TIME)));
        let mut sent = self.guests.values().filter(|it| it.is_replaceable);
        let refusal = sent.find_map(|it| {
            if let State::Steered { refusal, seat: Some(_), .. } = &it.state { refusal.as_ref() } else { None }
        });
        if let Some((_, words)) = self.refused.zip(refusal).filter(|it| outcome.has_come(it.0 + UNDO, now)) {
            return evict(BY_SCHEDULER, format!("kube-scheduler does not bind its pods: {words}"));
        }

        let (Offers { moves, misfit, blocked }, gone) =
            (self.offers(scene, &seats, nodes), self.gone(scene.record, &seats));
        let loss = match (refused.first(), misfit) {
            (Some((_, words)), _) => Loss::Refused(refused.iter().map(|it| it.0).chain(gone).collect(), words.clone()),
            _ if !gone.is_empty() => Loss::Gone(gone),
            (_, Some((seat, terms))) => Loss::OutOfReach(seat, terms),
            _ => {
                self.lost = None;
                outcome.moves.extend(moves);
                self.avoid(scene, &blocked, &mut outcome);
                return outcome;
            }
        };
        self.mend(scene, &seats, loss, outcome)
    }

    /// Whether it has a pod that nothing would make again.
    fn is_stuck(&self, seat: &SeatReport) -> bool {
        seat.sitter.iter().any(|it| self.guests.get(&it.name).is_some_and(|it| !it.is_replaceable))
    }

    /// Withdraws the pods that cannot stay where they are. Returns the seats whose pods the scheduler has refused for too long.
    fn watch_sitters<'a>(
        &mut self,
        scene: &Scene<'_>,
        seats: &'a [SeatReport],
        nodes: &[Vec<Name>],
        outcome: &mut Outcome,
    ) -> Vec<(&'a SeatReport, String)> {
        let (now, mut refused) = (scene.now, Vec::new());
        let by_pod = BTreeMap::from_iter(seats.iter().filter_map(|it| Some((&it.sitter.as_ref()?.name, it))));
        for (name, guest) in &mut self.guests {
            let seat = by_pod.get(name).copied();
            let is_troubled = guest.is_stalled
                || matches!(guest.state, State::Steered { refusal: Some(_), .. })
                || seat.is_some_and(|it| it.is_stricken);
            guest.troubled = guest.troubled.or(Some(now)).filter(|_| is_troubled);
            // First, so that any other move takes its place.
            if guest.awaits_claims {
                let (since, due) = guest.ignored.get_or_insert((now, now + SILENCE));
                if *due <= now {
                    *due = now + now.saturating_sub(*since);
                    outcome.moves.push((name.clone(), Move::Restore));
                }
                outcome.has_come(*due, now);
            }
            match (&guest.state, seat, guest.troubled) {
                (State::Bound, Some(seat), Some(since)) if outcome.has_come(since + FAULT_TIME, now) => {
                    if guest.is_replaceable {
                        outcome.moves.push((name.clone(), Move::Withdraw));
                    } else if seats.len() > 1 {
                        let cause = match guest.is_stalled {
                            true => format!("The kubelet cannot start its pod {name}"),
                            false => format!("A GPU of its pod {name} has failed"),
                        };
                        let message = format!("{cause} on node {}, and nothing would make that pod again", seat.node);
                        outcome.remedy = evict(BY_NODES, message).remedy;
                    }
                }
                (State::Steered { seat: Some((index, node)), .. }, None, _) if guest.is_replaceable => {
                    let own = scene.record.set_index(&guest.set).and_then(|set| nodes.get(set)?.get(*index));
                    outcome.moves.extend(own.is_none_or(|it| **it != **node).then(|| (name.clone(), Move::Withdraw)));
                }
                (State::Steered { rails, refusal: Some(words), .. }, Some(seat), Some(since)) => {
                    let since =
                        scene.machines.laid_out(&seat.node).map_or(since, |it| it.clamp(since, since + LAYOUT_TIME));
                    if !rails.is_empty() && (*rails != seat.rails || outcome.has_come(since + WIDEN, now)) {
                        outcome.moves.push((name.clone(), Move::Widen));
                    }
                    let is_overdue = seat.state != SeatState::Blocked && outcome.has_come(since + MOVE, now);
                    refused.extend(is_overdue.then(|| (seat, words.clone())));
                }
                _ => {}
            }
        }
        refused
    }
}

fn evict(reason: &'static str, message: String) -> Outcome {
    Outcome { remedy: Some(Remedy::Evict { reason, message }), ..Outcome::default() }
}
