//! Finds a node for every pod of a gang.

use std::{cmp::Reverse, collections::BTreeSet, iter, sync::Arc};

use super::{
    Ask, Book, Cluster, NodeId, SeatState, ViewKey,
    allocator::Rails,
    kit_of,
    pack::{Policy, Taste},
    site::Seat,
    tree::{Domain, Tree, WHOLE},
};
use crate::{Packing, Reach, TopologyRequest};

/// How many domains of a level, first nodes, or sets of rails are tried, where counting alone cannot tell which will do.
const MOST_DOMAINS: usize = 64;
const MOST_STARTS: usize = 32;
const MOST_RAILS: usize = 4;
/// The pods of a larger set are not weighed one by one.
const MOST_WEIGHED: u32 = 256;

/// The pods of one set.
#[derive(Clone, PartialEq)]
pub struct Wish {
    pub name: String,
    pub ask: Arc<Ask>,
    pub count: u32,
    pub topology: TopologyRequest,
    pub levels: Arc<[String]>,
    pub policy: Policy,
}

impl Wish {
    /// Whether each pod may go anywhere, without regard to where the others are.
    fn is_scattered(&self) -> bool {
        let TopologyRequest { reach, slices, group, .. } = &self.topology;
        let is_spread = self.policy.packing == Packing::Spread && *reach == Reach::Unstated && group.is_none();
        slices.is_empty() && (self.count == 1 || *reach == Reach::Unconstrained || is_spread)
    }

    fn insisting(&self) -> Self {
        let Ask { needs, company, shared } = &*self.ask;
        Self {
            ask: Ask { needs: needs.clone(), company: company.insisting().into(), shared: shared.clone() }.into(),
            ..self.clone()
        }
    }

    /// Pods that cannot be as far apart as they would like are at least not packed.
    fn spreading(&self) -> Self {
        let packing = if self.ask.company.has_preferences() { Packing::Spread } else { self.policy.packing };
        Self { policy: Policy { packing, ..self.policy }, ..self.clone() }
    }
}

/// By pod set: the node of each pod, in the order of their ranks.
pub type Seats = Vec<Vec<NodeId>>;

/// A search. The seats that it has put on nodes go with it.
pub(super) struct Trial<'a> {
    pub cluster: &'a mut Cluster,
    pub book: Book,
    /// Nodes that it may not use.
    pub closed: &'a BTreeSet<NodeId>,
    pub taste: Taste,
    within: Rails,
    seated: Vec<NodeId>,
}

impl Cluster {
    /// Fails with the index of a wish that found no room.
    pub(super) fn place(&mut self, wishes: &[Wish], book: Book, closed: &BTreeSet<NodeId>) -> Result<Seats, usize> {
        // One pod by itself is weighed against every node.
        let is_weighed =
            matches!(wishes, [only] if only.is_scattered() && only.count <= MOST_WEIGHED && self.is_loner(&only.ask));
        let may_be_choosy =
            book == Book::Both && wishes.iter().all(|it| !matches!(it.topology.reach, Reach::Preferred(_)));
        let has_preferences = wishes.iter().any(|it| it.ask.company.has_preferences());
        let taste = (may_be_choosy && (!is_weighed || has_preferences)).then(|| self.first_taste(wishes)).flatten();
        let choosy = taste.and_then(|taste| self.place_with(wishes, book, closed, taste).ok());
        choosy.map_or_else(|| self.place_with(wishes, book, closed, Taste::Any), Ok)
    }

    pub(super) fn place_with(
        &mut self,
        wishes: &[Wish],
        book: Book,
        closed: &BTreeSet<NodeId>,
        taste: Taste,
    ) -> Result<Seats, usize> {
        if wishes.iter().all(|it| !it.ask.company.has_preferences()) {
            return self.place_as_asked(wishes, book, closed, taste);
        }
        let apart = self.place_as_asked(&Vec::from_iter(wishes.iter().map(Wish::insisting)), book, closed, taste);
        apart.or_else(|_| self.place_as_asked(&Vec::from_iter(wishes.iter().map(Wish::spreading)), book, closed, taste))
    }

    fn place_as_asked(
        &mut self,
        wishes: &[Wish],
        book: Book,
        closed: &BTreeSet<NodeId>,
        taste: Taste,
    ) -> Result<Seats, usize> {
        // Those that need others go after them, and otherwise the hardest to place go first.
        let mut order = Vec::from_iter((0..wishes.len()).filter(|it| wishes[*it].count > 0));
        order.sort_by_key(|it| {
            let Wish { ask, topology, count, .. } = &wishes[*it];
            let devices = ask.needs.wants.requests.iter().filter_map(|it| it.first()).map(|it| it.count.unwrap_or(64));
            let size = (devices.fold(0, u32::saturating_add), ask.needs.requests.get("cpu"), count);
            (!ask.company.attracts.is_empty(), !topology.is_binding(), Reverse(size))
        });
        let (mut trial, mut seats) = (Trial::new(self, book, closed), vec![Vec::new(); wishes.len()]);
        trial.taste = taste;
        while let Some(&first) = order.first() {
            let name = &wishes[first].topology.group;
            let is_with = |it: &mut usize| *it == first || name.is_some() && wishes[*it].topology.group == *name;
            let members = Vec::from_iter(order.extract_if(.., is_with));
            let group = Vec::from_iter(members.iter().map(|it| &wishes[*it]));
            for (index, nodes) in members.iter().zip(trial.on_common_rails(&group).ok_or(first)?) {
                if !order.is_empty() {
                    trial.seat(&wishes[*index], &nodes);
                }
                seats[*index] = nodes;
            }
        }
        Ok(seats)
    }

    /// Whether the seats that are on some of the nodes fit there.
    pub fn would_hold(&mut self, wishes: &[Wish], seats: &Seats, nodes: &BTreeSet<NodeId>) -> bool {
        let closed = BTreeSet::new();
        let mut trial = Trial::new(self, Book::Soon, &closed);
        for (wish, all) in wishes.iter().zip(seats) {
            trial.seat(wish, &Vec::from_iter(all.iter().copied().filter(|it| nodes.contains(it))));
        }
        trial.holds()
    }

    /// Whether all that matters of other pods is the room that they take.
    pub fn are_loners(&self, wishes: &[Wish]) -> bool {
        wishes.iter().all(|it| self.is_loner(&it.ask))
    }

    /// Rails that one pod could take on each of the nodes. 0 if that is no matter, and `None` if there are none.
    pub(super) fn common_rails(&mut self, ask: &Ask, nodes: &[NodeId]) -> Option<Rails> {
        if nodes.iter().all(|it| *it == nodes[0]) || ask.needs.wants.requests.is_empty() {
            return Some(0);
        }
        self.settle();
        let sites = Vec::from_iter(nodes.iter().map(|it| &self.sites[*it]));
        let (mut common, mut seen) = (Rails::MAX, BTreeSet::new());
        for site in &sites {
            let (node, used) = (site.node.as_ref()?, &site.rooms[Book::Soon as usize].devices);
            if seen.insert((Arc::as_ptr(&node.hardware), used)) {
                let Some(usable) = kit_of(&mut self.kits, site)?.solve(node, &ask.needs.wants).usable(used) else {
                    return Some(0);
                };
                common &= usable;
            }
        }
        self.rails_on(nodes[0], ask, common)
    }

    /// Takes off the last seat that is no gang's.
    pub(super) fn unseat(&mut self, id: NodeId) {
        let seats = &mut self.touch(id).seats;
        seats.iter().rposition(|it| it.gang.is_none()).map(|at| seats.remove(at));
    }

    fn rails_on(&mut self, id: NodeId, ask: &Ask, within: Rails) -> Option<Rails> {
        let site = &self.sites[id];
        let mut solving = kit_of(&mut self.kits, site)?.solve(site.node.as_ref()?, &ask.needs.wants);
        Some(solving.pick(&site.rooms[Book::Soon as usize].devices, 0, within)?.rails)
    }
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

    fn holds(&mut self) -> bool {
        self.cluster.settle();
        let worst = if self.book == Book::Both { SeatState::Clear } else { SeatState::Blocked };
        let mut seats = self.seated.iter().flat_map(|it| &self.cluster.sites[*it].seats);
        self.book == Book::Empty || seats.all(|it| it.gang.is_some() || it.state <= worst)
    }

    /// Pods that take part of a node should have the same rails, for traffic between two rails crosses the spine.
    fn on_common_rails(&mut self, group: &[&Wish]) -> Option<Seats> {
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
            let key = self.prepare(main);
            let (view, neighbours) = (&self.cluster.views[&key], self.neighbours(&main.ask));
            let counts = self.counts(view, neighbours.as_ref());
            let rank = |it| (tree.room(it, &counts, &layers), counts(tree.nodes(it)[0]).1, it.index, it.depth);
            let mut domains = Vec::from_iter(tree.inside(outer, depth).map(rank).filter(|it| it.0 >= pods));
            drop(counts);
            domains.sort_unstable();
            let mut tries = domains.into_iter().take(MOST_DOMAINS);
            tries.find_map(|(.., index, depth)| self.members(group, &tree, Domain { depth, index }))
        })
    }

    fn neighbours<'b>(&'b self, ask: &'b Ask) -> Option<super::company::Neighbours<'b>> {
        (self.book != Book::Empty && !self.cluster.is_loner(ask)).then(|| self.cluster.neighbours(ask, self.book))
    }

    fn counts<'b>(
        &'b self,
        view: &'b super::view::View,
        neighbours: Option<&'b super::company::Neighbours<'_>>,
    ) -> impl Fn(NodeId) -> (u32, u128) {
        let most = if neighbours.is_some_and(|it| it.is_shy()) { 1 } else { u32::MAX };
        move |id| {
            let fit = view.fit(id).filter(|_| self.may_use(id) && neighbours.is_none_or(|it| it.may_allow(id)));
            fit.map_or((0, 0), |(idle, count)| (count.min(most), idle.0))
        }
    }

    /// A leader may fit only where its workers would otherwise go, so both orders are tried.
    fn members(&mut self, group: &[&Wish], tree: &Tree, domain: Domain) -> Option<Seats> {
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

    fn set(&mut self, wish: &Wish, tree: &Tree, domain: Domain) -> Option<Vec<NodeId>> {
        let key = self.prepare(wish);
        let (neighbours, (layers, pods)) = (self.neighbours(&wish.ask), layers(wish, tree));
        let counts = self.counts(&self.cluster.views[&key], neighbours.as_ref());
        (tree.room(domain, &counts, &layers) >= pods).then_some(())?;
        let mut nodes = Vec::new();
        tree.fill(domain, pods, &counts, &layers, &mut nodes);
        nodes.sort_by_key(|it| tree.place(*it));
        nodes.truncate(wish.count as usize);
        let Some(start) = &neighbours else { return Some(nodes) };

        let mut others = start.clone();
        let mut tries = Vec::from_iter(nodes.iter().all(|it| others.add(*it)).then_some(nodes));
        // Otherwise one by one. The first pod may settle where the rest must go, so it starts from other nodes in turn.
        let mut open = Vec::from_iter(tree.nodes(domain).iter().map(|it| (*it, counts(*it).0)).filter(|it| it.1 > 0));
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
