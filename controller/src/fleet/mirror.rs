//! Gives a job or a pod on the manager the status of its twin.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};
use serde_json::{Value, json};

use super::parcel::is_twin;
use crate::{
    config::Config,
    jobs::{JobId, gated},
    kinds::Job,
    patch::difference,
};

/// A Job can never lose these, and its twin may yet be given up for another.
const PORTENTS: [&str; 2] = ["FailureTarget", "SuccessCriteriaMet"];

async fn write(client: &Client, kind: &ApiResource, object: &impl ResourceExt, old: &Value, new: Value) -> Result<()> {
    if *old != new && !new.is_null() {
        let patch =
            json!({ "metadata": { "resourceVersion": object.resource_version() }, "status": difference(old, new) });
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), &object.namespace().unwrap_or_default(), kind);
        api.patch_status(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch))
            .await
            .context("mirroring its status")?;
    }
    Ok(())
}

pub async fn job(client: &Client, job: &Job, twin: &Job) -> Result<()> {
    let (old, mut new) = (&job.json["status"], twin.json["status"].clone());
    if job.kind.is_batch_job() && new.is_object() {
        new = batch_status(old, new, twin.outcome().is_some());
    }
    if job.outcome().is_none() { write(client, &job.kind.resource(), &**job, old, new).await } else { Ok(()) }
}

/// The API server lets no count fall and no start time change, though the Job may have started again in another cluster.
fn batch_status(old: &Value, mut new: Value, has_ended: bool) -> Value {
    for count in
        ["succeeded", "failed"].into_iter().filter(|it| old[it].as_i64() > new[it].as_i64()).collect::<Vec<_>>()
    {
        new[count] = old[count].clone();
    }
    if !old["startTime"].is_null() {
        new["startTime"] = old["startTime"].clone();
    }
    if let Some(all) = new.get_mut("conditions").and_then(Value::as_array_mut).filter(|_| !has_ended) {
        all.retain(|it| PORTENTS.iter().all(|kind| it["type"] != *kind));
    }
    new
}

/// The pod stays behind its gate.
pub async fn pod(client: &Client, pod: &Pod, twin: &Pod) -> Result<()> {
    let Some(status) = twin.status.clone().filter(|_| gated::is_alive(pod)) else { return Ok(()) };
    set_pod(client, pod, status).await
}

async fn set_pod(client: &Client, pod: &Pod, status: PodStatus) -> Result<()> {
    let PodStatus { qos_class, resource_claim_statuses, observed_generation, .. } =
        pod.status.clone().unwrap_or_default();
    let new = PodStatus {
        qos_class,
        resource_claim_statuses,
        observed_generation,
        extended_resource_claim_status: None,
        ..status
    };
    write(client, &ApiResource::erase::<Pod>(&()), pod, &json!(pod.status), json!(new)).await
}

/// Only of the twins that have succeeded.
pub async fn successes(client: &Client, config: &Config, id: &JobId, twins: Vec<DynamicObject>) -> Result<()> {
    let twins = twins.into_iter().filter(|it| it.metadata.deletion_timestamp.is_none());
    if let Some(kind) = config.kinds.named(&id.kind).filter(|it| it.gates.is_none()) {
        for twin in twins.map(|it| Job::new(&config.kinds, kind, it)).filter(|it| it.outcome() == Some(true)) {
            let Some(own) = read(client, config, id).await? else { break };
            job(client, &own, &twin).await?;
        }
        return Ok(());
    }
    let pods = gated::members(client, id).await?;
    for twin in twins.filter_map(|it| it.try_parse::<Pod>().ok()).filter(|it| gated::phase(it) == "Succeeded") {
        if let Some(own) = pods.iter().find(|it| is_twin(&twin, it)) {
            pod(client, own, &twin).await?;
        }
    }
    Ok(())
}

async fn read(client: &Client, config: &Config, id: &JobId) -> Result<Option<Job>> {
    let Some(kind) = config.kinds.named(&id.kind) else { return Ok(None) };
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), &id.key.namespace, &kind.resource());
    let object = api.get_opt(&id.key.name).await?.filter(|it| it.metadata.uid.as_ref() == Some(&id.uid));
    Ok(object.map(|it| Job::new(&config.kinds, kind, it)))
}

/// A Job without this is shown as running, and Kubernetes does not set it in one that it leaves alone.
pub fn suspended() -> Value {
    json!({ "conditions": [{ "type": "Suspended", "status": "True", "reason": "Queued", "message": "It waits for a worker" }] })
}

/// For one that has left its cluster: nothing of it runs.
pub async fn clear(client: &Client, config: &Config, id: &JobId) -> Result<()> {
    let Some(kind) = config.kinds.named(&id.kind).filter(|it| it.gates.is_none()) else {
        for pod in gated::members(client, id).await?.iter().filter(|it| gated::is_alive(it)) {
            set_pod(client, pod, PodStatus { phase: Some("Pending".into()), ..PodStatus::default() }).await?;
        }
        return Ok(());
    };
    let Some(job) = read(client, config, id).await?.filter(|it| it.is_for_fleet() && it.outcome().is_none()) else {
        return Ok(());
    };
    let new = if kind.is_batch_job() { batch_status(&job.json["status"], suspended(), false) } else { json!({}) };
    write(client, &kind.resource(), &*job, &job.json["status"], new).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_starts_again_elsewhere_keeps_what_it_may_not_lose() {
        let old = json!({ "startTime": "first", "failed": 2, "succeeded": 1, "active": 3 });
        let new = json!({ "startTime": "second", "succeeded": 4, "conditions": [{ "type": "FailureTarget" }] });
        let expected = json!({ "startTime": "first", "failed": 2, "succeeded": 4, "conditions": [] });
        assert_eq!(batch_status(&old, new.clone(), false), expected);
        assert_eq!(batch_status(&old, new.clone(), true)["conditions"], new["conditions"]);
    }
}
