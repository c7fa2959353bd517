//! The watches, which tell whom to look at.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    pin::pin,
    sync::Arc,
};

use berth_api::{
    kueue::Workload,
    names::{JOB_UID_LABEL, QUEUE_NAME_LABEL},
};
use berth_planner::Key;
use futures::{Stream, StreamExt, future};
use k8s_openapi::{
    api::core::v1::Pod,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{ResourceExt, api::DynamicObject, core::PartialObjectMeta, runtime::watcher::Config};
use tokio::sync::watch;

use super::{JobId, Performer, Queues, gated, workload};
use crate::{
    kinds::{Gates, Job, Kind},
    watch::{Change, watch, watch_as},
};

/// What matters of one version of an object.
struct Sight {
    id: JobId,
    /// A hash of all that its next step depends on.
    gist: u64,
    /// Its place among those that arrive, if it is held.
    age: Option<(Option<Time>, Option<u64>)>,
}

impl Sight {
    fn new(id: JobId, meta: &ObjectMeta, is_held: bool, rest: impl Hash) -> Self {
        let all = (&meta.labels, &meta.annotations, meta.generation, meta.deletion_timestamp.is_some(), rest);
        let version = meta.resource_version.as_ref().and_then(|it| it.parse().ok());
        let age = is_held.then(|| (meta.creation_timestamp.clone(), version));
        Self { id, gist: BuildHasherDefault::<DefaultHasher>::new().hash_one(all), age }
    }
}

/// Each kind that is defined by a CRD is watched while that exists.
pub async fn kinds(queues: &Queues, performer: &Performer) {
    let (sender, installed) = watch::channel(std::collections::BTreeSet::new());
    let follow_crds = async {
        let mut changes =
            pin!(watch::<PartialObjectMeta<CustomResourceDefinition>>(&performer.client, Config::default()));
        while let Some(change) = changes.next().await {
            if let Change::Object(key, crd) = change {
                sender.send_if_modified(|all| if crd.is_some() { all.insert(key.name) } else { all.remove(&key.name) });
            }
        }
    };
    let follow_kind = async |kind: &Arc<Kind>| {
        let (crd, mut installed) = (kind.crd(), installed.clone());
        let mut becomes =
            async |wanted| _ = installed.wait_for(|all| crd.iter().all(|it| all.contains(it)) == wanted).await;
        loop {
            becomes(true).await;
            tokio::select! {
                () = jobs(kind, queues, performer) => {}
                () = becomes(false) => {}
            }
            // The watch may have ended before it showed them go.
            performer.index().of_kind(&kind.name).into_iter().for_each(|id| queues.changes.push(id, ()));
        }
    };
    let watched =
        performer.config.kinds.queued().iter().filter(|it| !matches!(it.gates, Some(Gates::Own | Gates::EachPod)));
    tokio::join!(follow_crds, future::join_all(watched.map(follow_kind)));
}

async fn jobs(kind: &Arc<Kind>, queues: &Queues, performer: &Performer) {
    let changes =
        watch_as::<DynamicObject>(&performer.client, kind.resource(), Config::default().labels(QUEUE_NAME_LABEL));
    if kind.gates.is_some() {
        let mut changes = pin!(changes);
        while let Some(change) = changes.next().await {
            if let Change::Object(_, Some(parent)) = change {
                let groups = performer.index().groups_of(&parent.uid().unwrap_or_default());
                groups.into_iter().for_each(|id| queues.changes.push(id, ()));
            }
        }
        return;
    }
    let see = |key: &Key, object| {
        let job = Job::new(&performer.config.kinds, kind, object);
        let id = JobId { kind: kind.name.clone(), key: key.clone(), uid: job.uid().unwrap_or_default() };
        // Pods change a job's status all the time, mostly in ways that do not matter here.
        let left = Vec::from_iter(job.sets().iter().map(|set| set.left));
        let is_ready = job.has_pods_ready(job.sets().iter().map(|set| i64::from(set.count)).sum());
        let version = (job.is_elastic() || job.sets.is_err()).then(|| job.resource_version());
        Sight::new(id, &job.metadata, job.is_suspended(), (left, is_ready, job.outcome(), version))
    };
    route(changes, see, queues).await;
}

pub async fn pods(queues: &Queues, performer: &Performer) {
    let see = |_: &Key, pod: Pod| {
        let (id, phase) = (gated::id(&pod), pod.status.as_ref().map(|it| &it.phase));
        let is_held = gated::is_gated(&pod) && id.kind != gated::GROUP;
        Sight::new(id, &pod.metadata, is_held, (phase, gated::is_gated(&pod), gated::is_ready(&pod), pod.uid()))
    };
    route(watch::<Pod>(&performer.client, Config::default().labels(gated::SELECTOR)), see, queues).await;
}

async fn route<K>(changes: impl Stream<Item = Change<K>>, see: impl Fn(&Key, K) -> Sight, queues: &Queues) {
    let (mut changes, mut known) = (pin!(changes), BTreeMap::<Key, (JobId, u64)>::new());
    // The first list comes by name, and is put in order of age.
    let mut listed = Some(Vec::new());
    while let Some(change) = changes.next().await {
        let Change::Object(key, object) = change else {
            let mut jobs = listed.take().unwrap_or_default();
            jobs.sort();
            jobs.into_iter().for_each(|(_, job)| queues.arrivals.push(job, ()));
            continue;
        };
        let (before, sight) = (known.remove(&key), object.map(|it| see(&key, it)));
        let (age, after) = sight.map(|it| (it.age, (it.id, it.gist))).unzip();
        let is_new = before.as_ref().map(|it| &it.0) != after.as_ref().map(|it| &it.0);
        before.iter().filter(|_| is_new).for_each(|it| queues.changes.push(it.0.clone(), ()));
        let Some((id, gist)) = after else { continue };
        match (age.flatten().filter(|_| is_new), &mut listed) {
            (Some(age), Some(listed)) => listed.push((age, id.clone())),
            (Some(_), None) => queues.arrivals.push(id.clone(), ()),
            (None, _) if is_new || before.is_some_and(|it| it.1 != gist) => queues.changes.push(id.clone(), ()),
            (None, _) => {}
        }
        known.insert(key, (id, gist));
    }
}

pub fn workload(queues: &Queues, performer: &Performer, key: &Key, object: Option<&Workload>) {
    let owner = object.and_then(|it| workload::owner(it, &performer.config.kinds));
    let parent = object.and_then(|it| it.labels().get(JOB_UID_LABEL).cloned());
    let before = performer.index().set(key.clone(), owner.clone(), parent);
    before.into_iter().chain(owner).for_each(|job| queues.changes.push(job, ()));
}
