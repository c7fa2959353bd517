use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::PodTemplateSpec, apimachinery::pkg::apis::meta::v1::Condition};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Opaque, schema, those_set};
use crate::quantity::Quantity;

/// What the workload needs, and where it waits.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "kueue.x-k8s.io", version = "v1beta2", kind = "Workload", namespaced)]
#[kube(shortname = "kwl", shortname = "kueueworkload", shortname = "kueueworkloads")]
#[kube(status = "WorkloadStatus", doc = "Pods that are admitted together. Each queued job has one.")]
#[kube(printcolumn = r#"{"name":"Queue","type":"string","jsonPath":".spec.queueName"}"#)]
#[kube(printcolumn = r#"{"name":"Reserved in","type":"string","jsonPath":".status.admission.clusterQueue"}"#)]
#[kube(
    printcolumn = r#"{"name":"Admitted","type":"string","jsonPath":".status.conditions[?(@.type=='Admitted')].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Finished","type":"string","jsonPath":".status.conditions[?(@.type=='Finished')].status"}"#
)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadSpec {
    #[schemars(length(min = 1, max = 18))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub pod_sets: Vec<PodSet>,
    /// A LocalQueue in the same namespace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub queue_name: String,
    /// Higher is admitted first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// Where the priority came from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_ref: Option<PriorityClassRef>,
    /// False stops the workload and keeps it out of the queue.
    #[serde(default = "yes")]
    pub active: bool,
    /// Not honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maximum_execution_time_seconds: Option<i32>,
    /// Not honoured.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub preemption_gates: Vec<Opaque>,
}

impl WorkloadSpec {
    pub fn unhonoured(&self) -> Vec<&'static str> {
        those_set([
            ("spec.maximumExecutionTimeSeconds", self.maximum_execution_time_seconds.is_some()),
            ("spec.preemptionGates", !self.preemption_gates.is_empty()),
            ("spec.podSets[].minCount", self.pod_sets.iter().any(|set| set.min_count.is_some())),
            ("spec.podSets[].topologyRequest", self.pod_sets.iter().any(|set| set.topology_request.is_some())),
        ])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PriorityClassRef {
    pub group: String,
    pub kind: String,
    pub name: String,
}

/// Pods that are alike.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodSet {
    #[serde(default = "PodSet::default_name")]
    #[schemars(length(max = 63), regex(pattern = schema::NAME))]
    pub name: String,
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub count: i32,
    /// A pod template.
    pub template: Opaque,
    /// Not honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_count: Option<i32>,
    /// Not honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topology_request: Option<Opaque>,
}

impl PodSet {
    pub fn default_name() -> String {
        "main".to_owned()
    }

    /// Decoded apart from the Workload, so that a bad template cannot hide the quota that a workload holds.
    pub fn pod_template(&self) -> serde_json::Result<PodTemplateSpec> {
        PodTemplateSpec::deserialize(&self.template.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct WorkloadStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admission: Option<Admission>,
}

/// The quota that the workload holds, until it finishes or this is removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Admission {
    pub cluster_queue: String,
    #[schemars(length(max = 18))]
    pub pod_set_assignments: Vec<PodSetAssignment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct PodSetAssignment {
    #[serde(default = "PodSet::default_name")]
    pub name: String,
    /// The flavor of each resource.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub flavors: BTreeMap<String, String>,
    /// What all the pods take together, their claims included.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub resource_usage: BTreeMap<String, Quantity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<i32>,
}

fn yes() -> bool {
    true
}

fn one() -> i32 {
    1
}
