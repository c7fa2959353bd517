//! Finds a node for every pod of a gang.

use std::{cmp::Reverse, collections::BTreeSet, iter, sync::Arc};

use super::{
    Ask, Book, Cluster, NodeId, SeatState,
    allocator::Rails,
    kit_of,
    site::Seat,
    tree::{Domain, Tree, WHOLE},
};
use crate::{Reach, TopologyRequest};

/// How many domains of a level, first nodes, or sets of rails are tried, where counting alone cannot tell which will do.
const MOST_DOMAINS: usize = 64;
const MOST_STARTS: usize = 32;
const MOST_RAILS: usize = 4;

/// The pods of one set.
#[derive(Clone, PartialEq)]
pub struct Wish {
    pub name: String,
    pub ask: Arc<Ask>,
    pub count: u32,
    pub topology: TopologyRequest,
    pub levels: Arc<[String]>,
}

/// By pod set: the node of each pod, in the order of their ranks.
pub type Seats = Vec<Vec<NodeId>>;

/// A search. The seats that it has put on nodes go with it.
pub(super) struct Trial<'a> {
    pub cluster: &'a mut Cluster,
    pub book: Book,
    /// Nodes that it may not use.
    pub closed: &'a BTreeSet<NodeId>,
    within: Rails,
    seated: Vec<NodeId>,
}

impl Cluster {
    /// Fails with the index of a wish that found no room.
    pub(super) fn place(&mut self, wishes: &[Wish], book: Book, closed: &BTreeSet<NodeId>) -> Result<Seats, usize> {
        // Those that need others go after them, and otherwise the hardest to place go first.
        let mut order = Vec::from_iter((0..wishes.len()).filter(|it| wishes[*it].count > 0));
        order.sort_by_key(|it| {
            let Wish { ask, topology, count, .. } = &wishes[*it];
            let devices = ask.needs.wants.requests.iter().filter_map(|it| it.first()).map(|it| it.count.unwrap_or(64));
            let size = (devices.fold(0, u32::saturating_add), ask.needs.requests.get("cpu"), count);
            (!ask.company.attracts.is_empty(), !topology.is_binding(), Reverse(size))
        });
        let (mut trial, mut seats) = (Trial::new(self, book, closed), vec![Vec::new(); wishes.len()]);
        while let Some(&first) = order.first() {
            let name = &wishes[first].topology.group;
            let is_with = |it: &mut usize| *it == first || name.is_some() && wishes[*it].topology.group == *name;
            let members = Vec::from_iter(order.extract_if(.., is_with));
            let group = Vec::from_iter(members.iter().map(|it| &wishes[*it]));
            for (index, nodes) in members.iter().zip(trial.on_common_rails(&group).ok_or(first)?) {
                if !order.is_empty() {
                    trial.seat(&wishes[*index].ask, &nodes);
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
            trial.seat(&wish.ask, &Vec::from_iter(all.iter().copied().filter(|it| nodes.contains(it))));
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
        Self { cluster, book, closed, within: Rails::MAX, seated: Vec::new() }
    }

    pub fn seat(&mut self, ask: &Arc<Ask>, nodes: &[NodeId]) {
        nodes.iter().for_each(|id| self.cluster.touch(*id).seats.push(Seat::new(ask, 0)));
        self.seated.extend(nodes);
    }

    fn undo(&mut self, kept: usize) {
        for id in self.seated.drain(kept..) {
            let seats = &mut self.cluster.touch(id).seats;
            seats.iter().rposition(|it| it.gang.is_none()).map(|at| seats.remove(at));
        }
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
        let key = self.cluster.prepare(&main.ask.needs, self.within, self.book);
        if self.cluster.views[&key].total < main.count.into() {
            return None;
        }
        let is_scattered = main.count == 1 || main.topology.reach == Reach::Unconstrained;
        if is_scattered
            && group.len() == 1
            && outer == WHOLE
            && main.topology.slices.is_empty()
            && self.cluster.is_loner(&main.ask)
        {
            let fits = self.cluster.views[&key].fits.iter().filter(|it| !self.closed.contains(&it.2));
            let places = fits.flat_map(|&(_, count, id)| iter::repeat_n(id, count as usize));
            let mut nodes = Vec::from_iter(places.take(main.count as usize));
            if nodes.len() > 1 {
                let tree = self.cluster.tree(&main.levels);
                nodes.sort_by_key(|it| tree.place(*it));
            }
            return (nodes.len() == main.count as usize).then(|| vec![nodes]);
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
            let key = self.cluster.prepare(&main.ask.needs, self.within, self.book);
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
            let fit =
                view.fit(id).filter(|_| !self.closed.contains(&id) && neighbours.is_none_or(|it| it.may_allow(id)));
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
                nodes.map(|nodes| self.seat(&group[index].ask, &nodes))
            });
            self.undo(kept);
            is_whole.map(|()| seats)
        })
    }

    fn set(&mut self, wish: &Wish, tree: &Tree, domain: Domain) -> Option<Vec<NodeId>> {
        let key = self.cluster.prepare(&wish.ask.needs, self.within, self.book);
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
            self.seat(&wish.ask, if wish.ask.shared.is_empty() { &[] } else { nodes });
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
