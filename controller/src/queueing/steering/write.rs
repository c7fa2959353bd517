//! What is done to a pod to lead it to its seat.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::{
    listing,
    names::{self, HELD_TAINT, MAX_OBJECT_NAME, RAIL, RAILS_ANNOTATION, SHARE_CLASS, TOPOLOGY_GATE},
    quantity::format_bytes,
    report::refusal,
};
use berth_planner::{Key, Labels};
use futures::{TryStreamExt, future};
use k8s_openapi::{
    api::{
        core::v1::{Pod, Toleration},
        resource::v1::{CELDeviceSelector, CapacityRequirements, DeviceSelector, ResourceClaim},
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::{claims::at_least, clock, work_queue::Next};

/// Without it, a Job does not count a pod that is deleted as one that failed.
const TRACKING_FINALIZER: &str = "batch.kubernetes.io/job-tracking";
/// On a claim from a template: the pod's name for it.
const CLAIM_NAME_ANNOTATION: &str = "resource.kubernetes.io/pod-claim-name";
/// For Kubernetes to make a pod's claims.
const CLAIM_POLL: Duration = Duration::from_millis(200);
const CLAIM_TIME: Duration = Duration::from_secs(20);
const EVICTION_POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    /// Opens its gate. Its claims are first narrowed to any `rails`, and its shares of cards enlarged to any `share`.
    Send { node_selector: Labels, annotations: Labels, rails: Vec<u32>, share: Option<u64>, is_held: bool },
    /// Lets its claims take any rail again.
    Widen,
    /// Deletes it, for another to be made.
    Withdraw,
    /// The same once its disruption budget allows.
    Evict,
    /// In place of an eviction that may have been half done.
    Stay,
    /// Records all its claims in its status. With a second owner, they stay there.
    Pin,
}

pub async fn write(client: &Client, key: &Key, uid: &str, step: Move) -> Result<Next> {
    let (pods, claims) =
        (Api::namespaced(client.clone(), &key.namespace), Api::namespaced(client.clone(), &key.namespace));
    match (Writing { pods, claims, name: &key.name, uid }).write(step).await {
        // Its next version is on its way.
        Err(error) if matches!(refusal(&*error), Some(404)) => Ok(Next::Done),
        result => result,
    }
}

struct Writing<'a> {
    pods: Api<Pod>,
    claims: Api<ResourceClaim>,
    name: &'a str,
    uid: &'a str,
}

impl Writing<'_> {
    async fn write(&self, step: Move) -> Result<Next> {
        match step {
            Move::Send { node_selector, mut annotations, rails, share, is_held } => {
                let list = Some(Vec::from_iter(rails.iter().map(u32::to_string)).join(",")).filter(|it| !it.is_empty());
                if (list.is_some() || share.is_some())
                    && !self.narrow(list.as_deref(), share).await.context("narrowing its claims")?
                {
                    return Ok(Next::After(CLAIM_POLL));
                }
                annotations.extend(list.map(|it| (RAILS_ANNOTATION.into(), it)));
                let gates = json!([{ "name": TOPOLOGY_GATE, "$patch": "delete" }]);
                let mut spec = json!({ "schedulingGates": gates });
                if is_held {
                    let mut all =
                        self.pods.get(self.name).await?.spec.and_then(|it| it.tolerations).unwrap_or_default();
                    let own = Toleration {
                        key: Some(HELD_TAINT.into()),
                        operator: Some("Exists".into()),
                        ..Toleration::default()
                    };
                    all.extend((!all.contains(&own)).then_some(own));
                    spec["tolerations"] = json!(all);
                }
                node_selector.into_iter().for_each(|(key, value)| spec["nodeSelector"][key] = value.into());
                self.patch(json!({ "metadata": { "annotations": annotations }, "spec": spec })).await?;
            }
            Move::Widen => {
                // The scheduler may be at work, so the old claim goes first: one that it has begun to allocate has another
                // version. Kubernetes would not make it again, as its cache still has the first that it made.
                for (name, old) in self.claims_of(&self.pods.get(self.name).await?).await?.into_iter().flatten() {
                    let is_free = old.finalizers().is_empty() && old.annotations().contains_key(RAILS_ANNOTATION);
                    if is_free && self.delete_claim(&old).await? {
                        self.give_claim(&name, &on_rails(&old, None)).await?;
                    }
                }
                self.patch(json!({ "metadata": { "annotations": { RAILS_ANNOTATION: null } } })).await?;
            }
            Move::Withdraw => {
                self.untrack().await?;
                self.pods.delete(self.name, &self.deletion(false)).await?;
            }
            Move::Evict => {
                let is_allowed = self.evict(true).await?;
                if is_allowed {
                    self.untrack().await?;
                }
                if !is_allowed || !self.evict(false).await.unwrap_or(false) {
                    return self.track().await.map(|()| Next::After(EVICTION_POLL));
                }
            }
            Move::Stay => self.track().await?,
            Move::Pin => self.pin().await.context("recording its claims")?,
        }
        Ok(Next::Done)
    }

    async fn pin(&self) -> kube::Result<()> {
        let record = |claim: &ResourceClaim| {
            let is_own = claim.owner_references().iter().any(|it| it.uid == self.uid);
            let is_used = claim.status.iter().flat_map(|it| &it.reserved_for).flatten().any(|it| it.uid == self.uid);
            let name = claim.annotations().get(CLAIM_NAME_ANNOTATION).filter(|_| is_own && is_used)?;
            Some(json!({ "name": name, "resourceClaimName": claim.name_any() }))
        };
        let claims = listing::all(self.claims.clone());
        let records: Vec<_> = claims.try_filter_map(|it| future::ok(record(&it))).try_collect().await?;
        let (metadata, status) = (json!({ "uid": self.uid }), json!({ "resourceClaimStatuses": records }));
        let pod = Patch::Apply(json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "status": status }));
        self.pods.patch_status(self.name, &PatchParams::apply("berth-controller").force(), &pod).await.map(drop)
    }

    fn deletion(&self, dry_run: bool) -> DeleteParams {
        let preconditions = Some(Preconditions { uid: Some(self.uid.into()), resource_version: None });
        DeleteParams { preconditions, dry_run, ..DeleteParams::default() }
    }

    /// Returns `false` if its disruption budget refuses.
    async fn evict(&self, dry_run: bool) -> Result<bool> {
        let options = json!(self.deletion(dry_run));
        let body = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": self.name }, "deleteOptions": options });
        match self.pods.create_subresource::<_, IgnoredAny>("eviction", self.name, &PostParams::default(), &body).await
        {
            Err(error) if refusal(&error) == Some(429) => Ok(false),
            result => result.map(|_| true).context("evicting it"),
        }
    }

    async fn untrack(&self) -> kube::Result<()> {
        self.patch(json!({ "metadata": { "$deleteFromPrimitiveList/finalizers": [TRACKING_FINALIZER] } })).await
    }

    /// A Job would not count the success of a pod that stays without its finalizer.
    async fn track(&self) -> Result<()> {
        let pod = self.pods.get(self.name).await?;
        let is_of_job = pod.owner_references().iter().any(|it| it.kind == "Job" && it.api_version == "batch/v1");
        let runs = pod.metadata.deletion_timestamp.is_none()
            && pod.status.iter().any(|it| matches!(it.phase.as_deref(), Some("Pending" | "Running")));
        if is_of_job && runs && !pod.finalizers().iter().any(|it| it == TRACKING_FINALIZER) {
            self.patch(json!({ "metadata": { "resourceVersion": pod.resource_version(), "finalizers": [TRACKING_FINALIZER] } })).await?;
        }
        Ok(())
    }

    async fn patch(&self, mut patch: serde_json::Value) -> kube::Result<()> {
        patch["metadata"]["uid"] = self.uid.into();
        self.pods.patch_metadata(self.name, &PatchParams::default(), &Patch::Strategic(patch)).await.map(drop)
    }

    /// Those from templates, each with the pod's name for it. `None` until Kubernetes has made them all.
    async fn claims_of(&self, pod: &Pod) -> kube::Result<Option<Vec<(String, ResourceClaim)>>> {
        let (mut all, made) = (Vec::new(), pod.status.as_ref().and_then(|it| it.resource_claim_statuses.as_ref()));
        for own in pod
            .spec
            .iter()
            .flat_map(|it| &it.resource_claims)
            .flatten()
            .filter(|it| it.resource_claim_template_name.is_some())
        {
            let Some(name) = made
                .into_iter()
                .flatten()
                .find(|it| it.name == own.name)
                .and_then(|it| it.resource_claim_name.as_ref())
            else {
                return Ok(None);
            };
            let Some(claim) = self.claims.get_opt(name).await? else { return Ok(None) };
            all.push((own.name.clone(), claim));
        }
        Ok(Some(all))
    }

    /// A claim cannot be changed, so each is replaced while the pod is still gated. Returns `false` if it is too early.
    async fn narrow(&self, rails: Option<&str>, share: Option<u64>) -> kube::Result<bool> {
        let pod = self.pods.get(self.name).await?;
        let is_gated = pod.spec.iter().flat_map(|it| &it.scheduling_gates).flatten().any(|it| it.name == TOPOLOGY_GATE);
        if !is_gated || pod.uid().as_deref() != Some(self.uid) {
            return Ok(true);
        }
        let Some(all) = self.claims_of(&pod).await? else {
            return Ok(pod.metadata.creation_timestamp.iter().all(|it| clock::of(it) + CLAIM_TIME < clock::now()));
        };
        for (name, old) in all {
            let mut new = on_rails(&old, rails);
            let has_grown = share.is_some_and(|bytes| enlarge_shares(&mut new, bytes));
            let is_news = has_grown || old.annotations().get(RAILS_ANNOTATION).map(String::as_str) != rails;
            if is_news && self.give_claim(&name, &new).await? {
                self.delete_claim(&old).await?;
            }
        }
        Ok(true)
    }

    /// Returns `false` if a ResourceQuota or a policy forbids it. The pod then keeps the claim that it has.
    async fn give_claim(&self, name: &str, claim: &ResourceClaim) -> kube::Result<bool> {
        match self.claims.create(&PostParams::default(), claim).await {
            Err(error) if matches!(refusal(&error), Some(400 | 403 | 422)) => return Ok(false),
            Err(error) if refusal(&error) != Some(409) => return Err(error),
            _ => {}
        }
        let status = json!({ "resourceClaimStatuses": [{ "name": name, "resourceClaimName": claim.name_any() }] });
        let patch = Patch::Strategic(json!({ "metadata": { "uid": self.uid }, "status": status }));
        self.pods.patch_status(self.name, &PatchParams::default(), &patch).await.map(|_| true)
    }

    /// Returns whether it was still as it had been read.
    async fn delete_claim(&self, claim: &ResourceClaim) -> kube::Result<bool> {
        let preconditions = Some(Preconditions { uid: claim.uid(), resource_version: claim.resource_version() });
        match self.claims.delete(&claim.name_any(), &DeleteParams { preconditions, ..DeleteParams::default() }).await {
            Err(error) if !matches!(refusal(&error), Some(404 | 409)) => Err(error),
            result => Ok(result.is_ok()),
        }
    }
}

/// A copy that takes only these rails, or any.
fn on_rails(old: &ResourceClaim, rails: Option<&str>) -> ResourceClaim {
    let (domain, attribute) = RAIL.split_once('/').unwrap_or_default();
    let start =
        format!("!('{attribute}' in device.attributes['{domain}']) || device.attributes['{domain}'].{attribute} in");
    let narrow = |selectors: &mut Option<Vec<DeviceSelector>>, mode: &Option<String>| {
        let all = selectors.get_or_insert_default();
        all.retain(|it| it.cel.iter().all(|it| !it.expression.starts_with(&start)));
        let cel = rails.map(|rails| CELDeviceSelector { expression: format!("{start} [{rails}]") });
        all.extend((cel.is_some() && mode.as_deref() != Some("All")).then_some(DeviceSelector { cel }));
    };
    let mut spec = old.spec.clone();
    for request in spec.iter_mut().filter_map(|it| it.devices.as_mut()?.requests.as_mut()).flatten() {
        request
            .exactly
            .iter_mut()
            .filter(|it| it.admin_access != Some(true))
            .for_each(|it| narrow(&mut it.selectors, &it.allocation_mode));
        request.first_available.iter_mut().flatten().for_each(|it| narrow(&mut it.selectors, &it.allocation_mode));
    }
    let ObjectMeta { labels, annotations, owner_references, .. } = old.metadata.clone();
    let name = names::shorten(
        &format!("{}-{}", old.name_any(), names::short_hash(rails.unwrap_or_default(), 3)),
        MAX_OBJECT_NAME,
    );
    let metadata = ObjectMeta { name: Some(name), labels, annotations, owner_references, ..ObjectMeta::default() };
    let mut new = ResourceClaim { metadata, spec, status: None };
    new.annotations_mut().remove(RAILS_ANNOTATION);
    new.annotations_mut().extend(rails.map(|it| (RAILS_ANNOTATION.into(), it.into())));
    new
}

/// Returns whether any was smaller. The selector is for a cluster that drops the request.
fn enlarge_shares(claim: &mut ResourceClaim, bytes: u64) -> bool {
    let (mut has_grown, selector) =
        (false, DeviceSelector { cel: Some(CELDeviceSelector { expression: at_least(bytes) }) });
    for request in claim.spec.iter_mut().filter_map(|it| it.devices.as_mut()?.requests.as_mut()).flatten() {
        let exactly = request.exactly.iter_mut().map(|it| (&it.device_class_name, &mut it.selectors, &mut it.capacity));
        let others = request
            .first_available
            .iter_mut()
            .flatten()
            .map(|it| (&it.device_class_name, &mut it.selectors, &mut it.capacity));
        for (_, selectors, capacity) in exactly.chain(others).filter(|it| it.0 == SHARE_CLASS) {
            let (selectors, requests) =
                (selectors.get_or_insert_default(), [("memory".into(), Quantity(format_bytes(bytes)))]);
            if !selectors.contains(&selector) {
                selectors.push(selector.clone());
                (*capacity, has_grown) = (Some(CapacityRequirements { requests: Some(requests.into()) }), true);
            }
        }
    }
    has_grown
}
