//! How many pods of one kind fit in each domain of a tree.

use std::sync::Arc;

use super::{
    Cluster, NodeId, ViewKey,
    tree::{Domain, Tree},
    view::View,
};

/// Of a view, so that a search need not add up every node.
pub struct Sums {
    tree: Arc<Tree>,
    /// By depth, then by domain.
    pods: Vec<Vec<u64>>,
}

impl Cluster {
    /// For a view that has been prepared.
    pub(super) fn sum(&mut self, key: &ViewKey, tree: &Arc<Tree>) {
        let stale =
            self.views.get_mut(key).filter(|it| !it.sums.as_ref().is_some_and(|it| Arc::ptr_eq(&it.tree, tree)));
        stale.into_iter().for_each(|view| view.sums = Some(Sums::new(tree.clone(), view)));
    }
}

impl Sums {
    fn new(tree: Arc<Tree>, view: &View) -> Self {
        let sum = |domain| tree.nodes(domain).iter().map(|it| u64::from(view.count(*it))).sum();
        let pods = (0..=tree.leaf_depth()).map(|depth| tree.domains(depth).map(sum).collect()).collect();
        Self { tree, pods }
    }

    pub fn change(&mut self, node: NodeId, old: u32, new: u32) {
        for Domain { depth, index } in (0..self.pods.len()).filter_map(|depth| self.tree.around(node, depth)) {
            self.pods[depth][index] = self.pods[depth][index] + u64::from(new) - u64::from(old);
        }
    }
}

/// The same for one search, which may rule out some of the nodes.
pub struct Counts<'a> {
    view: &'a View,
    sums: &'a Sums,
    /// Those that have room, as their places in the tree, sorted.
    closed: Vec<usize>,
    /// The most pods that each node may have, where more is asked of it than room.
    most: Option<Box<dyn Fn(NodeId) -> u32 + 'a>>,
}

impl<'a> Counts<'a> {
    /// The view has its sums.
    pub fn new(
        view: &'a View,
        closed: impl Iterator<Item = NodeId>,
        most: Option<Box<dyn Fn(NodeId) -> u32 + 'a>>,
    ) -> Self {
        let sums = view.sums.as_ref().expect("a view is summed before it is counted");
        let mut closed = Vec::from_iter(closed.filter(|it| view.count(*it) > 0).map(|it| sums.tree.place(it)));
        closed.sort_unstable();
        Self { view, sums, closed, most }
    }

    /// With what decides between nodes on which as many fit.
    pub fn on(&self, node: NodeId) -> (u32, u128) {
        let fit = self.view.fit(node).filter(|_| self.closed.binary_search(&self.sums.tree.place(node)).is_err());
        let fit = fit.map(|(idle, count)| (self.most.as_ref().map_or(count, |most| count.min(most(node))), idle.0));
        fit.filter(|it| it.0 > 0).unwrap_or_default()
    }

    pub fn within(&self, domain: Domain) -> u64 {
        let (all, tree) = (self.sums.pods[domain.depth][domain.index], &self.sums.tree);
        if all > 0 && self.most.is_some() {
            return tree.nodes(domain).iter().map(|it| u64::from(self.on(*it).0)).sum();
        }
        let range = tree.range(domain);
        let [first, end] = [range.start, range.end].map(|at| self.closed.partition_point(|it| *it < at));
        all - self.closed[first..end].iter().map(|it| u64::from(self.view.count(tree.order[*it]))).sum::<u64>()
    }

    /// The domains at a depth in `outer` that may have room for so many; or `outer` itself, if that is deeper.
    pub fn likely(&self, outer: Domain, depth: usize, pods: u64) -> Vec<Domain> {
        let has_room = |it: &Domain| self.sums.pods[it.depth][it.index] >= pods;
        (outer.depth..depth).fold(Vec::from_iter(Some(outer).filter(has_room)), |all, _| {
            all.into_iter().flat_map(|it| self.sums.tree.children(it)).filter(has_room).collect()
        })
    }
}
