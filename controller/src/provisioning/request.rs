//! Cluster Autoscaler's ProvisioningRequest: what is asked, and what its answers mean.

use std::collections::BTreeMap;

use berth_api::{
    kueue::{
        CheckState, MergePolicy, Named, PodSetAssignment, PodSetUpdate, ProvisioningRequestConfigSpec as Rules,
        Verdict, Workload, conditions,
    },
    names::{MAX_OBJECT_NAME, shorten},
};
use k8s_openapi::{
    api::core::v1::{Container, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta},
};
use kube::{CustomResource, Resource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::PARAMETER_PREFIX;
use crate::clock;

pub const MANAGED_LABEL: &str = "kueue.x-k8s.io/managed";
/// On the pods, so that the autoscaler makes no more nodes for them.
const CONSUME_ANNOTATION: &str = "autoscaling.x-k8s.io/consume-provisioning-request";
const CLASS_ANNOTATION: &str = "autoscaling.x-k8s.io/provisioning-class-name";

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(group = "autoscaling.x-k8s.io", version = "v1", kind = "ProvisioningRequest", namespaced)]
#[kube(status = "Status", schema = "disabled")]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    provisioning_class_name: String,
    pub pod_sets: Vec<Pods>,
    parameters: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pods {
    pub pod_template_ref: Named,
    count: i32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    conditions: Vec<Condition>,
    provisioning_class_details: BTreeMap<String, String>,
}

/// Pod sets that are asked for as one.
pub struct Group<'a> {
    names: Vec<&'a String>,
    count: i32,
    pub template: PodTemplateSpec,
    pub assignment: &'a PodSetAssignment,
}

/// Kueue's, so that a request outlasts a move between the two.
pub fn name(workload: &Workload, check: &CheckState) -> String {
    shorten(&format!("{}-{}-{}", workload.name_any(), check.name, attempt(check)), MAX_OBJECT_NAME)
}

fn attempt(check: &CheckState) -> i32 {
    check.retry_count.unwrap_or(0).saturating_add(1)
}

/// A claim counts as using the resource that it is charged as.
pub fn groups<'a>(workload: &'a Workload, rules: &Rules) -> Vec<Group<'a>> {
    let mut groups = Vec::<Group<'_>>::new();
    for assignment in workload.status.iter().flat_map(|it| &it.admission).flat_map(|it| &it.pod_set_assignments) {
        let Some(set) = workload.spec.pod_sets.iter().find(|set| set.name == assignment.name) else { continue };
        let (template, count) = (set.pod_template().unwrap_or_default(), assignment.count.unwrap_or(set.count));
        let lists =
            || containers(&template).flat_map(|it| &it.resources).flat_map(|it| [&it.requests, &it.limits]).flatten();
        let uses =
            |name: &String| assignment.resource_usage.contains_key(name) || lists().any(|it| it.contains_key(name));
        if count == 0 || !rules.managed_resources.is_empty() && !rules.managed_resources.iter().any(uses) {
            continue;
        }
        let is_alike = |other: &&mut Group<'_>| match rules
            .pod_set_merge_policy
            .filter(|_| other.assignment.flavors == assignment.flavors)
        {
            Some(MergePolicy::IdenticalPodTemplates) => other.template == template,
            Some(MergePolicy::IdenticalWorkloadSchedulingRequirements) => needs(&other.template) == needs(&template),
            None => false,
        };
        match groups.iter_mut().find(is_alike) {
            Some(group) => (group.count, _) = (group.count.saturating_add(count), group.names.push(&set.name)),
            None => groups.push(Group { names: vec![&set.name], count, template, assignment }),
        }
    }
    groups
}

fn containers(template: &PodTemplateSpec) -> impl Iterator<Item = &Container> {
    template.spec.iter().flat_map(|pod| pod.containers.iter().chain(pod.init_containers.iter().flatten()))
}

/// All that decides where a pod can run.
fn needs(template: &PodTemplateSpec) -> Value {
    let pod = template
        .spec
        .as_ref()
        .map(|it| json!([it.node_selector, it.tolerations, it.affinity, it.resources, it.resource_claims]));
    json!([pod, Vec::from_iter(containers(template).map(|it| &it.resources))])
}

pub fn metadata(name: &str, workload: &Workload) -> ObjectMeta {
    let (labels, owner) = (Some([(MANAGED_LABEL.into(), "true".into())].into()), workload.controller_owner_ref(&()));
    ObjectMeta {
        name: Some(name.into()),
        labels,
        owner_references: Some(Vec::from_iter(owner)),
        ..ObjectMeta::default()
    }
}

pub fn new(name: &str, workload: &Workload, rules: &Rules, groups: &[Group<'_>]) -> ProvisioningRequest {
    let own = workload
        .annotations()
        .iter()
        .filter_map(|(key, it)| Some((key.strip_prefix(PARAMETER_PREFIX)?.into(), it.clone())));
    let pods = |group: &Group<'_>| Pods {
        pod_template_ref: Named { name: shorten(&format!("ppt-{name}-{}", group.names[0]), MAX_OBJECT_NAME) },
        count: group.count,
    };
    let spec = Spec {
        provisioning_class_name: rules.provisioning_class_name.clone(),
        pod_sets: groups.iter().map(pods).collect(),
        parameters: rules.parameters.clone().into_iter().chain(own).collect(),
    };
    ProvisioningRequest { metadata: metadata(name, workload), spec, status: None }
}

pub fn is_for(request: &ProvisioningRequest, groups: &[Group<'_>]) -> bool {
    let total = |counts: &mut dyn Iterator<Item = i32>| counts.map(i64::from).sum::<i64>();
    total(&mut request.spec.pod_sets.iter().map(|it| it.count)) == total(&mut groups.iter().map(|it| it.count))
}

pub fn judge(
    request: &ProvisioningRequest,
    rules: &Rules,
    groups: &[Group<'_>],
    is_admitted: bool,
    check: &mut CheckState,
) {
    let status = request.status.clone().unwrap_or_default();
    let says = |kind| conditions::if_true(&status.conditions, kind).map(|it| format!("{kind}: {}", it.message));
    // Once its pods are there, nothing needs to be booked for them.
    if let Some(failure) = says("Failed").or(says("BookingExpired").filter(|_| !is_admitted)) {
        let retries = &rules.retry_strategy;
        let [base, max] =
            [retries.backoff_base_seconds, retries.backoff_max_seconds].map(|it| it.max(0).unsigned_abs());
        check.requeue_after_seconds = clock::back_off(attempt(check), base, max).try_into().ok();
        (check.state, check.message) =
            (if attempt(check) <= retries.backoff_limit_count { Verdict::Retry } else { Verdict::Rejected }, failure);
    } else if let Some(loss) = says("CapacityRevoked") {
        (check.state, check.message) = (Verdict::Rejected, loss);
    } else if let Some(success) = says("Provisioned") {
        let selectors = rules.pod_set_updates.iter().flat_map(|it| &it.node_selector);
        let detail = |key| status.provisioning_class_details.get(key).cloned();
        let node_selector = selectors
            .filter_map(|it| Some((it.key.clone(), detail(&it.value_from_provisioning_class_detail)?)))
            .collect();
        let annotations = [
            (CONSUME_ANNOTATION.into(), request.name_any()),
            (CLASS_ANNOTATION.into(), request.spec.provisioning_class_name.clone()),
        ];
        let update = PodSetUpdate { annotations: annotations.into(), node_selector, ..PodSetUpdate::default() };
        let names = groups.iter().flat_map(|group| &group.names);
        check.pod_set_updates = names.map(|name| PodSetUpdate { name: (*name).clone(), ..update.clone() }).collect();
        (check.state, check.message) = (Verdict::Ready, success);
    } else if check.state == Verdict::Pending {
        let progress = conditions::find(&status.conditions, "Provisioned").map(|it| format!(": {}", it.message));
        check.message =
            format!("It waits for ProvisioningRequest {}{}", request.name_any(), progress.unwrap_or_default());
    }
}
