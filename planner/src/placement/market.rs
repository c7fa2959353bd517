//! The nodes by what is free of them, and the demand that has been seen: all that packing needs to choose among them.
//!
//! Nodes with the same [`Stock`] are weighed once, so a choice costs what the cluster has of variety, not of nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Book, Cluster, NodeId, gauge, kit_of, room::is_tolerated};
use crate::{
    Needs, Node, Requirement, Test, Time,
    packing::{Bite, Prices, Seen, Stock},
    shelf::Shared,
};

/// A label with more values than this does not divide the nodes into classes.
const MOST_VALUES: usize = 32;
/// Classes are made afresh when there are this many, and twice as many as the last time.
const MANY_CLASSES: usize = 256;
/// Past this many kinds of pod, the rarer half is forgotten.
const MOST_KINDS: usize = 1024;
/// Past this many pods, all that has been seen counts for half.
const MEMORY: f32 = 16_384.0;
/// Prices are worked out again after a quarter more workloads, and at the latest after so many.
const PRICES_LAST: u64 = 128;
const SIZES_LAST: u64 = 2048;

#[derive(Default)]
pub(super) struct Market {
    pub prices: Prices,
    pub lots: BTreeMap<Arc<Stock>, Lot>,
    /// By node.
    filed: Vec<Option<(Arc<Stock>, Time)>>,
    /// How many nodes there are of each class and number of idle cards.
    tally: BTreeMap<(usize, u16), u64>,
    /// What [`Cluster::room_for`] has said since that last changed, by the address of the needs.
    rooms: BTreeMap<usize, (Arc<Needs>, Option<u64>)>,
    classes: Classes,
    profiles: BTreeMap<Shared<Needs>, Arc<Profile>>,
    /// With the number of pods.
    demand: BTreeMap<Arc<Needs>, f32>,
    /// How many workloads have been seen, and after how many the prices and the sizes are out of date.
    workloads: u64,
    due: (u64, u64),
    /// How much of the cluster's log it has seen, if any.
    seen: Option<u64>,
}

pub(super) struct Lot {
    pub worth: f32,
    /// By the start of their oldest work.
    pub nodes: BTreeSet<(Time, NodeId)>,
}

/// Nodes of one class have the same devices, taints, and values of the labels that pods select by.
#[derive(Default)]
struct Classes {
    /// Each with whether it divides them.
    labels: BTreeMap<String, bool>,
    by_traits: BTreeMap<String, usize>,
    examples: Vec<Node>,
    /// By node.
    known: Vec<Option<usize>>,
    fresh: usize,
}

/// How one kind of pod fares, by class.
pub(super) struct Profile {
    pub bites: Vec<Option<Bite>>,
    allowed: Vec<bool>,
    /// Whether it has no room on a node where the numbers say so.
    pub is_exact: bool,
}

impl Market {
    pub fn stock(&self, node: NodeId) -> Option<&Stock> {
        Some(&self.filed.get(node)?.as_ref()?.0)
    }

    /// For a node that has changed in itself.
    pub fn declassify(&mut self, node: NodeId) {
        self.classes.known.get_mut(node).map(Option::take);
    }

    pub fn observe(&mut self, needs: &Needs, pods: u32) {
        match self.demand.get_mut(needs) {
            Some(count) => *count += pods as f32,
            None => _ = self.demand.insert(needs.clone().into(), pods as f32),
        }
        self.workloads += 1;
        if self.demand.len() > MOST_KINDS {
            let mut all = Vec::from_iter(std::mem::take(&mut self.demand));
            all.sort_by(|one, other| other.1.total_cmp(&one.1));
            self.demand.extend(all.into_iter().take(MOST_KINDS / 2));
        }
    }

    fn file(&mut self, node: NodeId, new: Option<(Stock, Time)>) {
        self.filed.resize(self.filed.len().max(node + 1), None);
        let [old_key, new_key] =
            [self.stock(node), new.as_ref().map(|it| &it.0)].map(|it| it.map(|it| (it.class, it.whole)));
        if old_key != new_key {
            old_key.map(|it| self.tally.entry(it).and_modify(|it| *it -= 1));
            new_key.into_iter().for_each(|it| *self.tally.entry(it).or_default() += 1);
            self.rooms.clear();
        }
        if let Some((stock, since)) = self.filed[node].take()
            && self.lots.get_mut(&stock).is_some_and(|it| it.nodes.remove(&(since, node)) && it.nodes.is_empty())
        {
            self.lots.remove(&stock);
        }
        let Some((stock, since)) = new else { return };
        let stock = self.lots.get_key_value(&stock).map_or_else(|| Arc::new(stock), |it| it.0.clone());
        let lot = || Lot { worth: self.prices.worth(&stock), nodes: BTreeSet::new() };
        self.lots.entry(stock.clone()).or_insert_with(lot).nodes.insert((since, node));
        self.filed[node] = Some((stock, since));
    }

    fn start_afresh(&mut self, labels: BTreeMap<String, bool>) {
        (self.lots, self.filed, self.tally, self.rooms, self.profiles, self.seen, self.due.0) = Default::default();
        self.classes = Classes { labels, ..Classes::default() };
    }
}

impl Classes {
    fn of(&mut self, id: NodeId, node: &Node) -> usize {
        self.known.resize(self.known.len().max(id + 1), None);
        *self.known[id].get_or_insert_with(|| {
            let values = Vec::from_iter(self.labels.iter().filter(|it| *it.1).map(|it| node.labels.get(it.0)));
            let extended =
                Vec::from_iter(node.allocatable.iter().filter(|it| it.0.contains('/') && it.1.0 > 0).map(|it| it.0));
            let traits = format!("{:p} {:?} {values:?} {extended:?}", node.hardware, node.taints);
            *self.by_traits.entry(traits).or_insert_with(|| {
                self.examples.push(node.clone());
                self.examples.len() - 1
            })
        })
    }

    /// If not, no node of that class may run it.
    fn may_run(&self, example: &Node, needs: &Needs) -> bool {
        let may_meet = |it: &Requirement| self.labels.get(&it.key) != Some(&true) || it.matches(&example.labels);
        example.taints.iter().all(|it| is_tolerated(needs, it))
            && needs.node_terms.iter().all(|terms| terms.iter().any(|term| term.iter().all(may_meet)))
    }
}

impl Cluster {
    /// Tells of a workload's pods, whether or not they will run.
    pub fn observe(&mut self, needs: &Needs, pods: u32) {
        self.market.observe(needs, pods);
    }

    /// Brings the market up to date, for pods with these needs.
    pub(super) fn open_market(&mut self, needs: Option<&Arc<Needs>>) -> Option<Arc<Profile>> {
        self.settle();
        if self.market.classes.examples.len() > MANY_CLASSES.max(2 * self.market.classes.fresh) {
            self.market.start_afresh(BTreeMap::new());
        }
        let is_due = self.market.workloads >= self.market.due.0;
        let all = Vec::from_iter(self.market.demand.keys().take_while(|_| is_due).chain(needs).cloned());
        all.iter().for_each(|it| self.note_labels(it));

        let (market, (forgotten, log)) = (&mut self.market, &self.log);
        let news = market.seen.and_then(|seen| log.get(usize::try_from(seen.checked_sub(*forgotten)?).ok()?..));
        let (news, classes) = (news.filter(|it| it.len() < self.sites.len()), market.classes.examples.len());
        for id in news.into_iter().flatten().copied().chain((0..self.sites.len()).take_while(|_| news.is_none())) {
            let site = &self.sites[id];
            let class = site.node.as_ref().map(|node| market.classes.of(id, node));
            let room = &site.rooms[Book::Both as usize];
            let stock =
                class.zip(kit_of(&mut self.kits, site)).and_then(|(class, kit)| gauge::stock(site, room, kit, class));
            let since = site.seats.iter().filter(|it| it.is_open).map(|it| it.since).min();
            market.file(id, stock.map(|it| (it, since.unwrap_or(Time::MAX))));
        }
        if market.seen.replace(forgotten + log.len() as u64).is_none() {
            market.classes.fresh = market.classes.examples.len();
        }
        if is_due || classes != market.classes.examples.len() {
            self.reprice();
        }
        Some(self.profile(needs?))
    }

    /// Files the nodes when they have come, so that the first workload does not wait for that.
    pub fn prepare_market<'a>(&mut self, flavor_labels: impl Iterator<Item = &'a String>) {
        if self.market.seen.is_none() && self.has_nodes() {
            let terms = flavor_labels.map(|key| Requirement { key: key.clone(), test: Test::In(Vec::new()) });
            self.note_labels(&Needs { node_terms: vec![vec![terms.collect()]], ..Needs::default() });
            let due = self.market.due;
            self.open_market(None);
            self.market.due = due;
        }
    }

    /// For how many such pods there are idle cards. `None` if that tells nothing.
    pub fn room_for(&mut self, needs: &Arc<Needs>) -> Option<u64> {
        self.has_nodes().then_some(())?;
        let (address, is_settled) = (Arc::as_ptr(needs).addr(), self.dirty.is_empty() && self.dirty_gangs.is_empty());
        if !is_settled || self.market.seen != Some(self.log.0 + self.log.1.len() as u64) {
            self.open_market(None);
        }
        if let Some((_, known)) = self.market.rooms.get(&address) {
            return *known;
        }
        let profile = self.open_market(Some(needs)).filter(|it| it.is_exact);
        let room = profile.and_then(|profile| {
            let on = |(&(class, idle), nodes): (&(usize, u16), &u64)| {
                profile.bites[class].map_or(Some(0), |bite| Some(u64::from(idle.checked_div(bite.whole)?) * nodes))
            };
            self.market.tally.iter().map(on).sum()
        });
        self.market.rooms.insert(address, (needs.clone(), room));
        room
    }

    /// The idle cards that such a pod needs on any node.
    pub(super) fn fewest_cards(&mut self, needs: &Arc<Needs>) -> u16 {
        let profile = self.open_market(Some(needs)).filter(|it| it.is_exact);
        profile.and_then(|it| it.bites.iter().flatten().map(|it| it.whole).min()).unwrap_or(0)
    }

    pub(super) fn bite_on(&mut self, needs: &Arc<Needs>, node: NodeId) -> Option<Bite> {
        self.open_market(Some(needs))?.bites[self.market.stock(node)?.class]
    }

    fn note_labels(&mut self, needs: &Needs) {
        for Requirement { key, .. } in needs.node_terms.iter().flatten().flatten().filter(|it| it.test != Test::Exists)
        {
            if !self.market.classes.labels.contains_key(key) {
                let values = self.sites.iter().filter_map(|it| it.node.as_ref()).map(|it| it.labels.get(key));
                let (mut distinct, mut labels) = (BTreeSet::new(), self.market.classes.labels.clone());
                let divides = values.into_iter().all(|it| (distinct.insert(it), distinct.len()).1 <= MOST_VALUES);
                labels.insert(key.clone(), divides);
                if divides { self.market.start_afresh(labels) } else { self.market.classes.labels = labels }
            }
        }
    }

    fn profile(&mut self, needs: &Arc<Needs>) -> Arc<Profile> {
        let Market { profiles, classes, .. } = &mut self.market;
        if let Some(known) = profiles.get(&Shared(needs.clone())).filter(|it| it.bites.len() == classes.examples.len())
        {
            return known.clone();
        }
        let mut is_exact = true;
        let bites = Vec::from_iter(classes.examples.iter().map(|node| {
            classes.may_run(node, needs).then_some(())?;
            // The kit goes with the last of its nodes, and may be back.
            let kit = self.kits.get_mut(&Arc::as_ptr(&node.hardware).addr());
            let mut spare = kit.is_none().then(|| super::Kit::new(node.hardware.clone()));
            let (bite, is_only) = gauge::bite(node, kit.or(spare.as_mut())?, needs);
            is_exact &= is_only;
            bite
        }));
        if profiles.len() >= 4 * MOST_KINDS {
            profiles.clear();
        }
        let profile = Arc::new(Profile { allowed: bites.iter().map(Option::is_some).collect(), bites, is_exact });
        profiles.insert(Shared(needs.clone()), profile.clone());
        profile
    }

    fn reprice(&mut self) {
        if self.market.demand.values().sum::<f32>() > MEMORY {
            self.market.demand.values_mut().for_each(|pods| *pods /= 2.0);
        }
        let demand = Vec::from_iter(self.market.demand.iter().map(|(needs, pods)| (needs.clone(), *pods)));
        let profiles = Vec::from_iter(demand.iter().map(|(needs, pods)| (self.profile(needs), *pods)));
        let seen = Vec::from_iter(profiles.iter().filter_map(|(profile, pods)| {
            Some(Seen { pods: *pods, bite: *profile.bites.iter().flatten().next()?, allowed: &profile.allowed })
        }));
        let Market { prices, lots, classes, workloads, due, .. } = &mut self.market;
        let next = |most: u64| *workloads + (*workloads / 4).clamp(1, most);
        if *workloads >= due.1 {
            prices.learn_sizes(&seen);
            due.1 = next(SIZES_LAST);
        }
        prices.learn(&seen, classes.examples.len(), lots.iter().map(|(stock, lot)| (&**stock, lot.nodes.len())));
        lots.iter_mut().for_each(|(stock, lot)| lot.worth = prices.worth(stock));
        due.0 = next(PRICES_LAST);
    }
}
