//! Tells whether a workload may pass the head of a strict queue.
//!
//! The head has a latest start: the time by which it would fit if every workload ran for as long as it may. Another may
//! pass if the head would still fit then. A head that waits for workloads with no limit has none, and none pass it.

use std::sync::Arc;

use super::{Licence, Seeker, World};
use crate::{
    Key, Time,
    pool::Tenant,
    quota::{Book, Load, NodeId},
};

impl World<'_> {
    /// The gang and the load are the other's, and `ends` is when it would have to.
    pub fn may_pass(&mut self, head: &Seeker<'_>, (gang, load): (&Key, &Load), ends: Time) -> bool {
        let pools = self.forest.queues_under(self.forest[head.node].root).map(|name| &self.pools[name]);
        let tenants = pools.flat_map(|pool| pool.tenants.values().map(|tenant| (pool.node, tenant)));
        let mut ending = Vec::from_iter(tenants.filter_map(|(node, it)| Some((it.ends?, node, it.clone()))));
        ending.sort_by_key(|(ends, ..)| *ends);

        let (head, mut ended, mut passes) = (Seeker { licence: Licence::Supposing, ..head.clone() }, 0, false);
        for together in ending.chunk_by(|a, b| a.0 == b.0) {
            self.suppose(together, -1);
            ended += together.len();
            if self.propose(&head).is_ok() {
                self.terrain.cluster.set_leaving(gang, false);
                self.forest.charge(Book::Soon, head.node, load, 1);
                passes = ends <= together[0].0 || self.propose(&head).is_ok();
                self.forest.charge(Book::Soon, head.node, load, -1);
                break;
            }
        }
        self.suppose(&ending[..ended], 1);
        passes
    }

    fn suppose(&mut self, tenants: &[(Time, NodeId, Arc<Tenant>)], sign: i128) {
        for (_, node, tenant) in tenants {
            [Book::Now, Book::Soon].into_iter().for_each(|book| self.forest.charge(book, *node, &tenant.load, sign));
            self.terrain.cluster.set_leaving(&tenant.gang, sign < 0);
        }
    }
}
