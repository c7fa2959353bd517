//! Holds a queued Job at creation, and stops edits that would take it past its quota.
//!
//! The chart sends here only jobs with the queue label, and none of the controller's own updates.

use axum::Json;
use berth_api::names::{GATED_BY_ANNOTATION, KUEUE_PREFIX, QUEUE_NAME_LABEL};
use k8s_openapi::api::batch::v1::Job;
use kube::{
    ResourceExt,
    core::{
        DynamicObject,
        admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    },
};
use serde_json::{Value, json};

use super::job::{self, ELASTIC, is_elastic, is_suspended, outcome, pod_count, queue_name};

const HONOURED: [&str; 7] = [
    QUEUE_NAME_LABEL,
    GATED_BY_ANNOTATION,
    ELASTIC,
    job::PRIORITY_LABEL,
    job::MAX_TIME_LABEL,
    job::LEAST_PODS_ANNOTATION,
    job::COMPLETIONS_ANNOTATION,
];

pub async fn review(Json(review): Json<AdmissionReview<Job>>) -> Json<AdmissionReview<DynamicObject>> {
    let request: Result<AdmissionRequest<Job>, _> = review.try_into();
    Json(request.map_or_else(AdmissionResponse::invalid, |request| respond(&request)).into_review())
}

fn respond(request: &AdmissionRequest<Job>) -> AdmissionResponse {
    let mut response = AdmissionResponse::from(request);
    let Some(job) = &request.object else { return response };
    match judge(job, request.old_object.as_ref()) {
        Err(why) => response.deny(format!("Job {}: {why}", job.name_any())),
        Ok(Verdict { suspend, warnings }) => {
            response.warnings = Some(warnings);
            let add = |path, value| json!({ "op": "add", "path": path, "value": value });
            let gates = gates(job).filter(|_| request.old_object.is_none());
            let gates = gates.map(|gates| add("/spec/template/spec/schedulingGates", gates));
            let patch = suspend.map(|value| add("/spec/suspend", value.into())).into_iter().chain(gates).collect();
            let patch = serde_json::from_value(patch).expect("this is a JSON patch");
            response.with_patch(patch).unwrap_or_else(AdmissionResponse::invalid)
        }
    }
}

#[derive(Debug, Default, PartialEq)]
struct Verdict {
    /// What `spec.suspend` is made, whatever was asked for.
    suspend: Option<bool>,
    warnings: Vec<String>,
}

fn judge(job: &Job, old: Option<&Job>) -> Result<Verdict, String> {
    // What was let in once is not refused later.
    check(job).or_else(|why| if old.is_some_and(|old| check(old).is_err()) { Ok(()) } else { Err(why) })?;
    let Some(old) = old else { return Ok(Verdict { suspend: Some(true), warnings: unhonoured(job) }) };
    if is_elastic(job) != is_elastic(old) || is_elastic(job) && gates(job).is_some() && gates(old).is_none() {
        return Err(format!("{ELASTIC}, the annotation and the scheduling gate, cannot change; create the job again"));
    }
    let pause = "delete the job, or have spec.active set to false in its Workload";
    let mut verdict = Verdict::default();
    if outcome(old).is_some() {
        return Ok(verdict);
    }
    if is_suspended(old) {
        verdict.suspend = (queue_name(job).is_some() && !is_suspended(job)).then_some(true);
        verdict.warnings.extend(verdict.suspend.map(|_| "spec.suspend stays true until the job is admitted".into()));
    } else if queue_name(job) != queue_name(old) {
        let first = if queue_name(old).is_some() { pause } else { "set spec.suspend to true" };
        return Err(format!("the label {QUEUE_NAME_LABEL} cannot change while the job runs; first {first}"));
    } else if job::max_seconds(job) != job::max_seconds(old) {
        return Err(format!("the label {} cannot change while the job runs; first {pause}", job::MAX_TIME_LABEL));
    } else if pod_count(job) > pod_count(old) && !(is_elastic(job) && gates(job).is_none()) {
        return Err(format!("spec.parallelism cannot grow while the job holds quota; first {pause}"));
    } else if is_suspended(job) {
        // Applying a manifest again does this. The job would lose its progress, only to start again at once.
        verdict.suspend = Some(false);
        verdict.warnings.push(format!("spec.suspend stays false while the job is admitted; to stop it, {pause}"));
    }
    Ok(verdict)
}

fn check(job: &Job) -> Result<(), String> {
    job::max_seconds(job)?;
    // Beyond what makes it a label's value.
    if queue_name(job).is_some_and(|name| name.contains(|it: char| it == '_' || it.is_ascii_uppercase())) {
        return Err(format!(
            "the label {QUEUE_NAME_LABEL} can name no LocalQueue; write it in lower case, with no '_'"
        ));
    }
    let is_indexed = job.spec.iter().any(|spec| spec.completion_mode.as_deref() == Some("Indexed"));
    let with_completions = job.annotations().get(job::COMPLETIONS_ANNOTATION).is_some_and(|it| it == "true");
    match job::least_pods(job)? {
        Some(_) if is_elastic(job) => {
            Err(format!("an elastic job takes no {}; remove one", job::LEAST_PODS_ANNOTATION))
        }
        _ if with_completions && !is_indexed => {
            Err(format!("{} needs spec.completionMode Indexed", job::COMPLETIONS_ANNOTATION))
        }
        _ => Ok(()),
    }
}

/// The scheduling gates that an elastic job's pods need, if it lacks one.
fn gates(job: &Job) -> Option<Value> {
    let all = job::template(job).spec.and_then(|it| it.scheduling_gates).unwrap_or_default();
    let names = || all.iter().map(|gate| gate.name.as_str());
    (is_elastic(job) && names().all(|it| it != ELASTIC))
        .then(|| names().chain([ELASTIC]).map(|it| json!({ "name": it })).collect())
}

fn unhonoured(job: &Job) -> Vec<String> {
    let pod = job.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref());
    let maps = [Some(&job.metadata), pod].into_iter().flatten().flat_map(|meta| [&meta.labels, &meta.annotations]);
    let keys = maps.flatten().flat_map(|map| map.keys());
    keys.filter(|key| key.starts_with(KUEUE_PREFIX) && !HONOURED.contains(&key.as_str()))
        .map(|key| format!("Berth does not act on {key}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(queue: Option<&str>, suspend: bool, parallelism: i32) -> Job {
        let labels = queue.map(|queue| json!({ QUEUE_NAME_LABEL: queue }));
        let spec = json!({ "suspend": suspend, "parallelism": parallelism });
        serde_json::from_value(json!({ "metadata": { "labels": labels }, "spec": spec })).unwrap()
    }

    #[test]
    fn a_new_job_is_held_and_told_what_is_not_honoured() {
        let mut new = job(Some("a"), false, 1);
        new.labels_mut().insert("kueue.x-k8s.io/prebuilt-workload-name".into(), "high".into());
        let warnings = vec!["Berth does not act on kueue.x-k8s.io/prebuilt-workload-name".into()];
        assert_eq!(judge(&new, None), Ok(Verdict { suspend: Some(true), warnings }));
    }

    #[test]
    fn a_name_that_no_queue_can_have_is_refused() {
        assert!(judge(&job(Some("Team_A"), true, 1), None).unwrap_err().contains("can name no LocalQueue"));
    }

    #[test]
    fn a_waiting_job_can_change_or_leave_its_queue_but_not_start_itself() {
        let waiting = job(Some("a"), true, 1);
        assert_eq!(judge(&job(Some("b"), true, 9), Some(&waiting)), Ok(Verdict::default()));
        assert_eq!(judge(&job(None, false, 1), Some(&waiting)), Ok(Verdict::default()));
        assert_eq!(judge(&job(Some("a"), false, 1), Some(&waiting)).unwrap().suspend, Some(true));
    }

    #[test]
    fn a_running_job_can_shrink_but_not_grow_or_leave() {
        let running = job(Some("a"), false, 2);
        assert_eq!(judge(&job(Some("a"), false, 1), Some(&running)), Ok(Verdict::default()));
        assert!(judge(&job(Some("a"), false, 3), Some(&running)).unwrap_err().contains("spec.parallelism"));
        assert!(judge(&job(None, true, 2), Some(&running)).unwrap_err().contains(QUEUE_NAME_LABEL));
    }
}
