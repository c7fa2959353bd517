//! Which gated pod gets which seat, and what it is told.

use std::collections::BTreeMap;

use berth_api::{
    kueue::Domains,
    names::{SEAT_ANNOTATION, TPU_HOSTS_ANNOTATION, TPU_ID_ANNOTATION},
};
use berth_planner::{HOSTNAME, Labels, Name, SeatReport, SeatState, Terms, selects};

use super::{Flock, Guest, Move, Scene, State};
use crate::queueing::record::Record;

/// Its workers count from 1, even where they are a set of their own.
const LEADER_WORKER_INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";

#[derive(Default)]
pub(super) struct Offers<'a> {
    pub moves: Vec<(String, Move)>,
    /// A seat whose pod has volumes that no free seat reaches, and where those are.
    pub misfit: Option<(&'a SeatReport, Vec<Terms>)>,
    /// Those that pods wait for while others leave them.
    pub blocked: Vec<&'a SeatReport>,
}

impl Flock {
    /// A pod keeps the seat that it was offered, or else has that of its rank, or else the first that is free.
    pub(super) fn offers<'a>(&mut self, scene: &Scene<'_>, seats: &'a [SeatReport], nodes: &[Vec<Name>]) -> Offers<'a> {
        let empty = seats.iter().filter(|it| it.sitter.is_none() && it.state != SeatState::Lost);
        let mut free = BTreeMap::from_iter(empty.map(|it| ((it.set, it.index), it)));
        let gated = self.guests.iter_mut().filter(|it| it.1.state == State::Gated);
        let mut waiting =
            Vec::from_iter(gated.filter_map(|(name, it)| Some((name, scene.record.set_index(&it.set)?, it, None))));
        let rank = |set: usize, guest: &Guest| {
            let ranks = scene.record.sets.ranks(&guest.set)?;
            let has_leader = ranks.pod_index_label.as_deref() == Some(LEADER_WORKER_INDEX) && guest.set == "worker";
            guest.rank(ranks, nodes.get(set)?.len(), has_leader)
        };
        let reaches = |guest: &Guest, seat: &SeatReport| {
            let terms = Vec::from_iter(scene.volumes.terms(&guest.volumes));
            scene.machines.labels(&seat.node).is_none_or(|it| selects(&terms, it))
        };
        for round in 0..4 {
            for (_, set, guest, seat) in waiting.iter_mut().filter(|it| it.3.is_none()) {
                let suits = |index: &usize| free.get(&(*set, *index)).is_some_and(|it| reaches(guest, it));
                let mut all = free.range((*set, 0)..(*set + 1, 0)).map(|it| it.0.1);
                let index = match round {
                    0 => guest.offered.filter(suits),
                    1 => rank(*set, guest).filter(suits),
                    2 => all.find(suits),
                    _ => all.next(),
                };
                *seat = index.and_then(|index| free.remove(&(*set, index)));
            }
        }
        let mut offers = Offers::default();
        for (name, set, guest, seat) in waiting {
            guest.offered = seat.map(|it: &SeatReport| it.index);
            let Some(seat) = seat else { continue };
            if !reaches(guest, seat) {
                offers.misfit.get_or_insert_with(|| (seat, scene.volumes.terms(&guest.volumes).collect()));
                continue;
            } else if seat.state == SeatState::Blocked {
                offers.blocked.push(seat);
                continue;
            }
            let mut annotations = Labels::from([(SEAT_ANNOTATION.into(), format!("{} {}", seat.index, seat.node))]);
            annotations.extend(tpu_place(scene, guest, nodes, (set, seat.index)).into_iter().flatten());
            let node_selector = [(HOSTNAME.into(), scene.machines.hostname(&seat.node).into())].into();
            let share = scene.machines.largest_share(&seat.node).filter(|_| scene.is_solitary);
            let (rails, is_held) = (seat.rails.clone(), scene.machines.marks(&seat.node).is_held);
            offers.moves.push((name.clone(), Move::Send { node_selector, annotations, rails, share, is_held }));
        }
        offers
    }

    /// For pods that have no seats. Kueue may have given their workload wider domains, which are filled in turn.
    pub fn let_go(&self, record: Option<&Record>) -> Vec<(String, Move)> {
        let assignments = record.into_iter().flat_map(|it| &it.status.admission).flat_map(|it| &it.pod_set_assignments);
        let domains = Vec::from_iter(
            assignments.filter_map(|it| Some((&it.name, Domains::stored(it.topology_assignment.as_ref()?)))),
        );
        let selector = |all: &Domains, values: &[String]| {
            Labels::from_iter(all.levels.iter().cloned().zip(values.iter().cloned()))
        };
        let mut places = Vec::from_iter(
            domains
                .iter()
                .flat_map(|(set, all)| all.pods().take(self.guests.len()).map(move |it| (*set, selector(all, it)))),
        );
        let mut take = |guest: &Guest, fits: &dyn Fn(&Labels) -> bool| {
            places.iter().position(|it| *it.0 == guest.set && fits(&it.1)).map(|at| places.remove(at).1)
        };
        for guest in self.guests.values().filter(|it| !matches!(it.state, State::Gated | State::Held)) {
            take(guest, &|it| it.iter().all(|(key, value)| guest.node_selector.get(key) == Some(value)));
        }
        let gated = self.guests.iter().filter(|it| it.1.state == State::Gated);
        let send = |it| Move::Send {
            node_selector: take(it, &|_| true).unwrap_or_default(),
            annotations: Labels::new(),
            rails: Vec::new(),
            share: None,
            is_held: false,
        };
        let (names, guests): (Vec<_>, Vec<_>) = gated.map(|(name, it)| (name.clone(), it)).unzip();
        names.into_iter().zip(guests.into_iter().map(send)).collect()
    }
}

/// Its number in its TPU slice, and its peers: by their names where pods are numbered, and otherwise by their nodes' addresses.
fn tpu_place(
    scene: &Scene<'_>,
    guest: &Guest,
    nodes: &[Vec<Name>],
    own: (usize, usize),
) -> Option<[(String, String); 2]> {
    let (name, slice_of) = (guest.tpu.as_ref()?, |node: &Name| crate::digest::tpu_slice(scene.machines.labels(node)?));
    let slice = slice_of(&nodes[own.0][own.1])?;
    let all = nodes
        .iter()
        .enumerate()
        .flat_map(|(set, all)| all.iter().enumerate().map(move |(index, it)| ((set, index), it)));
    // A machine has one pod with chips, so another set's pod there has none.
    let mut peers = Vec::from_iter(all.filter(|it| slice_of(it.1) == Some(slice)));
    let is_theirs = |it: &((usize, usize), &Name)| it.0.0 != own.0 && nodes[own.0].contains(it.1);
    peers.retain(|it| !is_theirs(it));
    let id = peers.iter().position(|it| it.0 == own)?;
    let by_name = name.as_ref().and_then(|(hostname, subdomain)| {
        let (stem, index) = hostname.rsplit_once('-')?;
        let index = |(set, peer): (usize, usize)| {
            index.parse::<usize>().ok().filter(|_| set == own.0)?.checked_add(peer)?.checked_sub(own.1)
        };
        peers.iter().map(|it| Some(format!("{stem}-{}.{subdomain}", index(it.0)?))).collect::<Option<Vec<_>>>()
    });
    let hosts = by_name.or_else(|| peers.iter().map(|it| scene.machines.address(it.1).cloned()).collect())?;
    Some([(TPU_ID_ANNOTATION.into(), id.to_string()), (TPU_HOSTS_ANNOTATION.into(), hosts.join(","))])
}
