use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Opaque, QueueLoad, StopPolicy, schema, those_set};

/// Where the queue's workloads go.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "kueue.x-k8s.io", version = "v1beta2", kind = "LocalQueue", namespaced)]
#[kube(shortname = "queue", shortname = "queues", shortname = "lq")]
#[kube(status = "LocalQueueStatus", doc = "A namespace's way into a ClusterQueue.")]
#[kube(printcolumn = r#"{"name":"ClusterQueue","type":"string","jsonPath":".spec.clusterQueue"}"#)]
#[kube(printcolumn = r#"{"name":"Pending Workloads","type":"integer","jsonPath":".status.pendingWorkloads"}"#)]
#[kube(printcolumn = r#"{"name":"Admitted Workloads","type":"integer","jsonPath":".status.admittedWorkloads"}"#)]
#[serde(rename_all = "camelCase")]
pub struct LocalQueueSpec {
    #[schemars(length(max = 253), regex(pattern = schema::NAME))]
    #[schemars(extend("x-kubernetes-validations" = [
        { "rule": "self == oldSelf", "message": "cannot be changed; delete the LocalQueue and create it again" }
    ]))]
    pub cluster_queue: String,
    #[serde(default)]
    pub stop_policy: StopPolicy,
    /// Not honoured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fair_sharing: Option<Opaque>,
}

impl LocalQueueSpec {
    pub fn unhonoured(&self) -> Vec<&'static str> {
        those_set([("spec.fairSharing", self.fair_sharing.is_some()), self.stop_policy.unhonoured()])
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalQueueStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::conditions")]
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub load: QueueLoad,
}
