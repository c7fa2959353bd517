//! One search for the nodes of a group of pod sets: domain by domain, the tightest first.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    iter,
    sync::Arc,
};

use super::{
    Ask, Book, Cluster, NodeId, SeatState, Seats, ViewKey, Wish,
    allocator::Rails,
    company::Neighbours,
    counts::Counts,
    pack::Taste,
    place::MOST_WEIGHED,
    site::Seat,
    tree::{Domain, Tree, WHOLE},
};
use crate::{Packing, Reach};

/// How many domains of a level, first nodes, or sets of rails are tried, where counting alone cannot tell which will do.
const MOST_DOMAINS: usize = 64;
const MOST_STARTS: usize = 32;
const MOST_RAILS: usize = 4;

/// The seats that it has put on nodes go with it.
pub(super) struct Trial<'a> {
    pub cluster: &'a mut Cluster,
    pub book: Book,
    /// Nodes that it may not use.
    pub closed: &'a BTreeSet<NodeId>,
    pub taste: Taste,
    within: Rails,
    seated: Vec<NodeId>,
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        self.undo(0);
    }
}

impl<'a> Trial<'a> {
    pub fn new(cluster: &'a mut Cluster, book: Book, closed: &'a BTreeSet<NodeId>) -> Self {
        Self { cluster, book, closed, taste: Taste::Any, within: Rails::MAX, seated: Vec::new() }
    }

    pub fn seat(&mut self, wish: &Wish, nodes: &[NodeId]) {
        let takes_parts = !nodes.is_empty() && self.cluster.takes_parts(wish);
        for id in nodes {
            let rails = takes_parts.then(|| self.cluster.card_for(wish, *id)).flatten();
            self.cluster.touch(*id).seats.push(Seat::new(&wish.ask, rails.unwrap_or(0)));
        }
        self.seated.extend(nodes);
    }

    /// Leaves its seats on their nodes.
    pub fn keep(mut self) {
        self.seated.clear();
    }

    fn undo(&mut self, kept: usize) {
        self.seated.drain(kept..).for_each(|id| self.cluster.unseat(id));
    }

    /// The market must be up to date, unless any node will do.
    fn may_use(&self, id: NodeId) -> bool {
        let market = &self.cluster.market;
        !self.closed.contains(&id)
            && (self.taste == Taste::Any || market.stock(id).is_some_and(|it| self.taste.accepts(it, &market.prices)))
    }

    /// Each pod where it costs the least. `None` if the numbers cannot tell.
    fn one_by_one(&mut self, wish: &Wish) -> Option<Option<Vec<NodeId>>> {
        let (kept, mut nodes) = (self.seated.len(), Vec::new());
        let found = (0..wish.count).try_for_each(|index| {
            let node = self.cheapest(wish).ok_or(false)?.ok_or(index == 0)?;
            self.seat(wish, if index + 1 < wish.count { std::slice::from_ref(&node) } else { &[] });
            nodes.push(node);
            Ok(())
        });
        self.undo(kept);
        found.map_or_else(|is_sure: bool| is_sure.then_some(None), |()| Some(Some(nodes)))
    }

    /// For pods that may each go anywhere, and mind no others.
    fn scatter(&mut self, wish: &Wish) -> Option<Vec<NodeId>> {
        let is_weighed = self.book == Book::Both && self.within == Rails::MAX && wish.count <= MOST_WEIGHED;
        let mut nodes = is_weighed.then(|| self.one_by_one(wish)).flatten().unwrap_or_else(|| {
            let key = self.prepare(wish);
            let mut fits = Vec::from_iter(self.cluster.views[&key].fits.iter().filter(|it| self.may_use(it.2)));
            let (wanted, most) = (wish.count as usize, fits.iter().map(|it| it.1).max()?);
            fits.sort_by_key(|it| self.cluster.sites[it.2].node.iter().any(|it| it.is_emptied));
            let nodes = match wish.policy.packing {
                Packing::Spread => {
                    let round = |round| fits.iter().rev().filter(move |it| it.1 > round).map(|it| it.2);
                    Vec::from_iter((0..most).flat_map(round).take(wanted))
                }
                _ => fits.iter().flat_map(|it| iter::repeat_n(it.2, it.1 as usize)).take(wanted).collect(),
            };
            (nodes.len() == wanted).then_some(nodes)
        })?;
        if nodes.len() > 1 {
            let tree = self.cluster.tree(&wish.levels);
            nodes.sort_by_key(|it| tree.place(*it));
        }
        Some(nodes)
    }

    fn prepare(&mut self, wish: &Wish) -> ViewKey {
        if self.taste != Taste::Any {
            self.cluster.open_market(None);
        }
        self.cluster.prepare(&wish.ask.needs, self.within, self.book)
    }

    fn prepare_sums(&mut self, wish: &Wish, tree: &Arc<Tree>) -> ViewKey {
        let key = self.prepare(wish);
        self.cluster.sum(&key, tree);
        key
    }

    pub fn holds(&mut self) -> bool {
        self.cluster.settle();
        let worst = if self.book == Book::Both { SeatState::Clear } else { SeatState::Blocked };
        let mut seats = self.seated.iter().flat_map(|it| &self.cluster.sites[*it].seats);
        self.book == Book::Empty || seats.all(|it| it.gang.is_some() || it.state <= worst)
    }

    /// Pods that take part of a node should have the same rails, for traffic between two rails crosses the spine.
    pub fn on_common_rails(&mut self, group: &[&Wish]) -> Option<Seats> {
        let (seats, ask) = (self.group(group, WHOLE)?, &group[0].ask);
        if self.book == Book::Empty || self.cluster.common_rails(ask, &seats[0]).is_some() {
            return Some(seats);
        }
        let choices = BTreeSet::from_iter(seats[0].iter().filter_map(|it| self.cluster.rails_on(*it, ask, Rails::MAX)));
        let better = choices.into_iter().take(MOST_RAILS).find_map(|rails| {
            self.within = rails;
            self.group(group, WHOLE)
        });
        self.within = Rails::MAX;
        better.or(Some(seats))
    }

    /// In the tightest domain that the first set's request allows.
    pub fn group(&mut self, group: &[&Wish], outer: Domain) -> Option<Seats> {
        let main = group[0];
        if group.len() == 1 && outer == WHOLE && main.is_scattered() && self.cluster.is_loner(&main.ask) {
            return Some(vec![self.scatter(main)?]);
        }
        let key = self.prepare(main);
        if self.cluster.views[&key].total < main.count.into() {
            return None;
        }
        let tree = self.cluster.tree(&main.levels);
        let depths = match &main.topology.reach {
            Reach::Required(level) => tree.depth_of(level)..=tree.depth_of(level),
            Reach::Preferred(level) => 0..=tree.depth_of(level),
            Reach::Unconstrained => 0..=0,
            Reach::Unstated => 0..=tree.leaf_depth(),
        };
        let (layers, pods) = layers(main, &tree);
        depths.rev().find_map(|depth| {
            let key = self.prepare_sums(main, &tree);
            let neighbours = self.neighbours(&main.ask);
            let counts = self.counts(&key, neighbours.as_ref());
            let rank = |it| (tree.room(it, &counts, &layers), counts.on(tree.nodes(it)[0]).1, it.index, it.depth);
            let domains = counts.likely(outer, depth, pods).into_iter().map(rank).filter(|it| it.0 >= pods);
            let mut domains = BinaryHeap::from_iter(domains.map(Reverse));
            drop(counts);
            let mut tries = iter::from_fn(|| Some(domains.pop()?.0)).take(MOST_DOMAINS);
            tries.find_map(|(.., index, depth)| self.members(group, &tree, Domain { depth, index }))
        })
    }

    fn neighbours<'b>(&'b self, ask: &'b Ask) -> Option<Neighbours<'b>> {
        (self.book != Book::Empty && !self.cluster.is_loner(ask)).then(|| self.cluster.neighbours(ask, self.book))
    }

    fn counts<'b>(&'b self, key: &ViewKey, neighbours: Option<&'b Neighbours<'_>>) -> Counts<'b> {
        let most = if neighbours.is_some_and(|it| it.is_shy()) { 1 } else { u32::MAX };
        let most = move |id| if self.may_use(id) && neighbours.is_none_or(|it| it.may_allow(id)) { most } else { 0 };
        let is_choosy = neighbours.is_some() || self.taste != Taste::Any;
        Counts::new(&self.cluster.views[key], self.closed.iter().copied(), is_choosy.then(|| Box::new(most) as _))
    }

    /// A leader may fit only where its workers would otherwise go, so both orders are tried.
    fn members(&mut self, group: &[&Wish], tree: &Arc<Tree>, domain: Domain) -> Option<Seats> {
        if let [only] = group {
            return Some(vec![self.set(only, tree, domain)?]);
        }
        let (kept, forwards) = (self.seated.len(), Vec::from_iter(0..group.len()));
        [forwards.clone(), forwards.into_iter().rev().collect()].into_iter().find_map(|order| {
            let mut seats = vec![Vec::new(); group.len()];
            let is_whole = order.into_iter().try_for_each(|index| {
                let within = std::mem::replace(&mut self.within, Rails::MAX);
                self.within = if index == 0 { within } else { Rails::MAX };
                let nodes = self.set(group[index], tree, domain);
                (self.within, seats[index]) = (within, nodes.clone().unwrap_or_default());
                nodes.map(|nodes| self.seat(group[index], &nodes))
            });
            self.undo(kept);
            is_whole.map(|()| seats)
        })
    }

    fn set(&mut self, wish: &Wish, tree: &Arc<Tree>, domain: Domain) -> Option<Vec<NodeId>> {
        let key = self.prepare_sums(wish, tree);
        let (neighbours, (layers, pods)) = (self.neighbours(&wish.ask), layers(wish, tree));
        let counts = self.counts(&key, neighbours.as_ref());
        (tree.room(domain, &counts, &layers) >= pods).then_some(())?;
        let mut nodes = Vec::new();
        tree.fill(domain, pods, &counts, &layers, &mut nodes);
        nodes.sort_by_key(|it| tree.place(*it));
        nodes.truncate(wish.count as usize);
        let Some(start) = &neighbours else { return Some(nodes) };

        let mut others = start.clone();
        let mut tries = Vec::from_iter(nodes.iter().all(|it| others.add(*it)).then_some(nodes));
        // Otherwise one by one. The first pod may settle where the rest must go, so it starts from other nodes in turn.
        let mut open =
            Vec::from_iter(tree.nodes(domain).iter().map(|it| (*it, counts.on(*it).0)).filter(|it| it.1 > 0));
        open.sort_by_key(|it| Reverse(it.1));
        let starts =
            if !layers.is_empty() || !tries.is_empty() && wish.ask.shared.is_empty() { 0 } else { MOST_STARTS };
        for _ in 0..starts {
            let (mut others, mut left, mut nodes) = (start.clone(), open.clone(), Vec::new());
            while let Some(at) = (nodes.len() < wish.count as usize)
                .then(|| left.iter().position(|it| it.1 > 0 && others.add(it.0)))
                .flatten()
            {
                nodes.push(left[at].0);
                left[at].1 -= 1;
            }
            open.retain(|it| !nodes.contains(&it.0));
            nodes.sort_by_key(|it| tree.place(*it));
            let is_stuck = nodes.is_empty();
            tries.extend((nodes.len() == wish.count as usize).then_some(nodes));
            if is_stuck || !tries.is_empty() && wish.ask.shared.is_empty() {
                break;
            }
        }
        drop(counts);
        // Counting leaves out the devices of a claim that they share.
        let kept = self.seated.len();
        tries.into_iter().find(|nodes| {
            self.seat(wish, if wish.ask.shared.is_empty() { &[] } else { nodes });
            let holds = self.holds();
            self.undo(kept);
            holds
        })
    }
}

/// With the number of pods, in whole slices.
pub(super) fn layers(wish: &Wish, tree: &Tree) -> (Vec<(usize, u64)>, u64) {
    let layers = wish.topology.slices.iter().map(|(level, size)| (tree.depth_of(level), u64::from(*size).max(1)));
    let layers = Vec::from_iter(layers);
    let pods = u64::from(wish.count).next_multiple_of(layers.first().map_or(1, |it| it.1));
    (layers, pods)
}
