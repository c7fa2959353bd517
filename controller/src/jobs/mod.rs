//! Queues batch Jobs: each gets a Workload, and runs only while that is admitted.
//!
//! The watches only say which job to look at. Each look reads the job and its Workload afresh, takes the one
//! [`step`] that is due, and leaves the next to the event that this causes.

mod job;
mod perform;
mod slices;
mod step;
mod webhook;
mod workload;

use std::{
    collections::BTreeMap,
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    pin::pin,
    time::Duration,
};

use berth_api::{
    kueue::Workload,
    names::{JOB_UID_LABEL, QUEUE_NAME_LABEL},
};
use berth_planner::Key;
use futures::StreamExt;
pub use job::ELASTIC;
use k8s_openapi::api::batch::v1::Job;
use kube::{Client, ResourceExt, runtime::watcher::Config};
use perform::Performer;
use tokio::sync::oneshot;
pub use webhook::review;

use crate::{
    watch::{Change, watch},
    work_queue::WorkQueue,
};

/// One job, as against a later one with its name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId {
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
    let (listed, is_listed) = oneshot::channel();
    // A job whose Workload Kueue named would be stopped for having none, if it were looked at before that is known.
    let work = async {
        let _ = is_listed.await;
        tokio::join!(
            queues.arrivals.run(1, async |job, ()| performer.submit(&job).await),
            queues
                .changes
                .run(8, async |job, ()| performer.advance(&job, || queues.arrivals.push(job.clone(), ())).await),
        )
    };
    tokio::join!(follow_jobs(&client, queues), follow_workloads(&client, queues, performer, listed), work);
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
            let pods = (
                job::pods_left(job),
                job::has_pods_ready(job, job::pod_count(job)),
                job::is_elastic(job).then(|| job.resource_version()),
            );
            let gist = BuildHasherDefault::<DefaultHasher>::new().hash_one((job.labels(), job.annotations(), pods));
            (job.uid().unwrap_or_default(), job.metadata.generation, gist, job::outcome(job).is_some())
        });
        let before = match seen.clone() {
            Some(seen) => known.insert(key.clone(), seen),
            None => known.remove(&key),
        };
        if let Some(job) =
            job.filter(|job| job::is_suspended(job) && job.uid().as_ref() != before.as_ref().map(|it| &it.0))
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

async fn follow_workloads(client: &Client, queues: &Queues, performer: &Performer, listed: oneshot::Sender<()>) {
    let mut changes = pin!(watch::<Workload>(client, Config::default().labels(JOB_UID_LABEL)));
    let (mut owners, mut listed) = (BTreeMap::new(), Some(listed));
    while let Some(change) = changes.next().await {
        let Change::Object(key, object) = change else {
            listed.take().map(|listed| listed.send(()));
            continue;
        };
        let (before, owner) = (owners.remove(&key), object.as_ref().and_then(workload::owner));
        let mut workloads = performer.workloads();
        if let Some(job) = before
            .as_ref()
            .filter(|job| workloads.get_mut(*job).is_some_and(|all| all.remove(&key.name) && all.is_empty()))
        {
            workloads.remove(job);
        }
        if let Some(job) = owner.clone() {
            workloads.entry(job.clone()).or_default().insert(key.name.clone());
            owners.insert(key, job);
        }
        before.into_iter().chain(owner).for_each(|job| queues.changes.push(job, ()));
    }
}
