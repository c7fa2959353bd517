use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Opaque, schema, those_set};
use crate::quantity::Quantity;

/// The quota, and who may use it in what order.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "kueue.x-k8s.io", version = "v1beta2", kind = "ClusterQueue", shortname = "cq")]
#[kube(status = "ClusterQueueStatus", doc = "A pool of quota, and the workloads that wait for it.")]
#[kube(printcolumn = r#"{"name":"Cohort","type":"string","jsonPath":".spec.cohortName"}"#)]
#[kube(printcolumn = r#"{"name":"Strategy","type":"string","jsonPath":".spec.queueingStrategy","priority":1}"#)]
#[kube(printcolumn = r#"{"name":"Pending Workloads","type":"integer","jsonPath":".status.pendingWorkloads"}"#)]
#[kube(
    printcolumn = r#"{"name":"Admitted Workloads","type":"integer","jsonPath":".status.admittedWorkloads","priority":1}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterQueueSpec {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub resource_groups: Vec<ResourceGroup>,
    #[serde(default)]
    pub queueing_strategy: QueueingStrategy,
    /// The namespaces that may use the queue: {} is all of them, and leaving it out is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::label_selector")]
    pub namespace_selector: Option<LabelSelector>,
    #[serde(default)]
    pub stop_policy: StopPolicy,
    /// Not honoured: the queue neither borrows nor lends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cohort_name: Option<String>,
    /// Only Never is honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preemption: Option<Preemption>,
    /// Matters only with borrowing or preemption. The first flavor that fits is taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flavor_fungibility: Option<Opaque>,
    /// Not honoured, so a queue that sets it admits nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admission_checks_strategy: Option<Opaque>,
    /// Not honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fair_sharing: Option<Opaque>,
    /// Not honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admission_scope: Option<Opaque>,
    /// Not honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrent_admission_policy: Option<Opaque>,
}

impl ClusterQueueSpec {
    pub fn unhonoured(&self) -> Vec<&'static str> {
        let quotas = || self.resource_groups.iter().flat_map(|group| &group.flavors).flat_map(|f| &f.resources);
        let preemption = self.preemption.clone().unwrap_or_default();
        let borrow = preemption.borrow_within_cohort.unwrap_or_default();
        those_set([
            ("spec.cohortName", self.cohort_name.is_some()),
            ("borrowingLimit", quotas().any(|quota| quota.borrowing_limit.is_some())),
            ("lendingLimit", quotas().any(|quota| quota.lending_limit.is_some())),
            ("spec.preemption.withinClusterQueue", preemption.within_cluster_queue != PreemptionPolicy::Never),
            ("spec.preemption.reclaimWithinCohort", preemption.reclaim_within_cohort != PreemptionPolicy::Never),
            ("spec.preemption.borrowWithinCohort", borrow.policy != PreemptionPolicy::Never),
            ("spec.flavorFungibility", self.flavor_fungibility.is_some()),
            ("spec.admissionChecksStrategy", self.admission_checks_strategy.is_some()),
            ("spec.fairSharing", self.fair_sharing.is_some()),
            ("spec.admissionScope", self.admission_scope.is_some()),
            ("spec.concurrentAdmissionPolicy", self.concurrent_admission_policy.is_some()),
            self.stop_policy.unhonoured(),
        ])
    }
}

/// Whether a workload that does not fit holds up those behind it (StrictFIFO) or lets them pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum QueueingStrategy {
    #[serde(rename = "StrictFIFO")]
    StrictFifo,
    #[default]
    #[serde(rename = "BestEffortFIFO")]
    BestEffortFifo,
}

/// Hold stops admissions. HoldAndDrain does too, but evicts nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum StopPolicy {
    #[default]
    None,
    Hold,
    HoldAndDrain,
}

impl StopPolicy {
    pub(super) fn unhonoured(self) -> (&'static str, bool) {
        ("the drain of spec.stopPolicy HoldAndDrain", self == Self::HoldAndDrain)
    }
}

/// Resources that a pod set takes from one and the same flavor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceGroup {
    #[schemars(length(min = 1, max = 64))]
    pub covered_resources: Vec<String>,
    /// Tried in this order.
    #[schemars(length(min = 1, max = 64))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub flavors: Vec<FlavorQuotas>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FlavorQuotas {
    #[schemars(length(max = 253), regex(pattern = schema::NAME))]
    pub name: String,
    /// One entry for each covered resource.
    #[schemars(length(min = 1, max = 64))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub resources: Vec<ResourceQuota>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceQuota {
    pub name: String,
    /// The most that the queue's admitted workloads may hold together.
    pub nominal_quota: Quantity,
    /// Not honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub borrowing_limit: Option<Quantity>,
    /// Not honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lending_limit: Option<Quantity>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Preemption {
    #[serde(default)]
    pub within_cluster_queue: PreemptionPolicy,
    #[serde(default)]
    pub reclaim_within_cohort: PreemptionPolicy,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub borrow_within_cohort: Option<BorrowWithinCohort>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BorrowWithinCohort {
    #[serde(default)]
    pub policy: PreemptionPolicy,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_priority_threshold: Option<i32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PreemptionPolicy {
    #[default]
    Never,
    LowerPriority,
    LowerOrNewerEqualPriority,
    Any,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterQueueStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub load: QueueLoad,
}

/// What waits in a queue, and what holds its quota.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueueLoad {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pending_workloads: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserving_workloads: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admitted_workloads: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flavors_reservation: Option<Vec<FlavorUsage>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flavors_usage: Option<Vec<FlavorUsage>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FlavorUsage {
    pub name: String,
    pub resources: Vec<ResourceUsage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ResourceUsage {
    pub name: String,
    pub total: Quantity,
}
