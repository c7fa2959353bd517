//! The worth of a node's free room, in cards.
//!
//! For each kind of pod that has been seen, a node is worth the cards that such pods could use before its CPU or memory
//! ran out. A kind counts by its part of the demand, divided by the part of the cluster's free cards that it can still
//! use. So the last whole nodes are dear while large pods come. The same quotient prices a GPU model that some pods need.

use std::collections::BTreeMap;

use super::{Bite, CARD, Opening, Stock, cutting};

/// Like kinds are merged until there are so few.
const MOST_SMALL_KINDS: usize = 32;
const MOST_LARGE_KINDS: usize = 12;
const MOST_SIZES: usize = 32;
/// Taking a scarce card costs its own pods a place, where stranding one only may.
const SCARCITY: f32 = 2.0;
/// Stands for no need of CPU or memory, and does not overflow in a product.
const PLENTY: f32 = 1e9;

/// Like pods that have asked to run.
pub struct Seen<'a> {
    pub pods: f32,
    pub bite: Bite,
    /// By class: whether they may run there.
    pub allowed: &'a [bool],
}

/// Pods of at most one card, in rows for the processor to work on side by side.
#[derive(Default)]
struct Small {
    /// The cards that they use for a unit of each.
    by_cpu: [f32; MOST_SMALL_KINDS],
    by_memory: [f32; MOST_SMALL_KINDS],
}

/// By kind: the small and then the large.
#[derive(Clone, Copy, Default)]
struct Row([f32; MOST_SMALL_KINDS], [f32; MOST_LARGE_KINDS]);

pub struct Prices {
    /// By the size of a gap in a card.
    gaps: Vec<f32>,
    small: Small,
    /// The cards of one pod, and how many pods there are to a unit of CPU and of memory.
    large: Vec<(u16, f32, f32)>,
    /// Each kind's part of the demand, and what it counts for.
    shares: Row,
    weights: Row,
    /// By class: what a free card is worth beyond that, for the pods that cannot use any other.
    scarcity: Vec<f32>,
    /// In cards.
    demand: f32,
    free: f32,
    /// By their cards, CPU and memory: the cards of the nodes that are empty.
    empty: BTreeMap<(u16, u64, u64), f32>,
}

/// What is free, as far as worth depends on it.
#[derive(Clone, Copy)]
struct Spare {
    whole: u16,
    /// The worth of those and of the gaps.
    usable: f32,
    cpu: f32,
    memory: f32,
}

impl Default for Prices {
    fn default() -> Self {
        let (small, large, shares, weights, scarcity, demand, free, empty) = Default::default();
        let mut prices = Self { gaps: Vec::new(), small, large, shares, weights, scarcity, demand, free, empty };
        prices.learn_sizes(&[]);
        prices
    }
}

impl Prices {
    /// Slower than [`learn`](Self::learn), and need not be as fresh.
    #[expect(clippy::cast_possible_truncation, reason = "an estimate")]
    pub fn learn_sizes(&mut self, seen: &[Seen<'_>]) {
        let parts = || seen.iter().filter_map(|it| Some((it.bite.part?, it.pods)));
        let rounded = |step: u16| {
            let mut sizes = BTreeMap::<u16, f64>::new();
            for (part, pods) in parts() {
                let size = part.size.max(1).next_multiple_of(step).min(CARD);
                *sizes.entry(size).or_default() += f64::from(pods) * f64::from(part.count);
            }
            Some(Vec::from_iter(sizes)).filter(|it| it.len() <= MOST_SIZES)
        };
        let sizes = [1, 5, 10, 25, 50].into_iter().find_map(rounded).unwrap_or_default();
        self.gaps = cutting::worth_of_gaps(&sizes).into_iter().map(|it| it as f32).collect();
    }

    /// `stocks` has each with the number of its nodes.
    pub fn learn<'a>(&mut self, seen: &[Seen<'_>], classes: usize, stocks: impl Iterator<Item = (&'a Stock, usize)>) {
        self.demand = seen.iter().map(|it| it.pods * it.bite.cards()).sum();
        (self.small, self.large, self.shares, self.empty) = Default::default();
        let is_small = |it: &&Seen<'_>| it.bite.whole <= 1;
        let by = |amount: u64| if amount == 0 { PLENTY } else { 1.0 / amount as f32 };
        for (at, (bite, cards)) in merged(seen.iter().filter(is_small), MOST_SMALL_KINDS).into_iter().enumerate() {
            self.small.by_cpu[at] = bite.cards() * by(bite.cpu);
            self.small.by_memory[at] = bite.cards() * by(bite.memory);
            self.shares.0[at] = cards / self.demand;
        }
        for (bite, cards) in merged(seen.iter().filter(|it| !is_small(it)), MOST_LARGE_KINDS) {
            self.shares.1[self.large.len()] = cards / self.demand;
            self.large.push((bite.whole, by(bite.cpu), by(bite.memory)));
        }

        let (mut room, mut free) = (Row::default(), vec![0.0; classes]);
        for (stock, nodes) in stocks {
            let spare = self.spare(stock);
            if !stock.is_in_use && stock.cards > 0 {
                *self.empty.entry((stock.cards, stock.cpu, stock.memory)).or_default() += spare.usable * nodes as f32;
            }
            free[stock.class] += spare.usable * nodes as f32;
            room.iter_mut().zip(self.room(spare).iter_mut()).for_each(|(sum, it)| *sum += *it * nodes as f32);
        }
        let all: f32 = free.iter().sum();
        self.free = all;
        let want = |room: f32| (all + 1.0) / (room + 1.0);
        self.weights = self.shares;
        // The room of the small kinds differs so little that it counts twice.
        self.weights.0.iter_mut().zip(room.0).for_each(|(weight, room)| *weight *= want(room).powi(2));
        self.weights.1.iter_mut().zip(room.1).for_each(|(weight, room)| *weight *= want(room));
        self.scarcity = vec![0.0; classes];
        for it in seen.iter().filter(|it| it.allowed.contains(&false) && it.bite.cards() > 0.0) {
            let own = || (0..classes).filter(|class| it.allowed[*class]);
            let price = it.pods * it.bite.cards() / self.demand * SCARCITY * want(own().map(|class| free[class]).sum());
            own().for_each(|class| self.scarcity[class] += price);
        }
    }

    pub fn scarcity(&self, class: usize) -> f32 {
        self.scarcity.get(class).copied().unwrap_or(0.0)
    }

    pub fn worth(&self, stock: &Stock) -> f32 {
        let worth = self.room(self.spare(stock)).times(&self.weights);
        if stock.is_in_use {
            return worth;
        }
        // As if one pod had been seen that needs all of some node. So nodes are kept whole from the start, the rare the most.
        let as_large =
            self.empty.iter().filter(|(it, _)| it.0 >= stock.cards && it.1 >= stock.cpu && it.2 >= stock.memory);
        let (cards, room) = (f32::from(stock.cards), as_large.map(|it| it.1).sum::<f32>());
        let share = cards / (self.demand + cards + 1.0) / self.empty.len().max(1) as f32;
        worth + cards * share * (self.free + 1.0) / (room.max(cards) + 1.0)
    }

    /// The free cards that the demand could not use, on average over its kinds.
    pub fn stranded(&self, stock: &Stock) -> f32 {
        let spare = self.spare(stock);
        let used = if self.demand > 0.0 { self.room(spare).times(&self.shares) } else { spare.usable };
        (stock.free() - used).max(0.0)
    }

    /// What a pod that [may fit](Bite::may_fit) costs a node of this `worth`, with the card in use that its part should join.
    pub fn cost(&self, stock: &Stock, worth: f32, bite: &Bite) -> (f32, Option<Opening>) {
        let mut spare = self.spare(stock);
        (spare.cpu, spare.memory) = ((stock.cpu - bite.cpu) as f32, (stock.memory - bite.memory) as f32);
        (spare.whole, spare.usable) = (spare.whole - bite.whole, spare.usable - f32::from(bite.whole));
        let fixed = worth + self.scarcity(stock.class) * bite.cards();
        let cost = |spare| fixed - self.room(spare).times(&self.weights);
        let Some(part) = bite.part else { return (cost(spare), None) };

        let size = part.size.saturating_mul(part.count);
        let loss = |left: u16| self.gap(left) - self.gap(left.saturating_sub(size));
        let open = stock.open.iter().filter(|it| it.takes(part));
        // The first of equals is the tightest.
        let best = open.reduce(|best, it| if loss(it.left) < loss(best.left) - f32::EPSILON { it } else { best });
        let joined = best.map(|it| (cost(Spare { usable: spare.usable - loss(it.left), ..spare }), Some(*it)));
        let is_worse = best.is_some_and(|it| loss(it.left) <= loss(CARD) + f32::EPSILON);
        let whole = spare.whole.checked_sub(1).filter(|_| !is_worse);
        let fresh = whole.map(|whole| (cost(Spare { whole, usable: spare.usable - loss(CARD), ..spare }), None));
        joined.into_iter().chain(fresh).min_by(|one, other| one.0.total_cmp(&other.0)).unwrap_or((f32::MAX, None))
    }

    fn gap(&self, left: u16) -> f32 {
        self.gaps[usize::from(left.min(CARD))]
    }

    fn spare(&self, stock: &Stock) -> Spare {
        let usable = stock.open.iter().map(|it| self.gap(it.left)).sum::<f32>() + f32::from(stock.whole);
        Spare { whole: stock.whole, usable, cpu: stock.cpu as f32, memory: stock.memory as f32 }
    }

    /// The cards that each kind could use.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "whole pods are wanted")]
    fn room(&self, Spare { whole, usable, cpu, memory }: Spare) -> Row {
        // Unlike `f32::min`, it is one instruction.
        let least = |one: f32, other: f32| if one < other { one } else { other };
        let (Small { by_cpu, by_memory }, mut room) = (&self.small, Row::default());
        // Half a unit more keeps an exact fit from being rounded away.
        let (cpu, memory) = (cpu + 0.5, memory + 0.5);
        for (at, room) in room.0.iter_mut().enumerate() {
            *room = least(usable, least(cpu * by_cpu[at], memory * by_memory[at]));
        }
        for (room, &(cards, by_cpu, by_memory)) in room.1.iter_mut().zip(&self.large).filter(|it| it.1.0 <= whole) {
            *room = f32::from((whole / cards).min(least(cpu * by_cpu, memory * by_memory) as u16) * cards);
        }
        room
    }
}

impl Row {
    fn iter_mut(&mut self) -> impl Iterator<Item = &mut f32> {
        self.0.iter_mut().chain(&mut self.1)
    }

    fn times(&self, other: &Self) -> f32 {
        let mut sums = [0.0; 4];
        for (one, other) in [(&self.0[..], &other.0[..]), (&self.1, &other.1)] {
            for (one, other) in one.as_chunks::<4>().0.iter().zip(other.as_chunks::<4>().0) {
                sums = std::array::from_fn(|lane| sums[lane] + one[lane] * other[lane]);
            }
        }
        sums.iter().sum()
    }
}

/// Each with the cards asked for. Those that are alike in CPU and memory for each card go by the commonest of them.
#[expect(clippy::cast_possible_truncation, reason = "it numbers a band")]
fn merged<'a>(seen: impl Iterator<Item = &'a Seen<'a>>, most: usize) -> Vec<(Bite, f32)> {
    let mut all = Vec::from_iter(seen.map(|it| (it.bite, it.pods * it.bite.cards())).filter(|it| it.1 > 0.0));
    // Bands to a doubling.
    for fineness in [16.0, 8.0, 4.0, 2.0, 1.0, 0.5, 0.1] {
        all.sort_by(|one, other| other.1.total_cmp(&one.1));
        let total: f32 = all.iter().map(|it| it.1).sum();
        // The rarest are not worth coarser bands for the rest.
        if all.iter().skip(most).map(|it| it.1).sum::<f32>() <= total / 32.0 {
            break;
        }
        let mut bands = BTreeMap::new();
        for (bite, cards) in all {
            let band = |amount: u64| ((amount as f32 / bite.cards()).log2() * fineness) as i32;
            bands.entry((bite.whole.max(1), band(bite.cpu), band(bite.memory))).or_insert((bite, 0.0)).1 += cards;
        }
        all = bands.into_values().collect();
    }
    all.sort_by(|one, other| other.1.total_cmp(&one.1));
    all.truncate(most);
    all
}
