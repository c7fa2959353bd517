//! Which of the device plugin's GPUs are in use. The kubelet never tells a plugin, so it is asked.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use berth_api::{names::GPU_RESOURCE, quantity};
use berth_proto::{
    grpc,
    pod_resources::{self, ListRequest, pod_resources_lister_client::PodResourcesListerClient},
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::{
    agent::{Agent, patiently},
    node,
};

/// `None` if any GPU might be.
pub async fn gpus_in_use(agent: &Agent) -> Result<Option<BTreeSet<String>>> {
    let bound = node::pods(agent).await?;
    if agent.gpu_users.any_stray(&bound) == Some(true) {
        return Ok(None);
    }
    let socket = agent.arguments.kubelet_dir.join("pod-resources/kubelet.sock");
    let list =
        async { anyhow::Ok(PodResourcesListerClient::new(grpc::connect(&socket).await?).list(ListRequest {}).await?) };
    let known = patiently(list).await.with_context(|| format!("asking the kubelet at {}", socket.display()))?;
    Ok(account(&bound, &known.into_inner().pods))
}

/// The kubelet's list lacks a pod that it has yet to admit, and all of them just after it starts. So it is believed
/// only if it has every pod that the API server says wants a GPU here. It leaves out the devices of init
/// containers, which go on to the other containers unless those ask for fewer.
fn account(bound: &[Pod], known: &[pod_resources::Pod]) -> Option<BTreeSet<String>> {
    let gpus_of = |pod: &pod_resources::Pod| -> BTreeSet<String> {
        let devices = pod.containers.iter().flat_map(|container| &container.devices);
        devices.filter(|it| it.resource_name == GPU_RESOURCE).flat_map(|it| it.device_ids.clone()).collect()
    };
    let accounted = |pod: &Pod| {
        let listed =
            known.iter().find(|it| it.name == pod.name_any() && Some(&it.namespace) == pod.metadata.namespace.as_ref());
        listed.map_or(0, |it| gpus_of(it).len() as u128) >= largest_limit(pod)
    };
    bound.iter().all(accounted).then(|| known.iter().flat_map(gpus_of).collect())
}

/// The most GPUs that any one of a pod's containers has from the device plugin.
fn largest_limit(pod: &Pod) -> u128 {
    let by_dra = pod.status.as_ref().is_some_and(|status| status.extended_resource_claim_status.is_some());
    let containers =
        pod.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
    let limits = containers.filter_map(|container| container.resources.as_ref()?.limits.as_ref()?.get(GPU_RESOURCE));
    limits.filter(|_| !by_dra).filter_map(|limit| quantity::parse(&limit.0).ok()).max().unwrap_or(0) / 1000
}

#[cfg(test)]
mod tests {
    use berth_proto::pod_resources::{Container, Devices};
    use serde_json::json;

    use super::*;

    fn in_use(init: u8, main: u8, listed: &[&str]) -> Option<Vec<String>> {
        let containers = |gpus| json!([{ "resources": { "limits": { GPU_RESOURCE: gpus } } }]);
        let spec = json!({ "initContainers": containers(init), "containers": containers(main) });
        let pod =
            serde_json::from_value(json!({ "metadata": { "namespace": "n", "name": "p" }, "spec": spec })).unwrap();
        let device_ids = listed.iter().map(|id| id.to_string()).collect();
        let container =
            Container { name: "c".into(), devices: vec![Devices { resource_name: GPU_RESOURCE.into(), device_ids }] };
        let known = pod_resources::Pod { namespace: "n".into(), name: "p".into(), containers: vec![container] };
        account(&[pod], &[known]).map(Vec::from_iter)
    }

    #[test]
    fn the_kubelet_is_believed_only_when_it_accounts_for_every_pod() {
        assert_eq!(in_use(0, 1, &["GPU-3"]), Some(vec!["GPU-3".into()]));
        assert_eq!(in_use(0, 0, &[]), Some(Vec::new()));
        assert_eq!(in_use(0, 1, &[]), None);
        assert_eq!(in_use(2, 1, &["GPU-3"]), None);
    }
}
