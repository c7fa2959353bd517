//! The Workload that stands for a Job.

use berth_api::{
    kueue::{Opaque, PodSet, Workload, WorkloadSpec},
    names::{self, IN_USE_FINALIZER, JOB_UID_LABEL, QUEUE_NAME_LABEL},
};
use berth_planner::Key;
use k8s_openapi::{api::batch::v1::Job, jiff::Timestamp};
use kube::{Resource, ResourceExt, core::Selector};
use serde_json::{Value, json};

use super::JobId;
use crate::digest::SUBMITTED_ANNOTATION;

/// Unlike an owner reference, this outlasts a deletion that orphans the job's pods.
const OWNER_ANNOTATION: &str = "kueue.x-k8s.io/job-owner-name";
/// A job's `spec.selector`, if it was set by hand. Its pods may have to be found after it has gone.
const SELECTOR_ANNOTATION: &str = "berth.dev/pod-selector";

/// Fixed by the job, so that a second Workload for it cannot be created.
pub fn name(job: &JobId) -> String {
    names::shorten(&format!("job-{}-{}", job.key.name, names::short_hash(&job.uid, 5)), names::MAX_OBJECT_NAME)
}

pub fn owner(workload: &Workload) -> Option<JobId> {
    let key = Key::new(workload.namespace()?, workload.annotations().get(OWNER_ANNOTATION)?);
    let job = JobId { key, uid: workload.labels().get(JOB_UID_LABEL)?.clone() };
    (name(&job) == workload.name_any()).then_some(job)
}

pub fn pod_selector(job: &JobId, workload: &Workload) -> String {
    let by_hand = workload.annotations().get(SELECTOR_ANNOTATION).cloned();
    by_hand.unwrap_or_else(|| format!("batch.kubernetes.io/controller-uid={}", job.uid))
}

/// The most pods that the job runs at once.
pub fn pod_count(job: &Job) -> i32 {
    let spec = job.spec.as_ref();
    let parallelism = spec.and_then(|spec| spec.parallelism).unwrap_or(1);
    parallelism.min(spec.and_then(|spec| spec.completions).unwrap_or(i32::MAX))
}

pub fn queue_name(job: &Job) -> Option<&String> {
    job.labels().get(QUEUE_NAME_LABEL)
}

pub fn pod_sets(job: &Job) -> Vec<PodSet> {
    let pod = job.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
    let template = Opaque([("spec".to_owned(), pod.map_or(Value::Null, |pod| json!(pod)))].into_iter().collect());
    vec![PodSet {
        name: PodSet::default_name(),
        count: pod_count(job),
        template,
        min_count: None,
        topology_request: None,
    }]
}

pub fn new(id: &JobId, job: &Job) -> Workload {
    let spec = WorkloadSpec {
        pod_sets: pod_sets(job),
        queue_name: queue_name(job).cloned().unwrap_or_default(),
        priority: None,
        priority_class_ref: None,
        active: true,
        maximum_execution_time_seconds: None,
        preemption_gates: Vec::new(),
    };
    let mut workload = Workload::new(&name(id), spec);
    workload.labels_mut().insert(JOB_UID_LABEL.into(), id.uid.clone());
    workload.annotations_mut().extend([
        (OWNER_ANNOTATION.into(), id.key.name.clone()),
        (SUBMITTED_ANNOTATION.into(), Timestamp::now().as_microsecond().to_string()),
    ]);
    let by_hand = job.spec.iter().filter(|spec| spec.manual_selector == Some(true));
    let selector = by_hand.filter_map(|spec| Selector::try_from(spec.selector.clone()?).ok());
    workload.annotations_mut().extend(selector.map(|selector| (SELECTOR_ANNOTATION.into(), selector.to_string())));
    workload.finalizers_mut().push(IN_USE_FINALIZER.into());
    workload.owner_references_mut().extend(job.controller_owner_ref(&()));
    workload
}
