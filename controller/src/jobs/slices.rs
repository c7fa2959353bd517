//! Which of a job's Workloads the next step is for. Only an elastic job has several.
//!
//! It grows by a Workload that replaces the one it runs on, and is admitted for the difference. Its new pods wait behind a
//! scheduling gate until then.

use berth_api::kueue::{
    Workload,
    conditions::{ADMITTED, EVICTED, FINISHED},
};
use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;

use super::{
    job,
    step::{self, Step, is},
    workload,
};

/// With whether the job's pods run on that Workload.
pub fn next<'a>(job: Option<&Job>, all: &'a [Workload]) -> Option<(Step, Option<&'a Workload>, bool)> {
    let follows = |it: &Workload, older: &Workload| workload::older(it) == Some(&older.name_any());
    let is_replaced =
        |it: &Workload| all.iter().any(|newer| follows(newer, it) && (is(newer, ADMITTED) || is(it, FINISHED)));
    let is_first = |it: &Workload| all.iter().all(|older| !follows(it, older) || is_replaced(older));
    let current =
        all.iter().filter(|it| is_first(it) && !is_replaced(it)).max_by_key(|it| (!is(it, FINISHED), is(it, ADMITTED)));
    let runs = |job: &&Job| job::is_elastic(job) && !job::is_suspended(job) && job::outcome(job).is_none();
    let given = current.and_then(step::pods_given);
    let sizes = job.filter(runs).map(job::pod_count).zip(given);
    let wanted = sizes.filter(|(size, given)| size > given).map(|it| it.0);

    let mut grown = None;
    for other in all.iter().filter(|it| current.is_none_or(|current| current.name_any() != it.name_any())) {
        // One that a check has rejected stays, or it would only be made again.
        let is_wanted = wanted.is_some() && current.is_some_and(|it| follows(other, it));
        let holds = step::pods_given(other).is_some();
        let step = match other.spec.pod_sets.first().map(|set| set.count) {
            _ if is(other, FINISHED) => step::is_held(other).then_some(Step::LetGo),
            // It is about to be marked finished.
            _ if is_replaced(other) && job.is_some() => None,
            _ if !is_wanted || other.metadata.deletion_timestamp.is_some() => Some(Step::Discard),
            _ if holds && is(other, EVICTED) => Some(Step::Release),
            count => wanted.filter(|_| !holds && count != wanted).map(Step::Resize),
        };
        if let Some(step) = step {
            return Some((step, Some(other), false));
        }
        grown = grown.or(is_wanted.then_some(other));
    }
    let resize = sizes.map(|(size, given)| match wanted {
        Some(_) if grown.is_none() => Step::Grow,
        _ if size < given => Step::Resize(size),
        _ => Step::Ungate(given),
    });
    step::next(job, current).or(resize).map(|step| (step, current, true))
}
