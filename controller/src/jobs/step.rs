//! The next step that brings a job and its Workload into line.
//!
//! Quota is taken before a job starts, and given up only after its pods have gone.

use berth_api::{
    kueue::{
        GROUP, Workload, WorkloadStatus,
        conditions::{
            self, ADMITTED, EVICTED, EXCEEDS_MAX_QUOTA, FINISHED, MISCONFIGURED, NO_MATCHING_FLAVOR, PODS_READY,
            QUOTA_RESERVED,
        },
    },
    names::IN_USE_FINALIZER,
};
use k8s_openapi::{api::batch::v1::Job, apimachinery::pkg::apis::meta::v1::Condition};
use kube::ResourceExt;

use super::{
    job::{self, is_suspended, outcome},
    workload,
};

/// On a job whose pod template has its flavors' node selector and tolerations.
pub const STARTED_ANNOTATION: &str = "berth.dev/started";
/// On a Workload: the generation in which it was last given other pods. An earlier reservation is not for those.
pub const RESUBMITTED_ANNOTATION: &str = "berth.dev/resubmitted";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Creates the Workload.
    Submit,
    /// Gives the Workload the job's new queue, pods or time limit. It keeps its place.
    Resubmit,
    /// Gives it the job's new priority class, gates or parameters.
    Relabel,
    /// Tells the job's owner that waiting will not be enough.
    Explain,
    /// Once the pods of an earlier run have gone.
    Start,
    /// Says how many of the pods have ended for good.
    Reclaim(i32),
    /// Says whether the pods are all ready.
    Ready(bool),
    /// Creates a Workload for an elastic job's larger size.
    Grow,
    /// Gives an elastic job's Workload this many pods.
    Resize(i32),
    /// Lets an elastic job's pods be scheduled, up to this many.
    Ungate(i32),
    /// Suspends the job, for this reason.
    Stop(&'static str),
    /// Takes what it got at its start out of a stopped job.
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
    /// The reason and the words of the job's Event, for a step on its Workload that has one.
    pub fn event(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Finish { .. } => Some(("FinishedWorkload", "has finished")),
            Self::Discard => Some(("DeletedWorkload", "was deleted")),
            Self::Resubmit | Self::Relabel | Self::Resize(_) => {
                Some(("UpdatedWorkload", "follows a change of the job"))
            }
            _ => None,
        }
    }

    pub fn awaits_pods(self, job: Option<&Job>) -> bool {
        let has_run = job.is_some_and(|job| job.metadata.generation > Some(1));
        matches!(self, Self::Release | Self::Discard) || self == Self::Start && has_run
    }
}

/// The reason for which a workload waits, if someone must change something to end it.
pub fn dead_end(workload: &Workload) -> Option<&Condition> {
    let hopeless = [MISCONFIGURED, NO_MATCHING_FLAVOR, EXCEEDS_MAX_QUOTA, "Suspended"];
    workload.status.as_ref()?.conditions.iter().find(|it| it.type_ == QUOTA_RESERVED && hopeless.contains(&&*it.reason))
}

pub fn is(workload: &Workload, condition: &str) -> bool {
    workload.status.iter().any(|status| conditions::is_true(&status.conditions, condition))
}

pub fn is_held(workload: &Workload) -> bool {
    workload.finalizers().iter().any(|finalizer| finalizer == IN_USE_FINALIZER)
}

/// How many pods it holds quota for.
pub fn pods_given(workload: &Workload) -> Option<i32> {
    let given = workload.status.as_ref()?.admission.as_ref()?.pod_set_assignments.first()?.count;
    given.into_iter().chain(workload.spec.pod_sets.first().map(|set| set.count)).min()
}

pub fn next(job: Option<&Job>, workload: Option<&Workload>) -> Option<Step> {
    let job = job.filter(|job| job.metadata.deletion_timestamp.is_none() && job::queue_name(job).is_some());
    let (job, workload) = match (job, workload) {
        (Some(job), Some(workload)) => (job, workload),
        (None, workload) => return workload.map(|_| Step::Discard),
        (Some(job), None) if outcome(job).is_some() => return None,
        (Some(job), None) => {
            return Some(if is_suspended(job) { Step::Submit } else { Step::Stop("it has no Workload") });
        }
    };
    if let Some(succeeded) = outcome(job) {
        return if is(workload, FINISHED) {
            is_held(workload).then_some(Step::LetGo)
        } else {
            Some(Step::Finish { succeeded })
        };
    }

    let status = workload.status.clone().unwrap_or_default();
    let discarded = workload.metadata.deletion_timestamp.is_some() || is(workload, FINISHED);
    // One that has yet to start will be cut down to size, and an elastic one's further pods are gated.
    let is_bounded =
        job::is_elastic(job) || is_suspended(job) && workload.spec.pod_sets.iter().any(|it| it.min_count.is_some());
    let objection = match pods_given(workload).filter(|_| is(workload, ADMITTED)) {
        _ if discarded => Some("its Workload was deleted or marked finished"),
        None => Some("its Workload is not admitted"),
        Some(_) if is(workload, EVICTED) => Some("its Workload was evicted"),
        Some(pods) => (job::pods_left(job) > pods && !is_bounded).then_some("it has more pods than were admitted"),
    };
    // Nothing else stops a running job: not even a template that reads differently after an upgrade.
    if !is_suspended(job) {
        return objection.map(Step::Stop).or_else(|| while_running(job, workload, &status));
    }
    if job.annotations().contains_key(STARTED_ANNOTATION) {
        return Some(Step::Restore);
    }
    let has_moved = job::queue_name(job) != Some(&workload.spec.queue_name)
        || job::max_seconds(job).is_ok_and(|it| it != workload.spec.maximum_execution_time_seconds);
    let reserved_at = conditions::find(&status.conditions, QUOTA_RESERVED).and_then(|it| it.observed_generation);
    let outdated = reserved_at < workload.annotations().get(RESUBMITTED_ANNOTATION).and_then(|it| it.parse().ok());
    match status.admission {
        _ if discarded => Some(Step::Discard),
        // The API does not let those change while it holds quota.
        Some(_) if has_moved => Some(Step::Discard),
        // Before the release, or the old spec would be admitted again at once.
        _ if has_moved || !workload::has_pods_of(workload, job) => Some(Step::Resubmit),
        Some(_) if outdated || is(workload, EVICTED) || is(workload, ADMITTED) && objection.is_some() => {
            Some(Step::Release)
        }
        Some(_) => objection.is_none().then_some(Step::Start),
        None if is_relabelled(job, workload) => Some(Step::Relabel),
        None => reclaim(job, workload, &status).or(dead_end(workload).map(|_| Step::Explain)),
    }
}

fn while_running(job: &Job, workload: &Workload, status: &WorkloadStatus) -> Option<Step> {
    // The pods that an elastic job has no quota for yet cannot be ready.
    let given = pods_given(workload).filter(|_| job::is_elastic(job)).unwrap_or(i32::MAX);
    let is_ready = job::has_pods_ready(job, job::pod_count(job).min(given));
    // While it holds quota, it can only go from one WorkloadPriorityClass to another.
    let may_relabel = job.labels().contains_key(job::PRIORITY_LABEL) && priority_class(workload).is_some();
    let ready = (is_ready != is(workload, PODS_READY)).then_some(Step::Ready(is_ready));
    reclaim(job, workload, status).or(ready).or((may_relabel && is_relabelled(job, workload)).then_some(Step::Relabel))
}

/// The Workload's pods that will not run again. Only those that have succeeded count: an elastic job's size is in its spec.
pub fn pods_ended(job: &Job, workload: &Workload) -> i32 {
    let is_ending = !job::is_elastic(job) && job::pods_left(job) < job::pod_count(job);
    workload.spec.pod_sets.first().filter(|_| is_ending).map_or(0, |set| (set.count - job::pods_left(job)).max(0))
}

/// Quota that was given back is not taken again without an admission.
fn reclaim(job: &Job, workload: &Workload, status: &WorkloadStatus) -> Option<Step> {
    let (ended, told) = (pods_ended(job, workload), status.reclaimable_pods.first().map_or(0, |it| it.count));
    (ended > told || ended < told && status.admission.is_none()).then_some(Step::Reclaim(ended))
}

fn priority_class(workload: &Workload) -> Option<&String> {
    workload.spec.priority_class_ref.as_ref().filter(|it| it.group == GROUP).map(|it| &it.name)
}

fn is_relabelled(job: &Job, workload: &Workload) -> bool {
    job.labels().get(job::PRIORITY_LABEL) != priority_class(workload)
        || workload::passed_on(job.annotations()) != workload::passed_on(workload.annotations())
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
        let mut workload = json!(workload::new(&id, &from_value(job.clone()).unwrap(), None));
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
        let mut patch = with(&[&[QUOTA_RESERVED, ADMITTED], and].concat());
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
        assert_eq!(step(&[], &[admitted(&[]), json!({ "metadata": { "generation": 2 } })]), Some(Start));
        let resubmitted = json!({ "metadata": { "annotations": { RESUBMITTED_ANNOTATION: "2" } } });
        assert_eq!(step(&[], &[admitted(&[]), resubmitted]), Some(Release));
        assert_eq!(step(&[spec("parallelism", 3)], &[]), Some(Resubmit));
    }

    #[test]
    fn a_job_waits_for_its_checks_and_reports_its_pods() {
        let mut reserved = admitted(&[]);
        reserved["status"]["conditions"].as_array_mut().unwrap().pop();
        assert_eq!(step(&[], &[reserved]), None);
        let status = |status| json!({ "spec": { "completions": 3 }, "status": status });
        assert_eq!(
            step(&[running(), status(json!({ "ready": 2, "succeeded": 1 }))], &[admitted(&[])]),
            Some(Ready(true))
        );
        assert_eq!(step(&[running(), status(json!({ "ready": 1 }))], &[admitted(&[PODS_READY])]), Some(Ready(false)));
        assert_eq!(step(&[running(), status(json!({ "succeeded": 2 }))], &[admitted(&[])]), Some(Reclaim(1)));
    }

    #[test]
    fn a_healthy_job_is_not_reported_unready_while_it_replaces_pods_or_waits_to_grow() {
        let ready = [admitted(&[PODS_READY])];
        let many = json!({ "spec": { "completions": 999 }, "status": { "ready": 1, "succeeded": 50 } });
        assert_eq!(step(&[running(), many], &ready), None);
        let elastic = json!({ "metadata": { "annotations": { job::ELASTIC: "true" } }, "status": { "ready": 2 } });
        assert_eq!(step(&[running(), elastic, spec("parallelism", 8)], &ready), None);
    }

    #[test]
    fn a_count_of_ended_pods_that_is_too_high_is_lowered_only_while_it_waits() {
        let told = json!({ "status": { "reclaimablePods": [{ "name": "main", "count": 3 }] } });
        let ending = json!({ "spec": { "completions": 4 }, "status": { "succeeded": 3 } });
        assert_eq!(step(std::slice::from_ref(&ending), std::slice::from_ref(&told)), Some(Reclaim(1)));
        assert_eq!(step(&[running(), ending], &[admitted(&[PODS_READY]), told]), None);
    }

    #[test]
    fn a_workload_goes_with_its_job_or_its_label() {
        assert_eq!(step(&[Value::Null], &[admitted(&[])]), Some(Discard));
        assert_eq!(step(&[json!({ "metadata": { "labels": null } })], &[]), Some(Discard));
        assert_eq!(step(&[Value::Null], &[Value::Null]), None);
    }
}
