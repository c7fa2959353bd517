//! Keeps one driver's ResourceSlices for this node equal to its devices.
//!
//! The slices are watched, because the kubelet deletes them whenever it starts.

use std::{pin::pin, sync::Arc};

use anyhow::{Context, Result};
use berth_api::{
    names::{MAX_OBJECT_NAME, shorten},
    report::{describe, refusal},
};
use futures::StreamExt;
use k8s_openapi::{
    api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams},
    runtime::{WatchStreamExt, reflector, watcher},
};
use tokio::time::sleep;

use super::{RETRY, devices};
use crate::{
    agent::{Agent, patiently},
    probes::Milestone,
    view::{Driver, Node},
};

const MAX_DEVICES: usize = 128;

pub fn selector(agent: &Agent, driver: Driver) -> String {
    format!("spec.nodeName={},spec.driver={}", agent.arguments.node_name, driver.name())
}

pub async fn keep(agent: Arc<Agent>, driver: Driver) -> Result<()> {
    let api = Api::<ResourceSlice>::all(agent.client.clone());
    let (store, writer) = reflector::store();
    let config = watcher::Config::default().fields(&selector(&agent, driver));
    let mut events = pin!(watcher(api.clone(), config).default_backoff().reflect(writer));
    let (mut views, mut listed, mut failed) = (agent.views(), false, false);
    loop {
        tokio::select! {
            event = events.next() => match event.context("the watch of ResourceSlices ended")? {
                Ok(event) => listed |= matches!(event, watcher::Event::InitDone),
                Err(error) => tracing::warn!(error = describe(&error), "cannot watch ResourceSlices"),
            },
            changed = views.changed() => changed?,
            () = sleep(RETRY), if failed => {}
        }
        let view = agent.view();
        let (true, Some(node), Some(devices)) = (listed, &view.node, devices::of(&view, driver)) else { continue };
        let stored: Vec<_> = store.state().iter().map(|slice| ResourceSlice::clone(slice)).collect();
        let written = match revise(node, driver, &devices, &stored) {
            Some(slices) => patiently(write(&api, slices, &stored)).await,
            None => Ok(()),
        };
        failed = written.is_err();
        match written {
            Ok(()) => agent.readiness.reach(Milestone::Published(driver)),
            // The watch has yet to show an earlier write.
            Err(error) if matches!(refusal(&*error), Some(404 | 409)) => {}
            Err(error) => {
                agent.report("PublishFailed", Some(format!("slices of {}: {}", driver.name(), describe(&*error)))).await
            }
        }
    }
}

/// The pool's next generation, or `None` if the stored one is right.
fn revise(node: &Node, driver: Driver, devices: &[Device], stored: &[ResourceSlice]) -> Option<Vec<ResourceSlice>> {
    let generation = stored.iter().map(|slice| slice.spec.pool.generation).max().unwrap_or(0);
    let is_stored = |slice: &ResourceSlice| {
        let owned = |old: &ResourceSlice| old.owner_references() == slice.owner_references();
        stored.iter().any(|old| old.name_any() == slice.name_any() && old.spec == slice.spec && owned(old))
    };
    let present = pool(node, driver, devices, generation);
    (present.len() != stored.len() || !present.iter().all(is_stored))
        .then(|| pool(node, driver, devices, generation + 1))
}

fn pool(node: &Node, driver: Driver, devices: &[Device], generation: i64) -> Vec<ResourceSlice> {
    let chunks = devices.chunks(MAX_DEVICES);
    let resource_slice_count = i64::try_from(chunks.len()).unwrap_or(i64::MAX);
    let owner = OwnerReference {
        api_version: "v1".into(),
        kind: "Node".into(),
        name: node.name.clone(),
        uid: node.uid.clone(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    let slice = |(index, devices): (usize, &[Device])| ResourceSlice {
        metadata: ObjectMeta {
            name: Some(shorten(&format!("{}-{}-{index}", node.name, driver.name()), MAX_OBJECT_NAME)),
            owner_references: Some(vec![owner.clone()]),
            ..ObjectMeta::default()
        },
        spec: ResourceSliceSpec {
            driver: driver.name().into(),
            node_name: Some(node.name.clone()),
            pool: ResourcePool { name: node.name.clone(), generation, resource_slice_count },
            devices: Some(devices.to_vec()),
            ..ResourceSliceSpec::default()
        },
    };
    chunks.enumerate().map(slice).collect()
}

async fn write(api: &Api<ResourceSlice>, slices: Vec<ResourceSlice>, stored: &[ResourceSlice]) -> kube::Result<()> {
    for old in stored.iter().filter(|old| slices.iter().all(|new| new.name_any() != old.name_any())) {
        api.delete(&old.name_any(), &DeleteParams::default()).await?;
    }
    for mut slice in slices {
        let name = slice.name_any();
        slice.metadata.resource_version =
            stored.iter().find(|old| old.name_any() == name).and_then(|old| old.resource_version());
        match slice.metadata.resource_version {
            Some(_) => api.replace(&name, &PostParams::default(), &slice).await?,
            None => api.create(&PostParams::default(), &slice).await?,
        };
        tracing::info!(slice = name, devices = slice.spec.devices.map_or(0, |devices| devices.len()), "published");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_changes_as_a_whole_and_only_when_it_must() {
        let devices: Vec<_> = (0..130).map(|n| Device { name: format!("d{n}"), ..Device::default() }).collect();
        let revised =
            |count: usize, stored: &[ResourceSlice]| revise(&Node::default(), Driver::Nic, &devices[..count], stored);
        let shape =
            |slices: Vec<ResourceSlice>| {
                Vec::from_iter(slices.into_iter().map(|it| {
                    (it.spec.pool.generation, it.spec.pool.resource_slice_count, it.spec.devices.unwrap().len())
                }))
            };
        let first = revised(130, &[]).unwrap();
        assert_eq!(shape(first.clone()), [(1, 2, 128), (1, 2, 2)]);
        assert_eq!((revised(130, &first), revised(0, &[])), (None, None));
        assert_eq!(shape(revised(129, &first).unwrap()), [(2, 2, 128), (2, 2, 1)]);
        assert_eq!(shape(revised(130, &first[..1]).unwrap()), [(2, 2, 128), (2, 2, 2)]);
        assert_eq!(revised(0, &first), Some(Vec::new()));
    }
}
