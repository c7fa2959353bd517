//! Reads a batch Job, and Kueue's labels and annotations on it.

use berth_api::names::QUEUE_NAME_LABEL;
use k8s_openapi::api::{batch::v1::Job, core::v1::PodTemplateSpec};
use kube::ResourceExt;

pub const PRIORITY_LABEL: &str = "kueue.x-k8s.io/priority-class";
pub const MAX_TIME_LABEL: &str = "kueue.x-k8s.io/max-exec-time-seconds";
pub const LEAST_PODS_ANNOTATION: &str = "kueue.x-k8s.io/job-min-parallelism";
pub const COMPLETIONS_ANNOTATION: &str = "kueue.x-k8s.io/job-completions-equal-parallelism";
/// The annotation, and the scheduling gate of such a job's pods.
pub const ELASTIC: &str = "kueue.x-k8s.io/elastic-job";

pub fn queue_name(job: &Job) -> Option<&String> {
    job.labels().get(QUEUE_NAME_LABEL)
}

pub fn template(job: &Job) -> PodTemplateSpec {
    job.spec.as_ref().map(|spec| spec.template.clone()).unwrap_or_default()
}

/// Whether Kubernetes itself puts it in a job's template.
pub fn is_own_label(key: &str) -> bool {
    matches!(key.trim_start_matches("batch.kubernetes.io/"), "job-name" | "controller-uid")
}

pub fn is_suspended(job: &Job) -> bool {
    job.spec.as_ref().and_then(|spec| spec.suspend) == Some(true)
}

pub fn is_elastic(job: &Job) -> bool {
    job.annotations().get(ELASTIC).is_some_and(|it| it == "true")
}

/// Whether it succeeded, once it has ended. By then Kubernetes has seen all its pods end too.
pub fn outcome(job: &Job) -> Option<bool> {
    let mut conditions = job.status.as_ref()?.conditions.iter().flatten().filter(|it| it.status == "True");
    conditions.find(|it| it.type_ == "Complete" || it.type_ == "Failed").map(|it| it.type_ == "Complete")
}

/// The most pods that the job runs at once.
pub fn pod_count(job: &Job) -> i32 {
    let spec = job.spec.as_ref();
    let parallelism = spec.and_then(|spec| spec.parallelism).unwrap_or(1);
    parallelism.min(spec.and_then(|spec| spec.completions).unwrap_or(i32::MAX))
}

/// The most that it will run at once from now on.
pub fn pods_left(job: &Job) -> i32 {
    let completions = job.spec.as_ref().and_then(|spec| spec.completions).unwrap_or(pod_count(job));
    let succeeded = job.status.as_ref().and_then(|status| status.succeeded).unwrap_or(0);
    pod_count(job).min(completions.saturating_sub(succeeded)).max(0)
}

/// Pods that have succeeded count, or a job of many short pods would never have all of them ready at once.
pub fn has_pods_ready(job: &Job, count: i32) -> bool {
    let Some(status) = &job.status else { return false };
    let uncounted = status.uncounted_terminated_pods.iter().flat_map(|it| &it.succeeded).flatten().count();
    let counts = [status.ready, status.succeeded, uncounted.try_into().ok()];
    counts.into_iter().flatten().fold(0, i32::saturating_add) >= count
}

pub fn max_seconds(job: &Job) -> Result<Option<i32>, String> {
    positive(job.labels().get(MAX_TIME_LABEL), "label", MAX_TIME_LABEL)
}

pub fn least_pods(job: &Job) -> Result<Option<i32>, String> {
    positive(job.annotations().get(LEAST_PODS_ANNOTATION), "annotation", LEAST_PODS_ANNOTATION)
}

fn positive(text: Option<&String>, what: &str, key: &str) -> Result<Option<i32>, String> {
    let number = |text: &String| text.parse().ok().filter(|it| *it > 0);
    text.map(|text| {
        number(text).ok_or_else(|| format!("the {what} {key} is {text:.64?}; write a whole number above 0"))
    })
    .transpose()
}
