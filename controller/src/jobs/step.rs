//! The next step that brings a job and its Workload into line.
//!
//! Quota is taken before a job starts, and given up only after its pods have gone.

use berth_api::{
    kueue::{
        Workload,
        conditions::{
            self, ADMITTED, EVICTED, EXCEEDS_MAX_QUOTA, FINISHED, MISCONFIGURED, NO_MATCHING_FLAVOR, QUOTA_RESERVED,
        },
    },
    names::IN_USE_FINALIZER,
};
use k8s_openapi::{api::batch::v1::Job, apimachinery::pkg::apis::meta::v1::Condition};
use kube::ResourceExt;

use super::workload;

/// On a job whose pod template has its flavors' node selector and tolerations.
pub const STARTED_ANNOTATION: &str = "berth.dev/started";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Creates the Workload.
    Submit,
    /// Gives the Workload the job's new queue or pods. It keeps its place.
    Resubmit,
    /// Tells the job's owner that waiting will not be enough.
    Explain,
    /// Once the pods of an earlier run have gone.
    Start,
    /// Suspends the job, for this reason.
    Stop(&'static str),
    /// Takes the flavors' selector and tolerations out of a stopped job.
    Restore,
    /// Removes the admission, once the pods have gone.
    Release,
    Finish {
        succeeded: bool,
    },
    /// Deletes the Workload, once the pods have gone.
    Discard,
    /// Removes the finalizer of a finished Workload.
    LetGo,
}

impl Step {
    pub fn awaits_pods(self, job: Option<&Job>) -> bool {
        let has_run = job.is_some_and(|job| job.metadata.generation > Some(1));
        matches!(self, Self::Release | Self::Discard) || self == Self::Start && has_run
    }
}

/// The reason for which a workload waits, if someone must change something to end it.
pub fn dead_end(workload: &Workload) -> Option<&Condition> {
    let hopeless = [MISCONFIGURED, NO_MATCHING_FLAVOR, EXCEEDS_MAX_QUOTA];
    workload.status.as_ref()?.conditions.iter().find(|it| it.type_ == QUOTA_RESERVED && hopeless.contains(&&*it.reason))
}

pub fn is_suspended(job: &Job) -> bool {
    job.spec.as_ref().and_then(|spec| spec.suspend) == Some(true)
}

/// Whether it succeeded, once it has ended. By then Kubernetes has seen all its pods end too.
pub fn outcome(job: &Job) -> Option<bool> {
    let mut conditions = job.status.as_ref()?.conditions.iter().flatten().filter(|it| it.status == "True");
    conditions.find(|it| it.type_ == "Complete" || it.type_ == "Failed").map(|it| it.type_ == "Complete")
}

pub fn next(job: Option<&Job>, workload: Option<&Workload>) -> Option<Step> {
    let job = job.filter(|job| job.metadata.deletion_timestamp.is_none() && workload::queue_name(job).is_some());
    let (job, workload) = match (job, workload) {
        (Some(job), Some(workload)) => (job, workload),
        (None, workload) => return workload.map(|_| Step::Discard),
        (Some(job), None) if outcome(job).is_some() => return None,
        (Some(job), None) => {
            return Some(if is_suspended(job) { Step::Submit } else { Step::Stop("it has no Workload") });
        }
    };
    let status = workload.status.clone().unwrap_or_default();
    let is = |condition| conditions::is_true(&status.conditions, condition);
    if let Some(succeeded) = outcome(job) {
        let held = workload.finalizers().iter().any(|finalizer| finalizer == IN_USE_FINALIZER);
        return if is(FINISHED) { held.then_some(Step::LetGo) } else { Some(Step::Finish { succeeded }) };
    }

    let discarded = workload.metadata.deletion_timestamp.is_some() || is(FINISHED);
    let admitted_pods = status.admission.iter().flat_map(|it| &it.pod_set_assignments).filter_map(|it| it.count).next();
    let objection = match admitted_pods.filter(|_| is(ADMITTED)) {
        _ if discarded => Some("its Workload was deleted or marked finished"),
        None => Some("its Workload is not admitted"),
        Some(_) if is(EVICTED) => Some("its Workload was evicted"),
        Some(pods) => (workload::pod_count(job) > pods).then_some("it has more pods than were admitted"),
    };
    // Nothing else stops a running job: not even a template that reads differently after an upgrade.
    if !is_suspended(job) {
        return objection.map(Step::Stop);
    }
    if job.annotations().contains_key(STARTED_ANNOTATION) {
        return Some(Step::Restore);
    }
    let edited = workload::queue_name(job) != Some(&workload.spec.queue_name)
        || workload::pod_sets(job) != workload.spec.pod_sets;
    let outdated = status
        .conditions
        .iter()
        .any(|it| it.type_ == ADMITTED && it.observed_generation != workload.metadata.generation);
    match status.admission {
        _ if discarded => Some(Step::Discard),
        // Before the release, or the old spec would be admitted again at once.
        _ if edited => Some(Step::Resubmit),
        Some(_) if objection.is_some() || outdated => Some(Step::Release),
        Some(_) => Some(Step::Start),
        None => dead_end(workload).map(|_| Step::Explain),
    }
}

#[cfg(test)]
mod tests {
    use berth_planner::Key;
    use serde_json::{Value, from_value, json};

    use super::{Step::*, *};
    use crate::jobs::JobId;

    /// The step for a suspended job of two pods and its fresh Workload, after merge patches to each.
    fn step(job_patches: &[Value], workload_patches: &[Value]) -> Option<Step> {
        let metadata = json!({ "name": "j", "labels": { "kueue.x-k8s.io/queue-name": "lq" } });
        let template = json!({ "spec": { "containers": [{ "name": "c" }] } });
        let mut job =
            json!({ "metadata": metadata, "spec": { "suspend": true, "parallelism": 2, "template": template } });
        let id = JobId { key: Key::new("team", "j"), uid: "u".into() };
        let mut workload = json!(workload::new(&id, &from_value(job.clone()).unwrap()));
        job_patches.iter().for_each(|patch| json_patch::merge(&mut job, patch));
        workload_patches.iter().for_each(|patch| json_patch::merge(&mut workload, patch));
        next(from_value::<Option<_>>(job).unwrap().as_ref(), from_value::<Option<_>>(workload).unwrap().as_ref())
    }

    fn with(conditions: &[&str]) -> Value {
        let time = "2026-01-01T00:00:00Z";
        let condition =
            |kind| json!({ "type": kind, "status": "True", "reason": "", "message": "", "lastTransitionTime": time });
        json!({ "status": { "conditions": Vec::from_iter(conditions.iter().map(condition)) } })
    }

    fn admitted(and: &[&str]) -> Value {
        let mut patch = with(&[&[ADMITTED], and].concat());
        patch["status"]["admission"] = json!({ "clusterQueue": "cq", "podSetAssignments": [{ "count": 2 }] });
        patch
    }

    fn running() -> Value {
        json!({ "metadata": { "annotations": { STARTED_ANNOTATION: "true" } }, "spec": { "suspend": false } })
    }

    fn spec(field: &str, value: impl Into<Value>) -> Value {
        json!({ "spec": { field: value.into() } })
    }

    #[test]
    fn a_job_goes_from_submitted_to_let_go() {
        assert_eq!(step(&[], &[Value::Null]), Some(Submit));
        assert_eq!(step(&[], &[]), None);
        assert_eq!(step(&[], &[admitted(&[])]), Some(Start));
        assert_eq!(step(&[running()], &[admitted(&[])]), None);
        assert_eq!(step(&[running(), with(&["Failed"])], &[admitted(&[])]), Some(Finish { succeeded: false }));
        assert_eq!(step(&[running(), with(&["Complete"])], &[admitted(&[FINISHED])]), Some(LetGo));
        assert_eq!(step(&[with(&["Complete"])], &[Value::Null]), None);
    }

    #[test]
    fn an_evicted_job_is_stopped_and_restored_before_its_quota_goes() {
        let evicted = [admitted(&[EVICTED])];
        assert!(matches!(step(&[running()], &evicted), Some(Stop(_))));
        assert_eq!(step(&[running(), spec("suspend", true)], &evicted), Some(Restore));
        assert_eq!(step(&[], &evicted), Some(Release));
    }

    #[test]
    fn a_job_never_runs_on_more_than_was_admitted() {
        for workload in [Value::Null, json!({}), admitted(&[FINISHED])] {
            assert!(matches!(step(&[running()], &[workload]), Some(Stop(_))));
        }
        assert!(matches!(step(&[running(), spec("parallelism", 3)], &[admitted(&[])]), Some(Stop(_))));
        assert_eq!(step(&[running(), spec("parallelism", 1)], &[admitted(&[])]), None);
    }

    #[test]
    fn a_job_edited_after_admission_is_resubmitted_and_only_then_released() {
        assert_eq!(step(&[spec("parallelism", 1)], &[admitted(&[])]), Some(Resubmit));
        assert_eq!(step(&[], &[admitted(&[]), json!({ "metadata": { "generation": 2 } })]), Some(Release));
        assert_eq!(step(&[spec("parallelism", 3)], &[]), Some(Resubmit));
    }

    #[test]
    fn a_workload_goes_with_its_job_or_its_label() {
        assert_eq!(step(&[Value::Null], &[admitted(&[])]), Some(Discard));
        assert_eq!(step(&[json!({ "metadata": { "labels": null } })], &[]), Some(Discard));
        assert_eq!(step(&[Value::Null], &[Value::Null]), None);
    }
}
