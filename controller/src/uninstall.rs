//! Lets go of all that would wait for the controller for ever, once that is gone.

use anyhow::Result;
use berth_api::{
    kueue::{AdmissionCheck, ClusterQueue, ResourceFlavor, Topology, Workload},
    names::{EMPTIED_TAINT, HELD_TAINT, IN_USE_FINALIZER, TOPOLOGY_GATE},
    report::refusal,
};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::{
    jobs::{DEFAULT_QUEUE_LABEL, GATE, MANAGED_LABEL},
    kinds::ELASTIC,
    rival,
};

const PAGE: u32 = 250;

pub async fn run(client: &Client, kueues_lease: &str) -> Result<()> {
    edit(client, ApiResource::erase::<Node>(&()), |node| {
        let all = node.data["spec"]["taints"].as_array()?;
        let others = Vec::from_iter(all.iter().filter(|it| it["key"] != HELD_TAINT && it["key"] != EMPTIED_TAINT));
        (others.len() < all.len()).then(|| json!({ "spec": { "taints": others } }))
    })
    .await?;
    if rival::is_active(client, kueues_lease).await? {
        tracing::info!("Kueue is running, and its gates and finalizers stay");
        return Ok(());
    }
    edit(client, ApiResource::erase::<Namespace>(&()), |it| {
        it.labels().get(DEFAULT_QUEUE_LABEL).map(|_| json!({ "metadata": { "labels": { DEFAULT_QUEUE_LABEL: null } } }))
    })
    .await?;
    edit(client, ApiResource::erase::<Pod>(&()), |pod| {
        let all = pod.data["spec"]["schedulingGates"].as_array()?;
        let others = Vec::from_iter(
            all.iter().filter(|it| [GATE, ELASTIC, TOPOLOGY_GATE].iter().all(|gate| it["name"] != *gate)),
        );
        (others.len() < all.len()).then(
            || json!({ "metadata": { "labels": { MANAGED_LABEL: null } }, "spec": { "schedulingGates": others } }),
        )
    })
    .await?;
    let guarded = [
        ApiResource::erase::<Workload>,
        ApiResource::erase::<ClusterQueue>,
        ApiResource::erase::<ResourceFlavor>,
        ApiResource::erase::<AdmissionCheck>,
        ApiResource::erase::<Topology>,
    ];
    for resource in guarded {
        edit(client, resource(&()), |it| {
            let others = Vec::from_iter(it.finalizers().iter().filter(|it| *it != IN_USE_FINALIZER));
            (others.len() < it.finalizers().len()).then(|| json!({ "metadata": { "finalizers": others } }))
        })
        .await?;
    }
    Ok(())
}

/// A conflict fails the run, which the Job repeats.
async fn edit(client: &Client, resource: ApiResource, change: fn(&DynamicObject) -> Option<Value>) -> Result<()> {
    let mut page = ListParams::default().limit(PAGE);
    loop {
        let list = Api::<DynamicObject>::all_with(client.clone(), &resource).list(&page).await?;
        for (object, mut patch) in list.iter().filter_map(|it| Some((it, change(it)?))) {
            patch["metadata"]["resourceVersion"] = json!(object.resource_version());
            let api: Api<DynamicObject> = match object.namespace() {
                Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &resource),
                None => Api::all_with(client.clone(), &resource),
            };
            match api.patch_metadata(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await {
                Err(error) if refusal(&error) != Some(404) => return Err(error.into()),
                _ => tracing::info!(kind = resource.kind, name = object.name_any(), "let go"),
            }
        }
        page.continue_token = list.metadata.continue_.filter(|it| !it.is_empty());
        if page.continue_token.is_none() {
            return Ok(());
        }
    }
}
