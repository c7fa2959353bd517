//! Builds the trees from their members' specs.

use std::collections::BTreeMap;

use super::{Forest, Name, Node, NodeId, Slots};
use crate::{Cohort, Flaw, MAX_DEPTH, Slot};

impl Forest {
    /// With nothing used. The queues get the first ids, in order. A cohort that is only named has no quota of its own.
    pub fn new<'a>(
        queues: impl Iterator<Item = (&'a Name, Option<&'a Cohort>)>,
        cohorts: &'a BTreeMap<Name, Cohort>,
        slots: &mut Slots,
    ) -> Self {
        let (mut forest, bare) = (Self::default(), Cohort::default());
        let mut specs = Vec::from_iter(queues.map(|(name, spec)| (name.clone(), spec.unwrap_or(&bare))));
        let queues = specs.len();
        let parents = specs.iter().map(|it| it.1).chain(cohorts.values()).filter_map(|spec| spec.parent.as_deref());
        for name in Vec::from_iter(parents.chain(cohorts.keys().map(|name| &**name))) {
            if !forest.cohorts.contains_key(name) {
                forest.cohorts.insert(name.into(), specs.len());
                specs.push((name.into(), cohorts.get(name).unwrap_or(&bare)));
            }
        }
        let parents = Vec::from_iter(specs.iter().map(|(_, spec)| Some(forest.cohorts[spec.parent.as_deref()?])));
        let mut depths = Vec::new();
        for (id, (name, spec)) in specs.iter().enumerate() {
            let mut node = Node { name: name.clone(), is_queue: id < queues, weight: spec.weight, ..Node::default() };
            match climb(id, queues, &parents, &specs) {
                Ok((root, depth)) => {
                    (node.parent, node.root) = (parents[id], root);
                    depths.push((depth, id));
                }
                // It stands alone, so that no walk up a tree can go round.
                Err(flaw) => (node.flaw, node.root) = (Some(flaw), id),
            }
            for (flavor, resource, quota) in spec.quotas() {
                let slot = slots.id(&Slot { flavor: flavor.clone(), resource: resource.clone() });
                node.cells.entry(slot).or_default().quota = quota.nominal.signed();
            }
            forest.nodes.push(node);
        }
        let mut numbers = BTreeMap::new();
        for slot in slots.all() {
            let next = numbers.len();
            forest.resources.push(*numbers.entry(&slot.resource).or_insert(next));
        }
        depths.sort_unstable_by(|a, b| b.cmp(a));
        depths.into_iter().for_each(|(_, id)| forest.join_parent(id, specs[id].1, slots));
        for id in queues..specs.len() {
            let mut lendable = BTreeMap::new();
            for slot in forest[forest[id].root].cells.keys() {
                *lendable.entry(forest.resources[*slot]).or_default() += forest.potential(id, *slot);
            }
            forest.nodes[id].lendable = lendable;
        }
        forest
    }

    /// Its own children have joined it.
    fn join_parent(&mut self, id: NodeId, spec: &Cohort, slots: &mut Slots) {
        let Some(parent) = self[id].parent else { return };
        for (flavor, resource, quota) in spec.quotas() {
            let slot = slots.id(&Slot { flavor: flavor.clone(), resource: resource.clone() });
            let cell = self.nodes[id].cells.entry(slot).or_default();
            cell.kept = quota.lending_limit.map_or(0, |limit| (cell.quota - limit.signed()).max(0));
            cell.ceiling = quota.borrowing_limit.map(|limit| cell.quota + limit.signed());
        }
        let (cells, height) = (self[id].cells.clone(), self[id].height);
        let parent = &mut self.nodes[parent];
        cells.into_iter().for_each(|(slot, it)| parent.cells.entry(slot).or_default().quota += it.quota - it.kept);
        parent.children.push(id);
        parent.height = parent.height.max(height + 1);
    }
}

/// A node's root and its depth.
fn climb(
    node: NodeId,
    queues: usize,
    parents: &[Option<NodeId>],
    specs: &[(Name, &Cohort)],
) -> Result<(NodeId, usize), Flaw> {
    let (mut path, name) = (Vec::new(), |id: &NodeId| specs[*id].0.to_string());
    let mut next = if node < queues { parents[node] } else { Some(node) };
    while let Some(cohort) = next {
        if let Some(start) = path.iter().position(|it| *it == cohort) {
            let mut cycle = Vec::from_iter(path[start..].iter().map(name));
            let first = (0..cycle.len()).min_by_key(|at| &cycle[*at]).unwrap_or(0);
            cycle.rotate_left(first);
            return Err(Flaw::Cycle(cycle));
        }
        if let Some(fault) = &specs[cohort].1.fault {
            return Err(Flaw::Faulty(name(&cohort), fault.clone()));
        }
        if path.len() > MAX_DEPTH {
            return Err(Flaw::TooDeep(name(&path[0])));
        }
        path.push(cohort);
        next = parents[cohort];
    }
    Ok((path.last().copied().unwrap_or(node), path.len() + usize::from(node < queues)))
}
