//! The nodes in the order of a topology.

use std::{cmp::Reverse, ops::Range};

use super::{NodeId, counts::Counts, site::Site};

/// Depth 0 is the whole cluster, then come the topology's levels, and last the nodes.
#[derive(Clone, Copy, PartialEq)]
pub struct Domain {
    pub depth: usize,
    pub index: usize,
}

pub const WHOLE: Domain = Domain { depth: 0, index: 0 };

pub struct Tree {
    pub levels: Vec<String>,
    pub order: Vec<NodeId>,
    /// By node: its place in that.
    places: Vec<usize>,
    /// By depth: where each domain starts in the order, and where its children start among theirs. One more closes each.
    starts: Vec<Vec<(usize, usize)>>,
}

/// The depth and the size of each layer of slices.
pub type Layers = [(usize, u64)];

impl Tree {
    pub fn new(levels: &[String], sites: &[Site]) -> Self {
        let path = |id: NodeId| {
            let labels = &sites[id].node.as_ref()?.labels;
            let values = levels.iter().map(|it| labels.get(it).map_or("", |it| it));
            Some((Vec::from_iter(values.chain([&*sites[id].name])), id))
        };
        let mut paths = Vec::from_iter((0..sites.len()).filter_map(path));
        paths.sort_unstable();
        let (mut starts, mut places) = (vec![Vec::new(); levels.len() + 2], vec![usize::MAX; sites.len()]);
        let mut open = |from: usize, at: usize| {
            for depth in from..starts.len() {
                let children = starts.get(depth + 1).map_or(0, Vec::len);
                starts[depth].push((at, children));
            }
        };
        for (at, (path, id)) in paths.iter().enumerate() {
            let shared = at.checked_sub(1).map(|it| paths[it].0.iter().zip(path).take_while(|(a, b)| a == b).count());
            open(shared.map_or(0, |it| it + 1), at);
            places[*id] = at;
        }
        open(0, paths.len());
        Self { levels: levels.into(), order: paths.into_iter().map(|it| it.1).collect(), places, starts }
    }

    pub fn leaf_depth(&self) -> usize {
        self.levels.len() + 1
    }

    pub fn depth_of(&self, level: &str) -> usize {
        self.levels.iter().position(|it| it == level).map_or(0, |it| it + 1)
    }

    pub fn place(&self, node: NodeId) -> usize {
        self.places.get(node).copied().unwrap_or(usize::MAX)
    }

    pub fn domains(&self, depth: usize) -> impl Iterator<Item = Domain> + use<> {
        (0..self.starts[depth].len() - 1).map(move |index| Domain { depth, index })
    }

    pub fn range(&self, Domain { depth, index }: Domain) -> Range<usize> {
        self.starts[depth][index].0..self.starts[depth][index + 1].0
    }

    pub fn nodes(&self, domain: Domain) -> &[NodeId] {
        &self.order[self.range(domain)]
    }

    /// `None` for a node that has gone.
    pub fn around(&self, node: NodeId, depth: usize) -> Option<Domain> {
        let place = Some(self.place(node)).filter(|it| *it != usize::MAX)?;
        Some(Domain { depth, index: self.starts[depth].partition_point(|it| it.0 <= place) - 1 })
    }

    pub fn children(&self, Domain { depth, index }: Domain) -> impl Iterator<Item = Domain> + use<> {
        let starts = &self.starts[depth];
        (starts[index].1..starts[index + 1].1).map(move |index| Domain { depth: depth + 1, index })
    }

    /// How many pods fit in it, in whole slices.
    pub fn room(&self, domain: Domain, counts: &Counts<'_>, layers: &Layers) -> u64 {
        let sum = match layers.iter().any(|it| it.0 > domain.depth) {
            true => self.children(domain).map(|it| self.room(it, counts, layers)).sum(),
            false => counts.within(domain),
        };
        layers.iter().filter(|it| it.0 == domain.depth).fold(sum, |sum, (_, size)| sum - sum % size)
    }

    /// Puts the pods in as few of its children as it can, and the last of them where they fit most tightly.
    pub fn fill(&self, domain: Domain, mut pods: u64, counts: &Counts<'_>, layers: &Layers, out: &mut Vec<NodeId>) {
        if domain.depth == self.leaf_depth() {
            return out.extend((0..pods).map(|_| self.nodes(domain)[0]));
        }
        let rank = |it: Domain| (Reverse(self.room(it, counts, layers)), counts.on(self.nodes(it)[0]).1, it.index);
        let mut children =
            Vec::from_iter(counts.likely(domain, domain.depth + 1, 1).into_iter().map(rank).filter(|it| it.0.0 > 0));
        children.sort_unstable();
        for at in 0..children.len() {
            let holds_all = children[at..].iter().take_while(|it| it.0.0 >= pods).min_by_key(|it| it.0.0);
            let &(Reverse(room), _, index) = holds_all.unwrap_or(&children[at]);
            self.fill(Domain { depth: domain.depth + 1, index }, room.min(pods), counts, layers, out);
            pods -= room.min(pods);
            if pods == 0 {
                return;
            }
        }
    }
}
