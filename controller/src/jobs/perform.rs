//! Carries out a job's steps. Each write names the version that was read, so a step on stale facts fails.

use std::{collections::BTreeSet, fmt::Debug, time::Duration};

use anyhow::{Context, Result};
use berth_api::{
    events::{Recorder, Severity},
    kueue::{
        PriorityClassRef, ResourceFlavor, Workload,
        conditions::{ADMITTED, Editor, FINISHED, QUOTA_RESERVED},
    },
    names::IN_USE_FINALIZER,
    report::{describe, refusal},
};
use k8s_openapi::{
    api::{
        batch::v1::Job,
        core::v1::{Pod, PodSpec},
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
    JobId,
    step::{self, STARTED_ANNOTATION, Step},
    workload,
};
use crate::work_queue::Next;

/// Pods are not watched, so their end is polled for.
const POD_POLL: Duration = Duration::from_secs(1);
/// How long a pod is waited for after its grace period. Killing it takes time, but its node may never answer.
const KILL_TIME: Duration = Duration::from_secs(30);

trait Namespaced: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned> Namespaced
    for K
{
}

pub struct Performer {
    client: Client,
    recorder: Recorder,
}

impl Performer {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), recorder: Recorder { client: client.clone(), reporter: "berth-controller" } }
    }

    /// Creates the job's Workload, if that is its next step.
    pub async fn submit(&self, id: &JobId) -> Result<Next> {
        let (job, workload) = self.read(id).await?;
        match (step::next(job.as_ref(), workload.as_ref()), job) {
            (Some(Step::Submit), Some(job)) => self.reported(Some(&job), self.create(id, &job).await).await,
            _ => Ok(Next::Done),
        }
    }

    /// Takes the job's next step, except that it leaves creating a Workload to `submit`.
    pub async fn advance(&self, id: &JobId, submit: impl FnOnce()) -> Result<Next> {
        let (job, workload) = self.read(id).await?;
        let result = match (step::next(job.as_ref(), workload.as_ref()), &job, &workload) {
            (Some(Step::Submit), ..) => {
                submit();
                return Ok(Next::Done);
            }
            (Some(step), job, Some(workload))
                if step.awaits_pods(job.as_ref()) && self.has_pods(id, workload).await? =>
            {
                return Ok(Next::After(POD_POLL));
            }
            (Some(Step::Explain), Some(job), Some(workload)) => {
                if let Some(why) = step::dead_end(workload) {
                    self.tell(job, Severity::Warning, &why.reason, &why.message).await;
                }
                Ok(())
            }
            (Some(Step::Stop(why)), Some(job), _) => self.stop(job, why).await,
            (Some(Step::Start), Some(job), Some(workload)) => self.start(job, workload).await,
            (Some(Step::Restore), Some(job), Some(workload)) => self.restore(job, workload).await,
            (Some(Step::Resubmit), Some(job), Some(workload)) => {
                let spec = json!({ "queueName": workload::queue_name(job), "podSets": workload::pod_sets(job) });
                self.patch(workload, json!({ "spec": spec })).await
            }
            (Some(Step::Release), _, Some(workload)) => self.release(workload).await,
            (Some(Step::Finish { succeeded }), _, Some(workload)) => self.finish(workload, succeeded).await,
            (Some(Step::Discard), _, Some(workload)) => self.discard(workload).await,
            (Some(Step::LetGo), _, Some(workload)) => self.let_go(workload).await,
            _ => Ok(()),
        };
        self.reported(job.as_ref(), result).await
    }

    async fn read(&self, id: &JobId) -> Result<(Option<Job>, Option<Workload>)> {
        let job = self.api::<Job>(&id.key.namespace).get_opt(&id.key.name).await?;
        let workload = self.api(&id.key.namespace).get_opt(&workload::name(id)).await?;
        Ok((job.filter(|job| job.uid().as_ref() == Some(&id.uid)), workload))
    }

    /// A conflict is ordinary. Any other failure is put where the job's owner looks.
    async fn reported(&self, job: Option<&Job>, result: Result<()>) -> Result<Next> {
        let Err(error) = result else { return Ok(Next::Done) };
        if refusal(&*error) == Some(409) {
            return Ok(Next::After(Duration::from_millis(20)));
        }
        if let Some(job) = job {
            self.tell(job, Severity::Warning, "QueueingFailed", &describe(&*error)).await;
        }
        Err(error)
    }

    async fn create(&self, id: &JobId, job: &Job) -> Result<()> {
        let mut workload = workload::new(id, job);
        if let Some(name) = pod_spec(job).priority_class_name {
            let class = Api::<PriorityClass>::all(self.client.clone()).get_opt(&name).await?;
            let class =
                class.with_context(|| format!("priorityClassName: PriorityClass {name} does not exist; create it"))?;
            workload.spec.priority = class.value;
            let (group, kind) = (PriorityClass::group(&()).into(), PriorityClass::kind(&()).into());
            workload.spec.priority_class_ref = Some(PriorityClassRef { group, kind, name });
        }
        self.api(&id.key.namespace).create(&PostParams::default(), &workload).await.context("creating the Workload")?;
        self.tell(job, Severity::Normal, "CreatedWorkload", &format!("Queued as Workload {}", workload.name_any()))
            .await;
        Ok(())
    }

    async fn start(&self, job: &Job, workload: &Workload) -> Result<()> {
        let admission =
            workload.status.as_ref().and_then(|status| status.admission.as_ref()).context("no admission")?;
        let mut pod = pod_spec(job);
        let flavors: BTreeSet<_> = admission.pod_set_assignments.iter().flat_map(|set| set.flavors.values()).collect();
        for name in flavors {
            let flavor = Api::<ResourceFlavor>::all(self.client.clone()).get_opt(name).await?;
            let flavor =
                flavor.with_context(|| format!("ResourceFlavor {name} was deleted after admission; create it"))?;
            pod.node_selector.get_or_insert_default().extend(flavor.spec.node_labels);
            let tolerations = pod.tolerations.get_or_insert_default();
            let new: Vec<_> = flavor.spec.tolerations.into_iter().filter(|it| !tolerations.contains(it)).collect();
            tolerations.extend(new);
        }
        self.steer(job, &pod, true).await.context("starting the job")?;
        self.tell(job, Severity::Normal, "Started", &format!("Admitted by ClusterQueue {}", admission.cluster_queue))
            .await;
        Ok(())
    }

    async fn stop(&self, job: &Job, why: &str) -> Result<()> {
        self.patch(job, json!({ "spec": { "suspend": true } })).await.context("suspending the job")?;
        self.tell(job, Severity::Normal, "Stopped", &format!("Suspended because {why}")).await;
        Ok(())
    }

    async fn restore(&self, job: &Job, workload: &Workload) -> Result<()> {
        let submitted = workload.spec.pod_sets.first().and_then(|set| set.pod_template().ok()?.spec);
        self.steer(job, &submitted.unwrap_or_else(|| pod_spec(job)), false)
            .await
            .context("restoring the job's template")
    }

    /// Gives a suspended job the node selector and tolerations of `pod`, and starts it or not.
    async fn steer(&self, job: &Job, pod: &PodSpec, start: bool) -> Result<()> {
        // Kubernetes lets these change only in a job that has not started.
        let mut job = job.clone();
        if job.status.as_ref().is_some_and(|status| status.start_time.is_some()) {
            job = self.patch_status(&job, json!({ "startTime": null })).await?;
        }
        let mut selector = json!(pod.node_selector.clone().unwrap_or_default());
        for key in pod_spec(&job).node_selector.unwrap_or_default().keys() {
            selector[key] = selector[key].take();
        }
        let template = json!({ "spec": { "nodeSelector": selector, "tolerations": pod.tolerations } });
        let metadata = json!({ "annotations": { STARTED_ANNOTATION: start.then_some("true") } });
        self.patch(&job, json!({ "metadata": metadata, "spec": { "suspend": !start, "template": template } })).await
    }

    async fn release(&self, workload: &Workload) -> Result<()> {
        let mut conditions = workload.status.clone().unwrap_or_default().conditions;
        let mut editor = Editor::new(&mut conditions, workload.metadata.generation);
        editor.set(QUOTA_RESERVED, false, "Pending", "The job has stopped");
        editor.set(ADMITTED, false, "NoReservation", "The workload holds no quota");
        self.patch_status(workload, json!({ "admission": null, "conditions": conditions })).await.map(drop)
    }

    async fn finish(&self, workload: &Workload, succeeded: bool) -> Result<()> {
        let mut conditions = workload.status.clone().unwrap_or_default().conditions;
        let reason = if succeeded { "Succeeded" } else { "Failed" };
        Editor::new(&mut conditions, workload.metadata.generation).set(FINISHED, true, reason, "The job has ended");
        self.patch_status(workload, json!({ "conditions": conditions })).await.map(drop)
    }

    /// Deletes first: a Workload without its finalizer could be admitted, and then vanish under a running job.
    async fn discard(&self, workload: &Workload) -> Result<()> {
        if workload.metadata.deletion_timestamp.is_some() {
            return self.let_go(workload).await;
        }
        let workloads = self.api::<Workload>(&workload.namespace().unwrap_or_default());
        match workloads.delete(&workload.name_any(), &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => Ok(deleted.map(drop)?),
        }
    }

    async fn let_go(&self, workload: &Workload) -> Result<()> {
        let others: Vec<_> = workload.finalizers().iter().filter(|finalizer| *finalizer != IN_USE_FINALIZER).collect();
        self.patch(workload, json!({ "metadata": { "finalizers": others } })).await
    }

    async fn has_pods(&self, id: &JobId, workload: &Workload) -> Result<bool> {
        let unfinished = ListParams::default()
            .labels(&workload::pod_selector(id, workload))
            .fields("status.phase!=Succeeded,status.phase!=Failed");
        let pods = self.api::<Pod>(&id.key.namespace).list_metadata(&unfinished).await?;
        let mut own =
            pods.iter().filter(|pod| pod.owner_references().iter().all(|it| it.kind != "Job" || it.uid == id.uid));
        let overdue = Timestamp::now() - KILL_TIME;
        Ok(own.any(|pod| pod.metadata.deletion_timestamp.as_ref().is_none_or(|end| end.0 > overdue)))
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
        if let Err(error) = self.recorder.record(job.object_ref(&()), severity, reason, note).await {
            tracing::debug!(%error, reason, "the Event was not recorded");
        }
    }
}

fn pod_spec(job: &Job) -> PodSpec {
    job.spec.as_ref().and_then(|spec| spec.template.spec.clone()).unwrap_or_default()
}
