//! The Workload that stands for a Job.

use std::collections::BTreeMap;

use berth_api::{
    kueue::{Opaque, PodSet, Workload, WorkloadSpec},
    names::{
        self, GATED_BY_ANNOTATION, IN_USE_FINALIZER, JOB_UID_LABEL, QUEUE_NAME_LABEL, REPLACES_ANNOTATION,
        SUBMITTED_ANNOTATION,
    },
};
use berth_planner::Key;
use k8s_openapi::{api::batch::v1::Job, jiff::Timestamp};
use kube::{Resource, ResourceExt, core::Selector};
use serde_json::json;

use super::{JobId, job};
use crate::provisioning::PARAMETER_PREFIX;

/// Unlike an owner reference, this outlasts a deletion that orphans the job's pods.
const OWNER_ANNOTATION: &str = "kueue.x-k8s.io/job-owner-name";
/// On a Workload that MultiKueue has copied here, which has no job until it is admitted.
const ORIGIN_LABEL: &str = "kueue.x-k8s.io/multikueue-origin";
/// A job's `spec.selector`, if it was set by hand. Its pods may have to be found after it has gone.
const SELECTOR_ANNOTATION: &str = "berth.dev/pod-selector";

/// Fixed by the job, and by the Workload that this one grows from, so that a second cannot be created.
pub fn name(job: &JobId, older: Option<&Workload>) -> String {
    let seed = format!("{}{}", job.uid, older.and_then(ResourceExt::uid).unwrap_or_default());
    names::shorten(&format!("job-{}-{}", job.key.name, names::short_hash(&seed, 5)), names::MAX_OBJECT_NAME)
}

/// Also of one that Kueue made. Those of other kinds of job are left alone.
pub fn owner(workload: &Workload) -> Option<JobId> {
    let reference = workload.owner_references().iter().find(|it| it.api_version == "batch/v1" && it.kind == "Job");
    // Kueue leaves no name in one whose job has gone. Any will do, as no job has that UID.
    let is_orphan = workload.owner_references().is_empty()
        && workload.name_any().starts_with("job-")
        && !workload.labels().contains_key(ORIGIN_LABEL);
    let lost =
        || workload.annotations().get(OWNER_ANNOTATION).or(workload.metadata.name.as_ref()).filter(|_| is_orphan);
    let name = reference.map(|it| &it.name).or_else(lost)?;
    Some(JobId { key: Key::new(workload.namespace()?, name), uid: workload.labels().get(JOB_UID_LABEL)?.clone() })
}

/// The name of the Workload that it grows from.
pub fn older(workload: &Workload) -> Option<&str> {
    Some(workload.annotations().get(REPLACES_ANNOTATION)?.split_once('/')?.1)
}

pub fn pod_selector(job: &JobId, workload: &Workload) -> String {
    let by_hand = workload.annotations().get(SELECTOR_ANNOTATION).cloned();
    by_hand.unwrap_or_else(|| format!("batch.kubernetes.io/controller-uid={}", job.uid))
}

pub fn pod_sets(job: &Job) -> Vec<PodSet> {
    let mut template = job::template(job);
    template
        .metadata
        .iter_mut()
        .flat_map(|it| &mut it.labels)
        .for_each(|all| all.retain(|key, _| !job::is_own_label(key)));
    let (template, count) = (Opaque(json!(template).as_object().cloned().unwrap_or_default()), job::pod_count(job));
    let min_count = job::least_pods(job).ok().flatten().filter(|least| *least < count);
    vec![PodSet { name: PodSet::default_name(), count, template, min_count, topology_request: None }]
}

/// Whether the job, as it is now, would ask for the same pods.
pub fn has_pods_of(workload: &Workload, job: &Job) -> bool {
    let gist = |set: &PodSet| (set.count, set.min_count, set.pod_template().ok().and_then(|it| it.spec));
    workload.spec.pod_sets.iter().map(gist).eq(pod_sets(job).iter().map(gist))
}

/// Those of the job's that its Workload has too.
pub fn passed_on(annotations: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let passed = annotations.iter().filter(|(key, _)| *key == GATED_BY_ANNOTATION || key.starts_with(PARAMETER_PREFIX));
    passed.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// Without its priority.
pub fn new(id: &JobId, job: &Job, older: Option<&Workload>) -> Workload {
    let spec = WorkloadSpec {
        pod_sets: older.map_or_else(|| pod_sets(job), |it| resized(it, job::pod_count(job))),
        queue_name: job.labels().get(QUEUE_NAME_LABEL).cloned().unwrap_or_default(),
        active: true,
        maximum_execution_time_seconds: job::max_seconds(job).ok().flatten(),
        ..WorkloadSpec::default()
    };
    let mut workload = Workload::new(&name(id, older), spec);
    workload.labels_mut().insert(JOB_UID_LABEL.into(), id.uid.clone());
    let annotations = workload.annotations_mut();
    annotations.extend(passed_on(job.annotations()));
    annotations.insert(OWNER_ANNOTATION.into(), id.key.name.clone());
    annotations.insert(SUBMITTED_ANNOTATION.into(), Timestamp::now().as_microsecond().to_string());
    annotations.extend(job::is_elastic(job).then(|| (job::ELASTIC.into(), "true".into())));
    annotations.extend(older.map(|it| (REPLACES_ANNOTATION.into(), format!("{}/{}", id.key.namespace, it.name_any()))));
    let by_hand = job.spec.iter().filter(|spec| spec.manual_selector == Some(true));
    let selector = by_hand.filter_map(|spec| Selector::try_from(spec.selector.clone()?).ok());
    annotations.extend(selector.map(|selector| (SELECTOR_ANNOTATION.into(), selector.to_string())));
    workload.finalizers_mut().push(IN_USE_FINALIZER.into());
    workload.owner_references_mut().extend(job.controller_owner_ref(&()));
    workload
}

/// A job that runs has its flavors in its template, so a Workload for more of its pods takes the earlier one's.
pub fn resized(workload: &Workload, count: i32) -> Vec<PodSet> {
    workload.spec.pod_sets.iter().map(|set| PodSet { count, ..set.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_orphan_of_kueues_is_tended_unless_it_is_of_another_kind_or_cluster() {
        let uid_of = |name: &str, label: &str| {
            let metadata = json!({ "namespace": "n", "name": name, "labels": { JOB_UID_LABEL: "u", label: "" } });
            owner(&serde_json::from_value(json!({ "metadata": metadata, "spec": { "podSets": [] } })).unwrap())
                .map(|it| it.uid)
        };
        assert_eq!(
            [uid_of("job-a-1", "x"), uid_of("jobset-a-1", "x"), uid_of("job-a-1", ORIGIN_LABEL)],
            [Some("u".into()), None, None]
        );
    }
}
