//! What each load begins with.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use kube::{Client, api::PostParams, core::Request};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{DEEP, Load, WAITING};

pub const GANGS: usize = 500;
pub const GPU: &str = "nvidia.com/gpu";
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const QUEUES: &str = "/apis/kueue.x-k8s.io/v1beta2";
pub const RACK: &str = "example.com/rack";
const GANG_SIZE: usize = 8;
const NODES: usize = 4096;
const RACK_SIZE: usize = 32;
/// Requests at a time.
const WIDTH: usize = 16;

pub async fn in_parallel(all: impl Iterator<Item = impl Future<Output = Result<()>>>) -> Result<()> {
    stream::iter(all).buffer_unordered(WIDTH).try_collect().await
}

pub fn workload_name(index: usize) -> String {
    format!("workload-{index:04}")
}

/// A placement for one gang that leaves room for all.
pub fn nodes_of(gang: usize) -> Vec<String> {
    (gang * GANG_SIZE..(gang + 1) * GANG_SIZE).map(node_name).collect()
}

fn node_name(index: usize) -> String {
    format!("node-{index}")
}

pub async fn prepare(client: &Client, load: Load) -> Result<()> {
    let create = async |path: &str, object: Value| {
        let request = Request::new(path).create(&PostParams::default(), serde_json::to_vec(&object)?)?;
        client.request::<IgnoredAny>(request).await?;
        Ok(())
    };
    let add = async |plural: &str, kind: &str, name: &str, spec: Value| {
        let metadata = json!({ "name": name });
        let object =
            json!({ "apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": metadata, "spec": spec });
        create(&format!("{QUEUES}/{plural}"), object).await
    };
    let (count, resource, quota, flavor, set) = match load {
        Load::Baseline => return Ok(()),
        Load::Deep => (DEEP, "cpu", DEEP, json!({}), pod_set(1, "cpu", "1")),
        Load::Reaction | Load::Failover => (WAITING + 1, "cpu", 1, json!({}), pod_set(1, "cpu", "1")),
        Load::Big => {
            in_parallel((0..NODES).map(|index| create("/api/v1/nodes", node(index)))).await?;
            let levels = [RACK, HOSTNAME].map(|it| json!({ "nodeLabel": it }));
            add("topologies", "Topology", "racks", json!({ "levels": levels })).await?;
            let mut set = pod_set(GANG_SIZE, GPU, "8");
            set["topologyRequest"] = json!({ "required": RACK });
            (GANGS, GPU, NODES * 8, json!({ "nodeLabels": { "pool": "gpu" }, "topologyName": "racks" }), set)
        }
    };
    add("resourceflavors", "ResourceFlavor", "flavor", flavor).await?;
    let flavors = json!([{ "name": "flavor", "resources": [{ "name": resource, "nominalQuota": quota }] }]);
    let groups = json!([{ "coveredResources": [resource], "flavors": flavors }]);
    add("clusterqueues", "ClusterQueue", "queue", json!({ "namespaceSelector": {}, "resourceGroups": groups })).await?;
    add("namespaces/default/localqueues", "LocalQueue", "queue", json!({ "clusterQueue": "queue" })).await?;
    let spec = json!({ "queueName": "queue", "priority": 0, "podSets": [set] });
    let workload =
        async |index| add("namespaces/default/workloads", "Workload", &workload_name(index), spec.clone()).await;
    in_parallel((0..count).map(workload)).await
}

fn pod_set(count: usize, resource: &str, amount: &str) -> Value {
    let resources = json!({ "requests": { resource: amount }, "limits": { resource: amount } });
    // The API server taints each new node, and nothing here takes that off.
    let tolerations = json!([{ "key": "node.kubernetes.io/not-ready", "operator": "Exists" }]);
    let containers = json!([{ "name": "main", "image": "none", "resources": resources }]);
    let pod = json!({ "restartPolicy": "Never", "containers": containers, "tolerations": tolerations });
    json!({ "name": "main", "count": count, "template": { "spec": pod } })
}

fn node(index: usize) -> Value {
    let (name, room) = (node_name(index), json!({ "cpu": "96", "memory": "1Ti", "pods": "110", GPU: "8" }));
    let labels = json!({ "pool": "gpu", HOSTNAME: name, RACK: format!("rack-{}", index / RACK_SIZE) });
    let status =
        json!({ "capacity": room, "allocatable": room, "conditions": [{ "type": "Ready", "status": "True" }] });
    json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "labels": labels }, "status": status })
}
