//! Which nodes could be emptied, and where gangs that run could go instead.

use std::{collections::BTreeSet, sync::Arc};

use berth_layout::is_accelerator;

use super::{Ask, Book, Cluster, NodeId, Seats, Wish, pack::Taste, trial::Trial};
use crate::{Key, MODEL_LABELS, Packing, Requirement, SeatState, Test, packing::CARD};

impl Cluster {
    /// The nodes that have cards to spare and none that is not a gang's, with those gangs.
    pub fn sparse_nodes(&mut self, most_pods: usize) -> Vec<(NodeId, BTreeSet<Arc<Key>>)> {
        self.open_market(None);
        let of_node = |id: NodeId| {
            let (site, _) = (&self.sites[id], self.market.stock(id).filter(|it| it.is_in_use && it.free() > 0.0)?);
            let seats = || site.seats.iter().filter(|it| it.is_open);
            (seats().count() <= most_pods).then_some(())?;
            let gangs =
                seats().map(|it| it.gang.clone()).collect::<Option<BTreeSet<_>>>().filter(|it| !it.is_empty())?;
            let is_spread =
                |gang: &Arc<Key>| self.gangs[gang].sets.iter().any(|it| it.0.policy.packing == Packing::Spread);
            (!gangs.iter().any(is_spread)).then_some(())?;
            let mut others = site.pods.iter().filter(|pod| seats().all(|it| it.sitter.as_ref() != Some(pod.0)));
            let has_strangers =
                others.any(|(_, it)| !it.claims.is_empty() || it.requests.keys().any(|it| is_accelerator(it)));
            (!has_strangers && site.claims.values().all(|it| it.is_for_one_pod)).then_some((id, gangs))
        };
        (0..self.sites.len()).filter_map(of_node).collect()
    }

    /// In thousandths of a card.
    #[expect(clippy::cast_possible_truncation, reason = "it only orders nodes")]
    pub fn allocated_on(&self, node: NodeId) -> i32 {
        self.market.stock(node).map_or(0, |it| ((f32::from(it.cards) - it.free()) * 1000.0) as i32)
    }

    /// Of its first pod: the cards, in thousandths, and the CPU.
    pub fn size_of(&mut self, gang: &Key) -> Option<(u32, u64)> {
        let (wish, nodes) = self.gangs.get(gang)?.sets.first()?;
        let bite = self.bite_on(&wish.ask.needs.clone(), *nodes.first()?)?;
        Some((u32::from(bite.whole) * u32::from(CARD) + bite.part.map_or(0, |it| it.size.into()), bite.cpu))
    }

    pub fn has_seats_on(&self, node: &str) -> bool {
        self.known(node).is_some_and(|id| self.sites[id].seats.iter().any(|it| it.is_open))
    }

    pub fn cards_on(&self, node: NodeId) -> u16 {
        self.market.stock(node).map_or(0, |it| it.cards)
    }

    /// `None` unless each of its pods has its place.
    pub fn settled_pods(&mut self, gang: &Key) -> Option<usize> {
        let seats = self.seats(gang);
        seats.iter().all(|it| it.state <= SeatState::Clear).then_some(seats.len()).filter(|it| *it > 0)
    }

    /// New nodes for all of a gang, in room that is free while it still runs. They stay taken until [`Self::unsuppose`].
    pub fn suppose_move(&mut self, gang: &Key, closed: &mut BTreeSet<NodeId>, may_open: bool) -> Option<Seats> {
        let own = Vec::from_iter(self.nodes_of(gang).into_iter().filter(|it| !closed.contains(it)));
        let wishes =
            Vec::from_iter(self.gangs.get(gang)?.sets.iter().map(|(wish, nodes)| self.on_like_nodes(wish, nodes)));
        closed.extend(&own);
        let seats = self.place_with(&wishes, Book::Both, closed, if may_open { Taste::Any } else { Taste::InUse }).ok();
        own.iter().for_each(|it| _ = closed.remove(it));
        let mut trial = Trial::new(self, Book::Both, closed);
        wishes.iter().zip(seats.as_ref()?).for_each(|(wish, nodes)| trial.seat(wish, nodes));
        trial.keep();
        seats
    }

    /// In the reverse of the order in which they were supposed.
    pub fn unsuppose(&mut self, seats: &Seats) {
        seats.iter().flatten().for_each(|id| self.unseat(*id));
    }

    /// What its pods only preferred when they started, a move does not give up.
    fn on_like_nodes(&self, wish: &Wish, nodes: &[NodeId]) -> Wish {
        let models = |key: &str| {
            let values = nodes.iter().map(|it| self.sites[*it].node.as_ref()?.labels.get(key).cloned());
            let values = values.collect::<Option<BTreeSet<_>>>().filter(|it| !it.is_empty())?;
            Some(Requirement { key: key.into(), test: Test::In(values.into_iter().collect()) })
        };
        let (mut needs, Ask { company, shared, .. }) = ((*wish.ask.needs).clone(), &*wish.ask);
        needs.node_terms.push(vec![MODEL_LABELS.into_iter().filter_map(models).collect()]);
        // A gang has a seat for each rank, also for those that have ended.
        let count = nodes.len().try_into().unwrap_or(u32::MAX);
        Wish {
            ask: Ask { needs: needs.into(), company: company.insisting().into(), shared: shared.clone() }.into(),
            count,
            ..wish.clone()
        }
    }
}
