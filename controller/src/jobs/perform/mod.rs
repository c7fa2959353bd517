//! Carries out a job's steps. Each write names the version that was read, so a step on stale facts fails.

mod on_job;
mod on_workload;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Context, Result};
use berth_api::{
    events::{Recorder, Severity},
    kueue::{
        self, GROUP, PodSet, PriorityClassRef, Workload, WorkloadPriorityClass,
        conditions::{
            self, ADMITTED, EVICTED, Editor, FINISHED, PODS_READY, PREEMPTED, QUOTA_RESERVED, REQUEUED,
            WAIT_FOR_RECOVERY, WAIT_FOR_START,
        },
    },
    names::IN_USE_FINALIZER,
    report::{describe, refusal},
};
use k8s_openapi::{
    api::{
        batch::v1::Job,
        core::v1::{Pod, PodTemplateSpec},
        scheduling::v1::PriorityClass,
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams},
    core::NamespaceResourceScope,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    JobId, job, slices,
    step::{self, RESUBMITTED_ANNOTATION, STARTED_ANNOTATION, Step},
    workload,
};
use crate::{clock, flavors, work_queue::Next};

/// Pods are not watched, so their end is polled for.
const POD_POLL: Duration = Duration::from_secs(1);
/// How long a pod is waited for after its grace period. Killing it takes time, but its node may never answer.
const KILL_TIME: Duration = Duration::from_secs(30);

trait Namespaced: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned> Namespaced
    for K
{
}

#[derive(Debug, thiserror::Error)]
#[error("the label {label}: WorkloadPriorityClass {0} does not exist; create it", label = job::PRIORITY_LABEL)]
struct NoPriorityClass(String);

pub struct Performer {
    client: Client,
    recorder: Recorder,
    workloads: Mutex<BTreeMap<JobId, BTreeSet<String>>>,
}

impl Performer {
    pub fn new(client: &Client) -> Self {
        let recorder = Recorder { client: client.clone(), reporter: "berth-controller" };
        Self { client: client.clone(), recorder, workloads: Mutex::default() }
    }

    /// Creates the job's Workload, if that is its next step.
    pub async fn submit(&self, id: &JobId) -> Result<Next> {
        let (job, all) = self.read(id).await?;
        match (slices::next(job.as_ref(), &all), &job) {
            (Some((Step::Submit, ..)), Some(job)) => self.reported(Some(job), self.create(id, job, None).await).await,
            _ => Ok(Next::Done),
        }
    }

    /// Takes the job's next step, except that it leaves creating a Workload to `submit`.
    pub async fn advance(&self, id: &JobId, submit: impl FnOnce()) -> Result<Next> {
        let (job, all) = self.read(id).await?;
        let Some((step, workload, has_pods)) = slices::next(job.as_ref(), &all) else { return Ok(Next::Done) };
        let result = match (step, &job, workload) {
            (Step::Submit, ..) => {
                submit();
                return Ok(Next::Done);
            }
            (step, job, Some(workload))
                if has_pods && step.awaits_pods(job.as_ref()) && !self.pods(id, workload).await?.is_empty() =>
            {
                return Ok(Next::After(POD_POLL));
            }
            (Step::Explain, Some(job), Some(workload)) => {
                if let Some(why) = step::dead_end(workload) {
                    self.tell(job, Severity::Warning, &why.reason, &why.message).await;
                }
                Ok(())
            }
            (Step::Stop(why), Some(job), workload) => self.stop(job, workload, why).await,
            (Step::Start, Some(job), Some(workload)) => self.start(job, workload).await,
            (Step::Restore, Some(job), Some(workload)) => self.restore(job, workload).await,
            (Step::Resubmit, Some(job), Some(workload)) => {
                let spec = workload::new(id, job, None).spec;
                let (sets, seconds) = (spec.pod_sets, spec.maximum_execution_time_seconds);
                let spec =
                    json!({ "queueName": spec.queue_name, "podSets": sets, "maximumExecutionTimeSeconds": seconds });
                let generation = workload.metadata.generation.map(|it| (it + 1).to_string());
                let metadata = json!({ "annotations": { RESUBMITTED_ANNOTATION: generation } });
                self.patch(workload, json!({ "metadata": metadata, "spec": spec })).await
            }
            (Step::Relabel, Some(job), Some(workload)) => self.relabel(job, workload).await,
            (Step::Grow, Some(job), older) => self.create(id, job, older).await,
            (Step::Resize(count), _, Some(workload)) => {
                self.patch(workload, json!({ "spec": { "podSets": workload::resized(workload, count) } })).await
            }
            (Step::Ungate(count), _, Some(workload)) => self.ungate(id, workload, count).await,
            (step, job, Some(workload)) => self.tend(workload, step, job.as_ref()).await,
            _ => Ok(()),
        };
        if let (Ok(()), Some(job), Some(workload), Some((reason, what))) = (&result, &job, workload, step.event())
            && workload.metadata.deletion_timestamp.is_none()
        {
            self.tell(job, Severity::Normal, reason, &format!("Workload {} {what}", workload.name_any())).await;
        }
        self.reported(job.as_ref(), result).await
    }

    /// The watch may not have shown a Workload yet, but then its name follows from what it has shown.
    async fn read(&self, id: &JobId) -> Result<(Option<Job>, Vec<Workload>)> {
        let job = self
            .api::<Job>(&id.key.namespace)
            .get_opt(&id.key.name)
            .await?
            .filter(|job| job.uid().as_ref() == Some(&id.uid));
        let mut names = self.workloads().get(id).cloned().unwrap_or_else(|| [workload::name(id, None)].into());
        let (mut all, is_elastic) = (Vec::<Workload>::new(), job.as_ref().is_some_and(job::is_elastic));
        while let Some(name) = names.pop_first() {
            let is_new = all.iter().all(|it| it.name_any() != name);
            let found = if is_new { self.api::<Workload>(&id.key.namespace).get_opt(&name).await? } else { None };
            names.extend(found.iter().filter(|_| is_elastic).map(|older| workload::name(id, Some(older))));
            all.extend(found);
        }
        Ok((job, all))
    }

    /// The names of each job's Workloads.
    pub fn workloads(&self) -> MutexGuard<'_, BTreeMap<JobId, BTreeSet<String>>> {
        self.workloads.lock().expect("nothing panics while it holds the list")
    }

    /// A conflict is ordinary. Any other failure is put where the job's owner looks.
    async fn reported(&self, job: Option<&Job>, result: Result<()>) -> Result<Next> {
        let Err(error) = result else { return Ok(Next::Done) };
        if refusal(&*error) == Some(409) {
            return Ok(Next::After(Duration::from_millis(20)));
        }
        if let Some(job) = job {
            let reason = if error.is::<NoPriorityClass>() { "WorkloadPriorityClassNotFound" } else { "QueueingFailed" };
            self.tell(job, Severity::Warning, reason, &describe(&*error)).await;
        }
        Err(error)
    }

    /// Those that may still take up room.
    async fn pods(&self, id: &JobId, workload: &Workload) -> Result<Vec<Pod>> {
        let unfinished = ListParams::default()
            .labels(&workload::pod_selector(id, workload))
            .fields("status.phase!=Succeeded,status.phase!=Failed");
        let (mut pods, overdue) =
            (self.api::<Pod>(&id.key.namespace).list(&unfinished).await?.items, Timestamp::now() - KILL_TIME);
        pods.retain(|pod| pod.owner_references().iter().all(|it| it.kind != "Job" || it.uid == id.uid));
        pods.retain(|pod| pod.metadata.deletion_timestamp.as_ref().is_none_or(|end| end.0 > overdue));
        Ok(pods)
    }

    fn api<K: Namespaced>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    async fn patch<K: Namespaced>(&self, object: &K, mut patch: Value) -> Result<()> {
        patch["metadata"]["resourceVersion"] = json!(object.resource_version());
        let api = self.api::<K>(&object.namespace().unwrap_or_default());
        Ok(api.patch_metadata(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)?)
    }

    async fn patch_status<K: Namespaced>(&self, object: &K, status: Value) -> Result<K> {
        let patch = json!({ "metadata": { "resourceVersion": object.resource_version() }, "status": status });
        let api = self.api::<K>(&object.namespace().unwrap_or_default());
        Ok(api.patch_status(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?)
    }

    async fn tell(&self, job: &Job, severity: Severity, reason: &str, note: &str) {
        self.recorder.tell(job.object_ref(&()), severity, reason, note).await;
    }
}

/// A merge patch that makes one map of the other.
fn replacing(old: &BTreeMap<String, String>, new: &BTreeMap<String, String>) -> Value {
    Value::Object(old.keys().chain(new.keys()).map(|key| (key.clone(), json!(new.get(key)))).collect())
}
