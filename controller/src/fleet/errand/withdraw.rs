//! Takes a job back from a worker.

use anyhow::Result;
use berth_api::{
    kueue::Workload,
    names::{POD_SET_LABEL, WORKLOAD_ANNOTATION},
    report::refusal,
};
use berth_planner::fleet::Answer;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{ApiResource, ListParams, Patch, PatchParams},
};
use serde_json::json;

use super::{AT_ONCE, Errand, SOON};
use crate::{
    fleet::mirror,
    jobs::{self, gated, labels::annotation},
};

impl Errand<'_> {
    /// Work that has succeeded meanwhile is not thrown away.
    pub(super) async fn recall(&mut self) -> Result<Option<Answer>> {
        let manager = self.session.manager;
        let workload = self.here::<Workload>().get_opt(&self.original.name).await?.filter(|it| self.is_here(it));
        if let Some(id) = workload.and_then(|it| jobs::owner(&it, &manager.config.kinds)) {
            mirror::successes(
                manager.client,
                manager.config,
                &id,
                self.twins().await?.map(|it| it.1).unwrap_or_default(),
            )
            .await?;
        }
        Ok(self.withdraw().await?.then_some(Answer::Gone))
    }

    /// Returns whether all is gone.
    pub(super) async fn withdraw(&mut self) -> Result<bool> {
        let mut is_gone = true;
        if let Some((kind, twins)) = self.twins().await? {
            is_gone = kind.kind == "Pod" || twins.is_empty();
            let staying = twins.iter().filter(|it| it.metadata.deletion_timestamp.is_none());
            stream::iter(staying).map(Ok).try_for_each_concurrent(AT_ONCE, |it| self.delete(&kind, it)).await?;
            // Kueue takes its finalizer off a pod only while that has a Workload.
            for pod in twins.iter().filter(|it| it.finalizers().iter().any(|it| it == gated::MANAGED_LABEL)) {
                let patch = json!({ "metadata": { "$deleteFromPrimitiveList/finalizers": [gated::MANAGED_LABEL] } });
                _ = self
                    .there::<Pod>()
                    .patch_metadata(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch))
                    .await;
            }
        }
        let copies = self.there::<Workload>();
        let copy = copies.get_metadata_opt(&self.copy.name).await?.filter(|it| self.session.is_own(&it.metadata));
        if let Some(copy) = copy.as_ref().filter(|it| it.metadata.deletion_timestamp.is_none()) {
            self.delete(&ApiResource::erase::<Workload>(&()), copy).await?;
        }
        let pods = self
            .there::<Pod>()
            .list(&ListParams::default().labels(POD_SET_LABEL).fields("status.phase!=Succeeded,status.phase!=Failed"))
            .await?;
        is_gone &= !pods
            .iter()
            .any(|it| gated::is_alive(it) && annotation(&it.metadata, WORKLOAD_ANNOTATION) == Some(&self.copy.name));
        if let Some(copy) = copy.filter(|it| is_gone && !it.finalizers().is_empty()) {
            let patch = Patch::Merge(json!({ "metadata": { "uid": copy.uid(), "finalizers": null } }));
            let freed = copies.patch_metadata(&self.copy.name, &PatchParams::default(), &patch).await;
            freed.map(drop).or_else(|error| if refusal(&error) == Some(404) { Ok(()) } else { Err(error) })?;
        }
        if !is_gone {
            self.come_back_in(SOON * 2);
        }
        Ok(is_gone)
    }
}
