//! Queues batch Jobs: each gets a Workload, and runs only while that is admitted.
//!
//! The watches only say which job to look at. Each look reads the job and its Workload afresh, takes the one
//! [`step`] that is due, and leaves the next to the event that this causes.

mod perform;
mod step;
mod webhook;
mod workload;

use std::{collections::BTreeMap, fmt, pin::pin, time::Duration};

use berth_api::{
    kueue::Workload,
    names::{JOB_UID_LABEL, QUEUE_NAME_LABEL},
};
use berth_planner::Key;
use futures::StreamExt;
use k8s_openapi::api::batch::v1::Job;
use kube::{Client, ResourceExt, runtime::watcher::Config};
use perform::Performer;
pub use webhook::review;

use crate::{
    watch::{Change, watch},
    work_queue::WorkQueue,
};

/// One job, as against a later one with its name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct JobId {
    key: Key,
    uid: String,
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job {}", self.key)
    }
}

struct Queues {
    /// Jobs that may have no Workload. They are served one at a time, so that Workloads arrive in the jobs' order.
    arrivals: WorkQueue<JobId, ()>,
    changes: WorkQueue<JobId, ()>,
}

pub async fn run(client: Client) {
    let queues = Queues { arrivals: WorkQueue::new(Duration::ZERO), changes: WorkQueue::new(Duration::ZERO) };
    let performer = Performer::new(&client);
    let (queues, performer) = (&queues, &performer);
    tokio::join!(
        follow_jobs(&client, queues),
        follow_workloads(&client, queues),
        queues.arrivals.run(1, async |job, ()| performer.submit(&job).await),
        queues.changes.run(8, async |job, ()| performer.advance(&job, || queues.arrivals.push(job.clone(), ())).await),
    );
}

async fn follow_jobs(client: &Client, queues: &Queues) {
    let mut changes = pin!(watch::<Job>(client, Config::default().labels(QUEUE_NAME_LABEL)));
    let mut known = BTreeMap::new();
    // The first list comes by name, and is put in order of age.
    let mut listed = Some(Vec::new());
    while let Some(change) = changes.next().await {
        let Change::Object(key, job) = change else {
            let mut jobs = listed.take().unwrap_or_default();
            jobs.sort();
            jobs.into_iter().for_each(|(_, job)| queues.arrivals.push(job, ()));
            continue;
        };
        let id = |uid: &String| JobId { key: key.clone(), uid: uid.clone() };
        // Pods change a job's status all the time, in ways that do not matter here. This is all that `step` reads.
        let seen = job.as_ref().map(|job| {
            let queue = job.labels().get(QUEUE_NAME_LABEL).cloned();
            let started = job.annotations().contains_key(step::STARTED_ANNOTATION);
            (job.uid().unwrap_or_default(), job.metadata.generation, queue, started, step::outcome(job).is_some())
        });
        let before = match seen.clone() {
            Some(seen) => known.insert(key.clone(), seen),
            None => known.remove(&key),
        };
        if let Some(job) =
            job.filter(|job| step::is_suspended(job) && job.uid().as_ref() != before.as_ref().map(|it| &it.0))
        {
            let age =
                (job.creation_timestamp(), job.resource_version().and_then(|version| version.parse::<u64>().ok()));
            match (&mut listed, id(&job.uid().unwrap_or_default())) {
                (Some(listed), id) => listed.push((age, id)),
                (None, id) => queues.arrivals.push(id, ()),
            }
        } else if before != seen {
            before.iter().chain(&seen).for_each(|(uid, ..)| queues.changes.push(id(uid), ()));
        }
    }
}

async fn follow_workloads(client: &Client, queues: &Queues) {
    let mut changes = pin!(watch::<Workload>(client, Config::default().labels(JOB_UID_LABEL)));
    let mut owners = BTreeMap::new();
    while let Some(change) = changes.next().await {
        let Change::Object(key, object) = change else { continue };
        let owner = object.as_ref().and_then(workload::owner);
        let before = match owner.clone() {
            Some(owner) => owners.insert(key, owner),
            None => owners.remove(&key),
        };
        before.into_iter().chain(owner).for_each(|job| queues.changes.push(job, ()));
    }
}
