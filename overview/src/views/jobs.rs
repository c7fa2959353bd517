//! Every job that a queue knows of.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::{Amount, Kind, Objects, Said, State};

pub const JOBS: [Kind; 2] = [Kind::Workload, Kind::LocalQueue];

#[skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub namespace: String,
    /// As `KIND/NAME`.
    pub name: String,
    pub workload: String,
    pub local_queue: String,
    pub cluster_queue: Option<String>,
    pub priority: i32,
    pub state: State,
    pub since: Timestamp,
    #[serde(flatten)]
    pub why: Option<Said>,
    /// Its place in its ClusterQueue's line, from 1. The API server has that apart, so it is for the caller to add.
    pub position: Option<usize>,
    pub pods: u64,
    pub accelerators: Amount,
    pub requests: BTreeMap<String, Amount>,
    pub flavors: BTreeSet<String>,
    /// The worker that it has been sent to.
    pub cluster: Option<String>,
    pub cost_per_hour: Option<f64>,
    pub created: Timestamp,
}

/// By state, then by priority and age.
pub fn jobs(objects: &Objects) -> Vec<Job> {
    let mut all = Vec::from_iter(objects.workloads.iter().map(|((namespace, name), it)| {
        let local_queue = objects.local_queues.get(&(namespace.clone(), it.local_queue.clone()));
        Job {
            namespace: namespace.clone(),
            name: it.job.clone(),
            workload: name.clone(),
            local_queue: it.local_queue.clone(),
            cluster_queue: it.cluster_queue.clone().or(local_queue.map(|it| it.spec.cluster_queue.clone())),
            priority: it.priority,
            state: it.state,
            since: it.since,
            why: it.why.clone(),
            position: None,
            pods: it.pods(),
            accelerators: it.accelerators(),
            requests: it.requests.clone(),
            flavors: it.flavors.clone(),
            cluster: it.cluster.clone(),
            cost_per_hour: it.cost_per_hour,
            created: it.created,
        }
    }));
    all.sort_by_key(|it| (it.state, Reverse(it.priority), it.created));
    all
}
