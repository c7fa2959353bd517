//! The Workload that stands for a job.

use berth_api::{
    kueue::{Opaque, PodSet, Ranks, TopologyRequest, Workload, WorkloadSpec},
    names::{self, IN_USE_FINALIZER, JOB_UID_LABEL, ORIGIN_LABEL, REPLACES_ANNOTATION, SLICE_NAME_ANNOTATION},
};
use berth_planner::Key;
use k8s_openapi::{
    api::core::v1::PodTemplateSpec,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::{Resource, ResourceExt, core::Selector};
use serde_json::json;

use super::{
    JobId, gated,
    labels::{self, OWNER_LABEL},
};
use crate::kinds::{self, ELASTIC, Gates, Job, Kinds};

/// Unlike an owner reference, this outlasts a deletion that orphans the job's pods.
const OWNER_ANNOTATION: &str = "kueue.x-k8s.io/job-owner-name";
/// A job's `spec.selector`, if it was set by hand. Its pods may have to be found after it has gone.
const SELECTOR_ANNOTATION: &str = "berth.dev/pod-selector";
const BATCH_JOB: &str = "batch/job";

/// Fixed by the job, and by the Workload that this one grows from, so that a second cannot be created.
pub fn name(kind: &str, name: &str, uid: &str, older: Option<&Workload>) -> String {
    let seed = format!("{uid}{}", older.and_then(ResourceExt::uid).unwrap_or_default());
    names::shorten(&format!("{}-{name}-{}", kind.to_lowercase(), names::short_hash(&seed, 5)), names::MAX_OBJECT_NAME)
}

/// Also of one that Kueue made. Those of kinds that are not queued are left alone.
pub fn owner(workload: &Workload, kinds: &Kinds) -> Option<JobId> {
    let (namespace, own_name) = (workload.namespace()?, workload.name_any());
    if labels::says_true(&workload.metadata, gated::IS_GROUP_ANNOTATION) {
        return Some(gated::group_id(&namespace, &own_name));
    }
    let pod = kinds.named(gated::POD).into_iter().filter(|it| it.gates == Some(Gates::Own));
    let mut all = kinds.queued().iter().filter(|it| it.suspend.is_some()).chain(pod);
    let (kind, name) = match workload.owner_references() {
        // A manager's copy has no job until it is admitted.
        [] if workload.labels().contains_key(ORIGIN_LABEL) => return None,
        // Kueue leaves no name in one whose job has gone. Any will do, as no job has that UID.
        [] => (
            all.find(|it| own_name.strip_prefix(&it.kind.to_lowercase()).is_some_and(|rest| rest.starts_with('-')))?,
            workload.annotations().get(OWNER_ANNOTATION).unwrap_or(&own_name),
        ),
        owners => all.find_map(|kind| {
            let owner = owners.iter().find(|it| it.kind == kind.kind && kinds::group(&it.api_version) == kind.group());
            Some((kind, &owner?.name))
        })?,
    };
    Some(JobId {
        kind: kind.name.clone(),
        key: Key::new(namespace, name),
        uid: workload.labels().get(JOB_UID_LABEL)?.clone(),
    })
}

/// The name of the Workload that it grows from.
pub fn older(workload: &Workload) -> Option<&str> {
    Some(workload.annotations().get(REPLACES_ANNOTATION)?.split_once('/')?.1)
}

/// The name that its pods have for it.
pub fn gang(workload: &Workload) -> String {
    workload.annotations().get(SLICE_NAME_ANNOTATION).cloned().unwrap_or_else(|| workload.name_any())
}

pub fn pod_selector(job: &JobId, workload: &Workload) -> String {
    let key = if job.kind == BATCH_JOB { "batch.kubernetes.io/controller-uid" } else { OWNER_LABEL };
    workload.annotations().get(SELECTOR_ANNOTATION).cloned().unwrap_or_else(|| format!("{key}={}", job.uid))
}

pub fn pod_set(name: &str, template: &PodTemplateSpec, count: i32, ranks: &Ranks) -> PodSet {
    let mut template = template.clone();
    let topology_request =
        topology(&template).ok().and_then(|it| TopologyRequest { ranks: ranks.clone(), ..it }.store());
    template
        .metadata
        .iter_mut()
        .flat_map(|it| &mut it.labels)
        .for_each(|all| all.retain(|key, _| !labels::is_own_label(key)));
    let template = Opaque(json!(template).as_object().cloned().unwrap_or_default());
    PodSet { name: name.into(), count, template, min_count: None, topology_request }
}

pub fn topology(template: &PodTemplateSpec) -> Result<TopologyRequest, String> {
    let annotations = template.metadata.as_ref().and_then(|it| it.annotations.as_ref());
    annotations.map_or(Ok(TopologyRequest::default()), TopologyRequest::annotated)
}

pub fn pod_sets(job: &Job) -> Vec<PodSet> {
    let least = labels::least_pods(&job.metadata).ok().flatten().filter(|_| job.kind.is_batch_job());
    let set = |it: &kinds::Set| PodSet {
        min_count: least.filter(|least| *least < it.count),
        ..pod_set(&it.name, &it.template, it.count, &it.ranks)
    };
    job.sets().iter().map(set).collect()
}

/// Whether the job, as it is now, would ask for the same pods.
pub fn has_pods_of(workload: &Workload, job: &Job) -> bool {
    let gist = |set: &PodSet| (set.count, set.min_count, set.pod_template().ok().map(|it| (topology(&it), it.spec)));
    let (old, new) = (&workload.spec.pod_sets, pod_sets(job));
    old.len() == new.len() && new.iter().all(|set| old.iter().any(|it| it.name == set.name && gist(it) == gist(set)))
}

/// With no owner, and without its priority. `meta` has the labels that say how it is queued.
pub fn plain(name: &str, meta: &ObjectMeta, pod_sets: Vec<PodSet>) -> Workload {
    let spec = WorkloadSpec {
        pod_sets,
        queue_name: labels::queue_name(meta).cloned().unwrap_or_default(),
        active: true,
        maximum_execution_time_seconds: labels::max_seconds(meta).ok().flatten(),
        ..WorkloadSpec::default()
    };
    let mut workload = Workload::new(name, spec);
    workload.metadata.namespace.clone_from(&meta.namespace);
    workload.labels_mut().extend(meta.uid.clone().map(|uid| (JOB_UID_LABEL.into(), uid)));
    let annotations = workload.annotations_mut();
    annotations.extend(labels::passed_on(meta));
    annotations.extend(meta.name.clone().map(|name| (OWNER_ANNOTATION.into(), name)));
    workload.finalizers_mut().push(IN_USE_FINALIZER.into());
    workload
}

pub fn new(job: &Job, older: Option<&Workload>) -> Workload {
    let name = name(&job.kind.kind, &job.name_any(), &job.uid().unwrap_or_default(), older);
    let mut workload = plain(&name, &job.metadata, older.map_or_else(|| pod_sets(job), |it| resized(it, job)));
    let (annotations, spec) = (workload.annotations_mut(), &job.json["spec"]);
    annotations.extend(job.is_elastic().then(|| (ELASTIC.into(), "true".into())));
    let namespace = job.namespace().unwrap_or_default();
    annotations.extend(older.map(|it| (REPLACES_ANNOTATION.into(), format!("{namespace}/{}", it.name_any()))));
    annotations.extend(older.map(|it| (SLICE_NAME_ANNOTATION.into(), gang(it))));
    let by_hand = (job.kind.is_batch_job() && spec["manualSelector"] == true).then(|| spec["selector"].clone());
    let selector = by_hand.and_then(|it| Selector::try_from(serde_json::from_value::<LabelSelector>(it).ok()?).ok());
    annotations.extend(selector.map(|selector| (SELECTOR_ANNOTATION.into(), selector.to_string())));
    workload.owner_references_mut().extend(job.controller_owner_ref(&job.kind.resource()));
    workload
}

/// A job that runs has its flavors in its templates, so a Workload for another number of its pods takes the earlier one's.
pub fn resized(workload: &Workload, job: &Job) -> Vec<PodSet> {
    let count = |set: &PodSet| job.sets().iter().find(|it| it.name == set.name).map_or(set.count, |it| it.count);
    workload.spec.pod_sets.iter().map(|set| PodSet { count: count(set), ..set.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_orphan_of_kueues_is_tended_unless_it_is_of_another_kind_or_cluster() {
        let kinds = Kinds::load("", None).unwrap();
        let kind_of = |name: &str, label: &str| {
            let metadata = json!({ "namespace": "n", "name": name, "labels": { JOB_UID_LABEL: "u", label: "" } });
            let workload = serde_json::from_value(json!({ "metadata": metadata, "spec": { "podSets": [] } })).unwrap();
            owner(&workload, &kinds).map(|it| it.kind).unwrap_or_default()
        };
        assert_eq!([kind_of("job-a-1", "x"), kind_of("jobset-a-1", "x")], [BATCH_JOB, "jobset.x-k8s.io/jobset"]);
        assert_eq!([kind_of("spark-a-1", "x"), kind_of("job-a-1", ORIGIN_LABEL)], [""; 2]);
    }
}
