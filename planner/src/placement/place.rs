//! Finds a node for every pod of a gang.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use super::{
    Ask, Book, Cluster, NodeId,
    allocator::Rails,
    kit_of,
    pack::{Policy, Taste},
    trial::Trial,
};
use crate::{Packing, Reach, TopologyRequest};

/// The pods of a larger set are not weighed one by one.
pub(super) const MOST_WEIGHED: u32 = 256;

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
    pub(super) fn is_scattered(&self) -> bool {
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

    pub(super) fn rails_on(&mut self, id: NodeId, ask: &Ask, within: Rails) -> Option<Rails> {
        let site = &self.sites[id];
        let mut solving = kit_of(&mut self.kits, site)?.solve(site.node.as_ref()?, &ask.needs.wants);
        Some(solving.pick(&site.rooms[Book::Soon as usize].devices, 0, within)?.rails)
    }
}
