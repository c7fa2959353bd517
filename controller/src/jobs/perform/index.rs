//! Which Workloads each job has.

use std::collections::{BTreeMap, BTreeSet};

use berth_planner::Key;

use crate::jobs::{JobId, gated::GROUP};

#[derive(Default)]
pub struct Index {
    /// By the Workload: its job, and for a group of pods the UID of their parent.
    owners: BTreeMap<Key, (JobId, Option<String>)>,
    names: BTreeMap<JobId, BTreeSet<String>>,
    groups: BTreeSet<(String, Key)>,
}

impl Index {
    /// Returns the job that it had.
    pub fn set(&mut self, workload: Key, owner: Option<JobId>, parent: Option<String>) -> Option<JobId> {
        let before = self.owners.remove(&workload);
        if let Some((job, parent)) = &before {
            if self.names.get_mut(job).is_some_and(|all| all.remove(&workload.name) && all.is_empty()) {
                self.names.remove(job);
            }
            parent.clone().map(|uid| self.groups.remove(&(uid, workload.clone())));
        }
        if let Some(job) = owner {
            let parent = parent.filter(|_| job.kind == GROUP);
            self.names.entry(job.clone()).or_default().insert(workload.name.clone());
            self.groups.extend(parent.clone().map(|uid| (uid, workload.clone())));
            self.owners.insert(workload, (job, parent));
        }
        before.map(|it| it.0)
    }

    pub fn names(&self, job: &JobId) -> Option<BTreeSet<String>> {
        self.names.get(job).cloned()
    }

    pub fn of_kind(&self, kind: &str) -> Vec<JobId> {
        self.names.keys().filter(|it| it.kind == kind).cloned().collect()
    }

    pub fn groups_of(&self, parent: &str) -> Vec<JobId> {
        let all = self.groups.range((parent.to_owned(), Key::new("", ""))..).take_while(|it| it.0 == parent);
        all.map(|(_, workload)| self.owners[workload].0.clone()).collect()
    }
}
