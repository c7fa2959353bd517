//! The one path by which decisions reach the API server.

use std::fmt;

use anyhow::{Context, Result};
use berth_api::kueue::{ClusterQueue, LocalQueue, Workload};
use berth_planner::{Decision, Key};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};

use crate::work_queue::Next;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ClusterQueue,
    LocalQueue,
    Workload,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub kind: Kind,
    pub key: Key,
}

impl Target {
    pub fn of(decision: &Decision) -> Self {
        let (kind, key) = match decision {
            Decision::Admit(key, _) | Decision::Deactivate(key) | Decision::Wait(key, _) => {
                (Kind::Workload, key.clone())
            }
            Decision::ClusterQueueStatus(name, _) => (Kind::ClusterQueue, Key::new("", name)),
            Decision::LocalQueueStatus(key, _) => (Kind::LocalQueue, key.clone()),
        };
        Self { kind, key }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.kind, self.key)
    }
}

#[derive(Clone)]
pub struct Write {
    /// Whether pods start or stop by it.
    pub urgent: bool,
    /// A merge patch of the status, with the version that it applies to.
    pub patch: serde_json::Value,
}

pub async fn write(client: &Client, target: Target, write: Write) -> Result<Next> {
    let namespaced = |resource| Api::namespaced_with(client.clone(), &target.key.namespace, &resource);
    let api: Api<DynamicObject> = match target.kind {
        Kind::ClusterQueue => Api::all_with(client.clone(), &ApiResource::erase::<ClusterQueue>(&())),
        Kind::LocalQueue => namespaced(ApiResource::erase::<LocalQueue>(&())),
        Kind::Workload => namespaced(ApiResource::erase::<Workload>(&())),
    };
    match api.patch_status(&target.key.name, &PatchParams::default(), &Patch::Merge(&write.patch)).await {
        Ok(_) if write.patch["status"].get("admission").is_some() => tracing::info!(workload = %target.key, "admitted"),
        Ok(_) => {}
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {}
        Err(error) => return Err(error).context("writing the status"),
    }
    Ok(Next::Done)
}
