//! The free accelerators of a flavor's nodes, in brief.

use std::collections::BTreeMap;

use super::Cluster;
use crate::{Flavor, Node, Taint, fleet::Nodes};

/// Of the taints that say that a node is not ready, or is on its way out.
const AILING: [&str; 3] =
    ["node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "ToBeDeletedByClusterAutoscaler"];

impl Cluster {
    /// A job may tolerate any other taint.
    pub fn vacancies(&mut self, flavor: &Flavor) -> Vec<Nodes> {
        self.open_market(None);
        let is_ailing = |taint: &Taint| AILING.iter().any(|it| taint.key.starts_with(it));
        let is_own = |node: &Node| {
            flavor.node_labels.iter().all(|(key, it)| node.labels.get(key) == Some(it))
                && !node.taints.iter().any(is_ailing)
        };
        let mut counts = BTreeMap::<_, u32>::new();
        for id in (0..self.sites.len()).filter(|it| self.sites[*it].node.as_ref().is_some_and(&is_own)) {
            let all = u32::from(self.cards_on(id)) * 1000;
            // To the next eighth, so that there are few kinds of node.
            let free = all.saturating_sub(self.allocated_on(id).unsigned_abs()).next_multiple_of(125).min(all);
            *counts.entry((all, free)).or_default() += 1;
        }
        counts.into_iter().map(|((all, free), count)| Nodes { count, all, free }).collect()
    }
}
