//! Prepares and unprepares DRA claims. Either can be repeated, after a crash at any point.

use anyhow::{Context, Result, bail, ensure};
use berth_api::claim::{consumers, is_for_one_pod, takes};
use berth_proto::dra::v1::{Claim, Device};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult as Allocated, ResourceClaim};
use kube::{Api, ResourceExt};

use crate::{
    agent::{Agent, Books, patiently},
    cdi, inventory,
    ledger::{GpuClaim, Held, NicClaim},
    orphans, runtime,
    view::{Driver, gpu_name, nic_name},
};

/// One driver's part of a claim's allocation.
#[derive(Debug)]
struct Allocation {
    uid: String,
    name: String,
    devices: Vec<Allocated>,
    /// Its first consumer.
    pod_uid: String,
    shareable: bool,
}

/// The claim with this UID and `NAMESPACE/NAME`, if it still exists.
pub async fn fetch(agent: &Agent, uid: &str, name: &str) -> Result<Option<ResourceClaim>> {
    let (namespace, name) = name.split_once('/').context("it has no namespace")?;
    let object = patiently(Api::<ResourceClaim>::namespaced(agent.client.clone(), namespace).get_opt(name)).await?;
    Ok(object.filter(|object| object.metadata.uid.as_deref() == Some(uid)))
}

pub async fn prepare(agent: &Agent, driver: Driver, claim: &Claim) -> Result<Vec<Device>> {
    ensure!(!agent.wait_for(|view| view.machine.as_ref().map(|_| view.cdi_off)).await, runtime::CDI_OFF);
    let name = format!("{}/{}", claim.namespace, claim.name);
    let object = fetch(agent, &claim.uid, &name).await?.context("it was deleted")?;
    let allocation = Allocation::read(object, name, driver, &agent.arguments.node_name)?;
    let hold = async || match driver {
        Driver::Gpu => prepare_gpus(agent, &allocation).await,
        Driver::Nic => prepare_nics(agent, &allocation).await,
    };
    let cdi_ids = match hold().await {
        Err(error) if error.is::<Held>() => {
            orphans::release(agent).await.with_context(|| error.to_string())?;
            hold().await?
        }
        held => held?,
    };
    let device = |(allocated, cdi_id): (Allocated, Option<String>)| Device {
        // A container names the request, and not which of its alternatives was taken.
        request_names: allocated.request.split('/').take(1).map(String::from).collect(),
        pool_name: allocated.pool,
        device_name: allocated.device,
        cdi_device_ids: cdi_id.into_iter().collect(),
    };
    Ok(allocation.devices.into_iter().zip(cdi_ids).map(device).collect())
}

/// A claim that is not known has been unprepared already.
pub async fn unprepare(agent: &Agent, driver: Driver, uid: &str) -> Result<()> {
    match driver {
        Driver::Gpu => agent.books().await.update(|records| Ok(records.gpu_claims.remove(uid))).map(drop),
        Driver::Nic => release_nics(agent, &mut *agent.books().await, uid).await,
    }
}

impl Allocation {
    fn read(object: ResourceClaim, name: String, driver: Driver, node: &str) -> Result<Self> {
        let pod_uid = consumers(&object).next().cloned().unwrap_or_default();
        let shareable = !is_for_one_pod(&object);
        let (uid, status) = (object.uid().unwrap_or_default(), object.status.unwrap_or_default());
        let all = status.allocation.and_then(|allocation| allocation.devices).context("it is not allocated")?;
        if all.config.iter().flatten().filter_map(|config| config.opaque.as_ref()).any(|it| it.driver == driver.name())
        {
            bail!("Berth does not act on devices.config for {}; remove it from the claim or its class", driver.name());
        }
        let devices: Vec<_> =
            all.results.into_iter().flatten().filter(|result| result.driver == driver.name()).collect();
        if let Some(foreign) = devices.iter().find(|device| device.pool != node) {
            bail!("{} is a device of {}, not of this node", foreign.device, foreign.pool);
        }
        Ok(Self { uid, name, devices, pod_uid, shareable })
    }
}

async fn prepare_gpus(agent: &Agent, allocation: &Allocation) -> Result<Vec<Option<String>>> {
    let gpus = agent.wait_for(|view| view.gpus.clone()).await;
    let (mut ids, mut held) = (Vec::new(), Vec::new());
    for device in &allocation.devices {
        let gpu = gpus.cards.iter().find(|gpu| gpu_name(gpu) == device.device);
        let gpu = gpu.with_context(|| format!("{} does not answer; the Node's Events say why", device.device))?;
        ids.push(Some(cdi::gpu_id(&gpu.uuid)));
        held.extend(takes(device).then(|| gpu.uuid.clone()));
    }
    let mut books = agent.books().await;
    books
        .update(|records| records.hold_gpus(&allocation.uid, GpuClaim { name: allocation.name.clone(), gpus: held }))?;
    agent.cdi.write_gpus(&gpus)?;
    Ok(ids)
}

/// Only records the claim. The links move when the runtime has made the pod's network namespace.
async fn prepare_nics(agent: &Agent, allocation: &Allocation) -> Result<Vec<Option<String>>> {
    let (uid, wanted) = (&allocation.uid, allocation.devices.iter().filter(|device| takes(device)));
    if wanted.clone().next().is_none() {
        return Ok(vec![None; allocation.devices.len()]);
    }
    let mut books = agent.books().await;
    let is_current = |known: &NicClaim| known.nics.iter().map(nic_name).eq(wanted.clone().map(|it| &*it.device));
    if !books.records().nic_claims.get(uid).is_some_and(is_current) {
        release_nics(agent, &mut books, uid).await?;
        // The host may have readdressed a link, or come to depend on it, since the last scan.
        inventory::scan_machine(agent, &books).await?;
        let view = agent.view();
        let nics = wanted.map(|device| {
            let nic = view.nics().into_iter().find(|nic| nic_name(nic) == device.device);
            nic.cloned().with_context(|| format!("{} is gone from the host, or the host is using it", device.device))
        });
        let nics = nics.collect::<Result<_>>()?;
        let Allocation { name, pod_uid, shareable, .. } = allocation;
        let claim =
            NicClaim { name: name.clone(), pod_uid: pod_uid.clone(), shareable: *shareable, nics, sandbox: None };
        books.update(|records| records.hold_nics(uid, claim))?;
    }
    let nics = &books.records().nic_claims[uid].nics;
    agent.cdi.write_nics(uid, nics)?;
    let id =
        |device: &Allocated| nics.iter().find(|nic| nic_name(nic) == device.device).map(|nic| cdi::nic_id(uid, nic));
    Ok(allocation.devices.iter().map(id).collect())
}

/// The record goes last, and only when the host has everything back.
async fn release_nics(agent: &Agent, books: &mut Books, uid: &str) -> Result<()> {
    if books.records().nic_claims.contains_key(uid) {
        runtime::nics::detach(agent, books, uid).await?;
        agent.cdi.remove_nics(uid)?;
        if agent.view().node.is_some() {
            inventory::scan_machine(agent, books).await?;
        }
        books.update(|records| Ok(records.nic_claims.remove(uid)))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(driver: Driver, node: &str, config: Value) -> Result<Allocation> {
        let result = |driver, device| json!({ "driver": driver, "pool": "node-1", "device": device, "request": "r" });
        let results = [result("gpu.nvidia.com", "gpu-3"), result("dra.net", "pci-0000-91-00-0"), result("other", "x")];
        let status = json!({ "allocation": { "devices": { "results": results, "config": config } } });
        let object = serde_json::from_value(json!({ "metadata": { "uid": "u" }, "status": status })).unwrap();
        Allocation::read(object, "team/claim".into(), driver, node)
    }

    #[test]
    fn other_drivers_results_and_configs_are_ignored_but_ours_are_refused() {
        let config = json!([{ "source": "FromClaim", "opaque": { "driver": "dra.net", "parameters": {} } }]);
        let devices = read(Driver::Gpu, "node-1", config.clone()).unwrap().devices;
        assert_eq!(Vec::from_iter(devices.iter().map(|it| &it.device)), ["gpu-3"]);
        assert!(read(Driver::Nic, "node-1", config).unwrap_err().to_string().contains("devices.config for dra.net"));
    }

    #[test]
    fn a_claim_of_another_node_is_refused() {
        assert!(read(Driver::Gpu, "node-2", Value::Null).unwrap_err().to_string().contains("not of this node"));
    }
}
