//! Reads a node's devices, and a pod's, as the numbers that [packing](crate::packing) works with.

use std::collections::BTreeMap;

use berth_layout::{Part, is_accelerator, mig::Profile};

use super::{
    allocator::{Rails, Take, rail_of},
    kit::Kit,
    room::Room,
    site::Site,
};
use crate::{
    Amount, Hardware, Needs, Node,
    packing::{Bite, CARD, Opening, Portion, Stock, Way},
};

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";

/// Of a card: the part, and the whole.
type Fraction = (Way, u128, u128);

/// A card that works.
pub struct CardUse {
    pub rail: Rails,
    pub is_idle: bool,
    pub opening: Option<Opening>,
}

fn narrow(number: u128) -> u16 {
    number.try_into().unwrap_or(u16::MAX)
}

/// CPU is counted in thousandths, and memory in whole bytes.
pub fn plain(resource: &str, Amount(amount): Amount) -> u64 {
    (if resource == MEMORY { amount / 1000 } else { amount }).try_into().unwrap_or(u64::MAX)
}

fn memory_slices(profiles: &[Profile]) -> u32 {
    profiles.iter().flat_map(Profile::placements).map(|it| it.start + it.size).max().unwrap_or(1)
}

impl Kit {
    /// Its card, and how much of that unless it is all.
    fn fraction(&self, take: &Take) -> Option<(usize, Option<Fraction>)> {
        let device = &self.hardware.devices[take.device];
        let (card, offer) = device.part.as_ref()?;
        let fraction = match offer.part {
            Part::Whole if offer.replica.is_none() => None,
            Part::Whole => Some((Way::Replicas, 1, self.replicas(*card))),
            Part::Slot { of, .. } => Some((Way::Slots(of), 1, of.into())),
            Part::Pool { .. } => {
                device.capacity.values().zip(&take.amounts).next().map(|(all, own)| (Way::Pool, *own, all.total.0))
            }
            Part::Mig(partition) => {
                let way = Way::Partitions { by_plugin: offer.resource.is_some() };
                Some((way, partition.size.into(), memory_slices(&self.hardware.cards[*card].model.profiles).into()))
            }
        };
        Some((*card, fraction.map(|(way, part, all)| (way, part, all.max(1)))))
    }

    fn replicas(&self, card: usize) -> u128 {
        let offers = self.hardware.devices.iter().filter_map(|it| it.part.as_ref()).filter(|it| it.0 == card);
        offers
            .filter(|it| it.1.part == Part::Whole)
            .filter_map(|it| it.1.replica)
            .max()
            .map_or(1, |it| u128::from(it) + 1)
    }

    /// `None` for no card, and `Some(None)` for all of one.
    pub(super) fn portion(&self, take: &Take) -> Option<Option<Portion>> {
        let portion = |(way, part, all)| Portion { way, size: narrow(part * u128::from(CARD) / all), count: 1 };
        Some(self.fraction(take)?.1.map(portion))
    }

    pub(super) fn card_uses(&self, used: &[Take]) -> Vec<CardUse> {
        let Hardware { devices, cards, .. } = &*self.hardware;
        let mut held = BTreeMap::<usize, Vec<_>>::new();
        for (take, (card, fraction)) in used.iter().filter_map(|it| Some((it, self.fraction(it)?))) {
            held.entry(card).or_default().push((take.device, fraction));
        }
        let opening = |card: usize, held: &Vec<(usize, Option<Fraction>)>| {
            let (way, _, all) = held[0].1?;
            let (left, largest) = if let Way::Partitions { .. } = way {
                let taken =
                    Vec::from_iter(held.iter().filter_map(|it| devices[it.0].part.as_ref()?.1.part.partition()));
                let placements = cards[card].model.profiles.iter().flat_map(Profile::placements);
                let free = placements.filter(|it| taken.iter().all(|taken| !taken.overlaps(it)));
                let (slices, largest) = free
                    .fold((0_u64, 0), |(all, most), it| (all | ((1 << it.size) - 1) << it.start, it.size.max(most)));
                (slices.count_ones().into(), largest.into())
            } else {
                let left = all.saturating_sub(held.iter().map(|it| it.1.map_or(all, |it| it.1)).sum());
                (left, left)
            };
            let [left, largest] = [left, largest].map(|it: u128| narrow((it * u128::from(CARD)).div_ceil(all)));
            (left > 0).then_some(Opening { left, largest, way })
        };
        let of_card = |card: usize| CardUse {
            rail: self.card_devices[card].map_or(0, |it| rail_of(&devices[it])),
            is_idle: !held.contains_key(&card),
            opening: held.get(&card).and_then(|held| opening(card, held)),
        };
        (0..cards.len()).filter(|it| !cards[*it].has_failed).map(of_card).collect()
    }

    /// The accelerators that are only a number in the Node's status.
    pub(super) fn counted<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = (&'a String, &'a Amount)> {
        node.allocatable.iter().filter(|it| is_accelerator(it.0) && !self.serves(it.0))
    }
}

pub fn stock(site: &Site, room: &Room, kit: &Kit, class: usize) -> Option<Stock> {
    let (node, uses) = (site.node.as_ref()?, kit.card_uses(&room.devices));
    let (mut cards, mut whole) = (uses.len() as u128, uses.iter().filter(|it| it.is_idle).count() as u128);
    for (resource, all) in kit.counted(node) {
        (cards, whole) = (cards + all.0 / 1000, whole + room.free(node, resource).0 / 1000);
    }
    let mut open = Vec::from_iter(uses.iter().filter_map(|it| it.opening));
    open.sort();
    let [cpu, memory] = [CPU, MEMORY].map(|it| plain(it, room.free(node, it)));
    let is_in_use = whole < cards || site.seats.iter().any(|it| it.is_open);
    let is_emptied = node.is_emptied;
    Some(Stock { whole: narrow(whole), cpu, memory, class, cards: narrow(cards), is_in_use, is_emptied, open })
}

/// What the pod would take of this node if it were empty, and whether it could take nothing else.
pub fn bite(node: &Node, kit: &mut Kit, needs: &Needs) -> (Option<Bite>, bool) {
    let asks = || needs.wants.requests.iter().flatten();
    let reads_own = asks().flat_map(|it| it.selectors.iter().flatten()).any(|it| it.reads_own);
    let mut solving = kit.solve(node, &needs.wants);
    let (pick, choices) = (solving.pick(&[], 0, Rails::MAX), solving.choices());
    let is_uniform = |takes: &Vec<Take>| takes.iter().all(|it| kit.portion(it) == kit.portion(&takes[0]));
    let mut is_exact = !reads_own && needs.wants.requests.iter().all(|it| it.len() == 1);
    is_exact &= pick.is_none() || choices.iter().all(is_uniform);
    let Some(pick) = pick else { return (None, is_exact) };

    let [cpu, memory] = [CPU, MEMORY].map(|it| plain(it, needs.requests.get(it).copied().unwrap_or_default()));
    let mut bite = Bite { cpu, memory, ..Bite::default() };
    for ask in asks().filter(|it| kit.is_counted(node, it) && it.limit.as_deref().is_some_and(is_accelerator)) {
        bite.whole = bite.whole.saturating_add(narrow(ask.count.unwrap_or(0).into()));
    }
    for portion in pick.takes.iter().filter_map(|it| kit.portion(it)) {
        match (portion, &mut bite.part) {
            (None, _) => bite.whole += 1,
            (Some(portion), None) => bite.part = Some(portion),
            (Some(_), Some(first)) => first.count += 1,
        }
    }
    (Some(bite), is_exact)
}
