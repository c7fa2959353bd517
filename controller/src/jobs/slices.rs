//! Which of a job's Workloads the next step is for. Only an elastic job has several.
//!
//! It grows by a Workload that replaces the one it runs on, and is admitted for the difference. Its new pods wait behind a
//! scheduling gate until then.

use std::cmp::Ordering;

use berth_api::kueue::{
    Workload,
    conditions::{ADMITTED, EVICTED, FINISHED},
};
use kube::ResourceExt;

use super::{
    step::{self, Step, is},
    workload,
};
use crate::kinds::Job;

/// With whether the job's pods run on that Workload.
pub fn next<'a>(job: Option<&Job>, all: &'a [Workload]) -> Option<(Step, Option<&'a Workload>, bool)> {
    let follows = |it: &Workload, older: &Workload| workload::older(it) == Some(&older.name_any());
    let is_replaced =
        |it: &Workload| all.iter().any(|newer| follows(newer, it) && (is(newer, ADMITTED) || is(it, FINISHED)));
    let is_first = |it: &Workload| all.iter().all(|older| !follows(it, older) || is_replaced(older));
    let current =
        all.iter().filter(|it| is_first(it) && !is_replaced(it)).max_by_key(|it| (!is(it, FINISHED), is(it, ADMITTED)));
    let runs = |job: &&Job| job.is_elastic() && !job.is_suspended() && job.outcome().is_none();
    let running = job.filter(runs).zip(current.filter(|it| step::holds_quota(it)));
    let differs = |how| {
        running.is_some_and(|(job, it)| {
            job.sets().iter().any(|set| set.count.cmp(&step::pods_given(it, &set.name)) == how)
        })
    };
    let (grows, shrinks) = (differs(Ordering::Greater), differs(Ordering::Less));

    let mut has_grown = false;
    for other in all.iter().filter(|it| current.is_none_or(|current| current.name_any() != it.name_any())) {
        // One that a check has rejected stays, or it would only be made again.
        let is_wanted = grows && current.is_some_and(|it| follows(other, it));
        let step = match job {
            _ if is(other, FINISHED) => step::is_held(other).then_some(Step::LetGo),
            // It is about to be marked finished.
            Some(_) if is_replaced(other) => None,
            Some(job) if is_wanted && other.metadata.deletion_timestamp.is_none() => match step::holds_quota(other) {
                true => is(other, EVICTED).then_some(Step::Release),
                false => (workload::resized(other, job) != other.spec.pod_sets).then_some(Step::Resize),
            },
            _ => Some(Step::Discard),
        };
        if let Some(step) = step {
            return Some((step, Some(other), false));
        }
        has_grown |= is_wanted;
    }
    let resize = running.map(|(job, it)| match grows {
        true if !has_grown => Step::Grow,
        false if shrinks && workload::resized(it, job) != it.spec.pod_sets => Step::Resize,
        _ => Step::Ungate,
    });
    step::next(job, current).or(resize).map(|step| (step, current, true))
}
