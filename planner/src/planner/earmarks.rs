//! Keeps a large gang from being starved: after a while, the nodes that it needs take no later work.

use std::time::Duration;

use super::{Planner, seats::Stir, workloads::Standing};
use crate::{
    Key, Time,
    backlog::{Class, ClassId, Rank},
    quota::Name,
    terrain::Earmark,
};

/// How often the nodes are chosen again.
const INTERVAL: Duration = Duration::from_secs(60);
/// Choosing them looks at every workload, so only so many queues have some at a time.
const MOST_EARMARKS: usize = 16;

/// The first of a queue that waits for others to end.
pub(super) struct Head {
    rank: Rank,
    due: Time,
}

fn is_hungry(class: &Class) -> bool {
    class.menu.iter().flatten().any(|it| it.has_devices || it.has_topology)
        && class.reason.iter().any(|it| it.is_passing())
}

impl Planner {
    /// For a class that has been parked.
    pub(super) fn note_hunger(&mut self, name: &Name, class: ClassId) {
        let pool = &self.pools[name];
        let class = pool.backlog.classes.get(&class).filter(|it| is_hungry(it) && self.terrain.cluster.has_nodes());
        let Some((rank, patience)) = class.and_then(|it| it.members.first().zip(pool.spec.as_ref()?.reserve_after))
        else {
            return;
        };
        if self.heads.get(name).is_none_or(|it| *rank < it.rank) {
            let due = self.now.saturating_add(patience);
            self.heads.insert(name.clone(), Head { rank: rank.clone(), due });
            self.next_earmark = Some(self.next_earmark.map_or(due, |it| it.min(due)));
        }
    }

    /// It holds until the nodes are next chosen.
    pub(super) fn earmark(&mut self, name: Name, mark: Earmark) {
        let due = self.now + INTERVAL;
        self.heads.insert(name.clone(), Head { rank: mark.rank.clone(), due });
        self.next_earmark = Some(self.next_earmark.map_or(due, |it| it.min(due)));
        self.terrain.earmarks.insert(name, mark);
    }

    pub(super) fn review_earmarks(&mut self) {
        let now = self.now;
        if self.next_earmark.take_if(|due| *due <= now).is_none() {
            return;
        }
        let mut due = Vec::from_iter(self.heads.iter().filter(|it| it.1.due <= now).map(|it| (it.1.due, it.0.clone())));
        due.sort();
        for (_, name) in due {
            let Some(head) = (!self.review.is_spent()).then(|| self.heads.remove(&name)).flatten() else { break };
            let old = self.terrain.earmarks.remove(&name);
            let pool = self.pools.get(&name).filter(|it| it.spec.iter().any(|it| it.reserve_after.is_some()));
            let classes = pool.into_iter().flat_map(|it| &it.backlog.classes).filter(|it| is_hungry(it.1));
            match classes.filter_map(|(id, it)| Some((it.members.first()?.clone(), *id))).min() {
                Some((rank, class)) if rank == head.rank => {
                    let has_room = self.terrain.earmarks.len() < MOST_EARMARKS;
                    let mark = has_room.then(|| self.search(&name, class, |world, seeker, _| world.earmark(&seeker)));
                    self.terrain.earmarks.extend(mark.flatten().map(|it| (name.clone(), it)));
                    self.heads.insert(name.clone(), Head { rank, due: now + INTERVAL });
                }
                Some((_, class)) => self.note_hunger(&name, class),
                None => {}
            }
            self.stir(old.as_ref() != self.terrain.earmarks.get(&name), Stir::All);
        }
        self.next_earmark = self.heads.values().map(|it| it.due.max(self.review.rested(now))).min();
        self.grant_allowance();
    }

    /// For a workload that has changed. The next in its queue starts its own wait.
    pub(super) fn release_earmark(&mut self, key: &Key) {
        if !self.workloads.get(key).is_some_and(|it| matches!(it.standing, Standing::Waiting(_))) {
            for (name, _) in Vec::from_iter(self.terrain.earmarks.extract_if(.., |_, it| *it.rank.key == *key)) {
                self.heads.remove(&name);
                self.marks.visit(&name, true);
                self.stir(true, Stir::All);
            }
        }
    }
}
