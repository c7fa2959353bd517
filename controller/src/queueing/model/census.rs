//! The whole cluster in a few figures, for the dashboard's history.

use std::collections::BTreeSet;

use berth_planner::Fill;

use super::Model;

pub struct Census {
    pub fill: Fill,
    /// The cards whose load is known, and the sum of those loads in cards.
    pub measured: usize,
    pub busy: f64,
    /// The workloads that wait for a ClusterQueue.
    pub waiting: usize,
}

impl Model {
    /// Only the model that decides knows the nodes.
    pub fn census(&mut self) -> Census {
        let holders = self.usage.holders(crate::clock::now());
        let loads = Vec::from_iter(holders.filter_map(|(node, it)| Some(((node, &it.gpu), it.utilization?))));
        let queues = self.cluster_queues.keys().filter_map(|name| self.planner.cluster_queue(name));
        Census {
            measured: BTreeSet::from_iter(loads.iter().map(|it| it.0)).len(),
            busy: loads.iter().fold(0.0, |sum, it| sum + f64::from(it.1) / 100.0),
            waiting: queues.map(|it| it.pending).sum(),
            fill: self.planner.fill(),
        }
    }
}
