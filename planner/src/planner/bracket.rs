//! The order in which the queues of one tree take their turns in a round.
//!
//! Each cohort sends the best of its children's winners up. Without fair sharing that is the workload which borrows from
//! the least far. With it, it is the one whose branch would have the smallest share. A turn changes the standing of its
//! own branch alone, so only that is played again.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use crate::{
    backlog::Place,
    quota::{Book, Forest, Load, NodeId, Share},
};

pub struct Entrant {
    pub node: NodeId,
    pub place: Place,
    pub load: Load,
    pub reach: usize,
}

/// The least wins.
type Standing = (usize, Share, Place);

pub struct Bracket {
    is_fair: bool,
    root: Option<NodeId>,
    entrants: BTreeMap<NodeId, Entrant>,
    /// By cohort: its children that still have entrants.
    heats: BTreeMap<NodeId, BTreeSet<(Standing, NodeId)>>,
}

impl Bracket {
    /// The entrants are of one tree.
    pub fn new(forest: &Forest, is_fair: bool, entrants: Vec<Entrant>) -> Self {
        let nodes = entrants.iter().flat_map(|it| forest.path(it.node));
        let deepest_first = BTreeSet::from_iter(nodes.map(|node| (Reverse(forest.path(node).count()), node)));
        let root = entrants.first().map(|it| forest[it.node].root);
        let entrants = entrants.into_iter().map(|it| (it.node, it)).collect();
        let mut bracket = Self { is_fair, root, entrants, heats: BTreeMap::new() };
        deepest_first.into_iter().for_each(|(_, node)| bracket.send_up(forest, node));
        bracket
    }

    pub fn winner(&self) -> Option<NodeId> {
        self.winner_of(self.root?).map(|it| it.node)
    }

    /// The winner has had its turn.
    pub fn advance(&mut self, forest: &Forest, winner: NodeId) {
        self.entrants.remove(&winner);
        for node in forest.path(winner) {
            forest[node].parent.and_then(|parent| self.heats.get_mut(&parent)?.pop_first());
            self.send_up(forest, node);
        }
    }

    fn winner_of(&self, node: NodeId) -> Option<&Entrant> {
        self.entrants.get(&node).or_else(|| self.winner_of(self.heats.get(&node)?.first()?.1))
    }

    fn send_up(&mut self, forest: &Forest, node: NodeId) {
        let Some((parent, entrant)) = forest[node].parent.zip(self.winner_of(node)) else { return };
        let standing = if self.is_fair {
            let below = forest.path(entrant.node).take_while(|it| *it != node);
            let load = below.fold(entrant.load.clone(), |load, it| forest.passed_up(it, &load));
            let asked = Load::from_iter(load.iter().copied().filter(|it| entrant.load.get(it.0) > Some(0)));
            let share = forest.share(Book::Soon, node, &load).unwrap_or_default();
            (usize::from(!forest.holds(node, &asked)), share, entrant.place)
        } else {
            (entrant.reach, Share::default(), entrant.place)
        };
        self.heats.entry(parent).or_default().insert((standing, node));
    }
}
