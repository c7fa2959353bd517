//! Keeps a Deployment's rolling update from waiting for ever for quota that its own old pods hold.
//!
//! The Deployment keeps its old pods until a new one is ready, so as many are evicted as make room for that. Their
//! ReplicaSet makes others, which wait behind the new pod and are dropped as the update goes on.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use anyhow::{Context, Result};
use berth_api::{deletion, events::Severity, report::refusal};
use berth_planner::Time;
use k8s_openapi::api::{apps::v1::ReplicaSet, core::v1::Pod};
use kube::{
    Resource, ResourceExt,
    api::{EvictParams, ListParams},
    core::Selector,
};

use super::Performer;
use crate::{
    clock, digest,
    jobs::gated::{is_alive, is_gated, is_ready},
    work_queue::Next,
};

/// How long the new pod waits for quota from elsewhere.
const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_secs(5);
const HASH_LABEL: &str = "pod-template-hash";

/// By ReplicaSet: until when its new pods stay out of the queue, so that they do not take the room that is being made.
#[derive(Default)]
pub struct Pauses(Mutex<BTreeMap<String, Time>>);

impl Pauses {
    pub fn of(&self, pods: &[Pod]) -> Option<Duration> {
        let (mut all, now) = (self.0.lock().ok()?, clock::now());
        all.retain(|_, until| *until > now);
        pods.first()?.owner_references().iter().find_map(|it| Some(*all.get(&it.uid)? - now))
    }

    fn begin(&self, pod: &Pod) {
        let grace = pod.spec.as_ref().and_then(|it| it.termination_grace_period_seconds).unwrap_or(0).unsigned_abs();
        let until = clock::now().saturating_add(Duration::from_secs(grace)).saturating_add(POLL);
        if let Ok(mut all) = self.0.lock() {
            all.extend(pod.owner_references().iter().map(|it| (it.uid.clone(), until)));
        }
    }
}

#[derive(Debug, PartialEq)]
enum Move<'a> {
    Done,
    Wait,
    /// Room has been made once, and was not enough or was taken.
    Stuck,
    Evict(Vec<&'a Pod>),
}

fn is_alike(one: &Pod, other: &Pod) -> bool {
    one.labels().get(HASH_LABEL) == other.labels().get(HASH_LABEL)
}

/// `all` are the Deployment's pods.
fn next<'a>(pod: &Pod, all: &'a [Pod], now: Time) -> Move<'a> {
    let (new, old): (Vec<_>, Vec<_>) = all.iter().filter(|it| is_alive(it)).partition(|it| is_alike(it, pod));
    let (mut evicted, mut running): (Vec<_>, Vec<_>) = old.iter().copied().partition(|it| is_gated(it));
    running.sort_by_key(|it| is_ready(it));
    let Some(first) = running.first() else { return Move::Done };
    let is_first = new.iter().filter(|it| is_gated(it)).map(|it| it.name_any()).min() == Some(pod.name_any());
    let age = pod.metadata.creation_timestamp.as_ref().map(|it| now.saturating_sub(clock::of(it)));
    let is_unsettled = new.iter().chain(&old).any(|it| it.metadata.deletion_timestamp.is_some())
        || new.iter().any(|it| !is_gated(it) && !is_ready(it));
    if !is_first || age < Some(PATIENCE) || is_unsettled {
        return Move::Wait;
    }
    let since = pod.metadata.creation_timestamp.as_ref().map(|it| clock::of(it) + PATIENCE);
    if old.iter().any(|it| it.metadata.creation_timestamp.as_ref().map(clock::of) >= since) {
        return Move::Stuck;
    }
    let [needed, freed] =
        [pod, first].map(|it| it.spec.as_ref().and_then(|it| digest::requests_of(it).ok()).unwrap_or_default());
    let times = needed.iter().filter_map(|(name, it)| Some(it.0.div_ceil(freed.get(name).filter(|it| it.0 > 0)?.0)));
    let count = usize::try_from(times.max().unwrap_or(1).max(1)).unwrap_or(usize::MAX);
    // Old pods that wait go too, as they are ahead in the queue.
    running.get(..count).map_or(Move::Stuck, |some| {
        evicted.extend(some);
        Move::Evict(evicted)
    })
}

impl Performer {
    pub(super) async fn make_room(&self, pod: &Pod) -> Result<Next> {
        let pods = self.api::<Pod>(&pod.namespace().unwrap_or_default());
        let Some((revision, own)) = self.revision(pod).await?.filter(|it| it.0 > 1) else { return Ok(Next::Done) };
        let mut selector = own.spec.selector;
        selector.match_labels.iter_mut().for_each(|all| _ = all.remove(HASH_LABEL));
        let all = pods.list(&ListParams::default().labels_from(&Selector::try_from(selector)?)).await?.items;
        let evicted = match next(pod, &all, clock::now()) {
            Move::Done => return Ok(Next::Done),
            Move::Wait => return Ok(Next::After(POLL)),
            Move::Stuck => {
                let note = "The quota of the pods that it replaces is not enough, or is not theirs to pass on; raise the quota";
                self.recorder.tell(pod.object_ref(&()), Severity::Warning, "RolloutNeedsQuota", note).await;
                return Ok(Next::After(PATIENCE));
            }
            Move::Evict(evicted) => evicted,
        };
        for old in &evicted {
            let owners = own.metadata.owner_references.as_deref().unwrap_or_default();
            if self
                .revision(old)
                .await?
                .is_none_or(|(theirs, it)| theirs >= revision || it.owner_references() != owners)
            {
                return Ok(Next::Done);
            }
        }
        for old in evicted.into_iter().rev() {
            self.pauses.begin(old);
            let params = EvictParams { delete_options: Some(deletion::of(old.uid())), ..EvictParams::default() };
            match pods.evict(&old.name_any(), &params).await {
                // Its PodDisruptionBudget has the last word.
                Err(error) if refusal(&error) == Some(429) => break,
                evicted => evicted.context("evicting the pod that it replaces")?,
            };
            let note = format!("Evicted so that {}, which replaces it, can have its quota", pod.name_any());
            self.recorder.tell(old.object_ref(&()), Severity::Normal, "Stopped", &note).await;
        }
        Ok(Next::After(POLL))
    }

    async fn revision(&self, pod: &Pod) -> Result<Option<(u64, ReplicaSet)>> {
        let Some(owner) = pod.owner_references().iter().find(|it| it.kind == "ReplicaSet") else { return Ok(None) };
        let set = self.api::<ReplicaSet>(&pod.namespace().unwrap_or_default()).get_opt(&owner.name).await?;
        Ok(set.and_then(|set| Some((set.annotations().get("deployment.kubernetes.io/revision")?.parse().ok()?, set))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::jobs::GATE;

    /// Its name starts with its revision's.
    fn pod(name: &str, cpu: u32, state: &str, created: u64) -> Pod {
        let created = clock::stamp(Time::from_secs(created));
        let metadata = json!({ "name": name, "labels": { HASH_LABEL: name[..3] }, "creationTimestamp": created });
        let containers = json!([{ "name": "c", "resources": { "requests": { "cpu": cpu.to_string() } } }]);
        let spec = json!({ "containers": containers, "schedulingGates": (state == "gated").then(|| [json!({ "name": GATE })]) });
        let status =
            json!({ "conditions": [{ "type": "Ready", "status": if state == "ready" { "True" } else { "False" } }] });
        serde_json::from_value(json!({ "metadata": metadata, "spec": spec, "status": status })).unwrap()
    }

    fn step(cpu: u32, others: &[Pod]) -> String {
        let all = [&[pod("new", cpu, "gated", 100)], others].concat();
        match next(&all[0], &all, Time::from_secs(200)) {
            Move::Evict(pods) => Vec::from_iter(pods.into_iter().map(ResourceExt::name_any)).join(" "),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn as_many_old_pods_go_as_make_room_the_broken_first_and_only_once() {
        let old = |name, state| pod(name, 1, state, 0);
        assert_eq!(step(1, &[old("old1", "ready"), old("old2", "crashing")]), "old2");
        assert_eq!(step(1, &[old("old1", "ready"), old("old2", "gated")]), "old2 old1");
        assert_eq!(step(2, &[old("old1", "ready"), old("old2", "ready"), old("old3", "ready")]), "old1 old2");
        assert_eq!(step(2, &[old("old1", "ready")]), "Stuck");
        assert_eq!(step(1, &[old("old1", "ready"), pod("old2", 1, "ready", 150)]), "Stuck");
        assert_eq!(step(1, &[old("old1", "ready"), pod("new2", 1, "crashing", 50)]), "Wait");
    }
}
