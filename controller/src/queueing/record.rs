//! What the controller keeps of a Workload.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use berth_api::{
    kueue::{
        self, Domains, GatePosition, PodSetRequest, Verdict, WorkloadStatus,
        conditions::{
            self, ADMITTED, CUT_OFF, DEACTIVATION_TARGET, DISPATCHED, EVICTED, FINISHED, MOVING, PODS_READY,
            QUOTA_RESERVED, WAITING_FOR_NODES,
        },
    },
    names::{
        GATED_BY_ANNOTATION, IN_USE_FINALIZER, JOB_UID_LABEL, LEASE_ANNOTATION, LINEAGE_ANNOTATION,
        NO_NEW_NODES_ANNOTATION, OFFERED_ANNOTATION, ORIGIN_LABEL, REPLACES_ANNOTATION, SLICE_NAME_ANNOTATION,
        SUBMITTED_ANNOTATION,
    },
    quantity::Quantity,
};
use berth_planner::{
    Admission, Decision, Demand, HOSTNAME, Holding, Key, Labels, Placement, PodSet, Resources, State, Time, Version,
    Workload,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, OwnerReference};
use kube::ResourceExt;

use super::{
    lifecycle::{BY_CHECK, BY_PODS_NOT_READY, DELAYED, ON_HOLD},
    sizing,
    steering::Remedy,
    wording,
};
use crate::{
    clock,
    config::{Config, Place},
    digest::{self, MOST_PODS, Machines, Prices, Sets},
};

pub struct Record {
    pub version: String,
    pub uid: String,
    pub generation: Option<i64>,
    pub created: Time,
    /// In Unix microseconds.
    submitted: Option<i64>,
    pub deleted: bool,
    /// Its finalizers without the controller's, if it has that and no job that would remove it.
    pub left_behind: Option<Vec<String>>,
    pub job_uid: Option<String>,
    pub job: Option<Box<OwnerReference>>,
    pub queue: String,
    pub active: bool,
    pub priority: i32,
    pub priority_class: Option<kueue::PriorityClassRef>,
    pub max_time: Option<Duration>,
    pub gated_by: Option<String>,
    pub replaces: Option<String>,
    /// The name that its pods have for it, if that is another's.
    pub gang: Option<String>,
    /// What would make its pod again, under another Workload.
    pub lineage: Option<String>,
    pub is_movable: Option<bool>,
    /// The name of its GpuProfile.
    pub profile: String,
    /// If it is a manager's copy.
    pub offer: Option<Box<Offer>>,
    may_preempt: bool,
    counts: Vec<(String, u32)>,
    /// None once it has finished.
    pub sets: Arc<Sets>,
    pub status: WorkloadStatus,
    /// What it was last priced at, while it waits.
    pub requests: Vec<PodSetRequest>,
    /// The planner's, for this version.
    pub decision: Option<Decision>,
    /// For this version too.
    pub remedy: Option<Remedy>,
    /// When its status must be looked at again.
    pub deadline: Option<Time>,
}

/// The terms on which a manager has sent a workload.
pub struct Offer {
    flavors: Vec<String>,
    takes_no_new_nodes: bool,
    pub lease_end: Option<Time>,
}

impl Offer {
    fn new(annotations: &Labels) -> Self {
        Self {
            flavors: digest::fleet::names(annotations, OFFERED_ANNOTATION),
            takes_no_new_nodes: annotations.contains_key(NO_NEW_NODES_ANNOTATION),
            lease_end: annotations.get(LEASE_ANNOTATION).and_then(|it| it.parse().ok()).map(Time::from_secs),
        }
    }

    /// The flavors are for the pods that have devices, if any do.
    fn bind(&self, sets: &mut [PodSet]) {
        let has_devices = |set: &PodSet| set.pod.as_ref().is_some_and(|it| it.has_devices);
        let has_any = sets.iter().any(has_devices);
        for set in sets {
            set.takes_no_new_nodes = self.takes_no_new_nodes;
            set.flavors = if has_devices(set) || !has_any { self.flavors.clone() } else { Vec::new() };
        }
    }
}

impl Record {
    pub fn new(object: &kueue::Workload) -> Self {
        // A clone has no spare capacity, of which a parsed list has three times its size.
        let (status, namespace) = (object.status.clone().unwrap_or_default(), object.namespace().unwrap_or_default());
        let is_finished = conditions::if_true(&status.conditions, FINISHED).is_some();
        let annotation = |key| object.annotations().get(key).filter(|it| !it.is_empty());
        let is_open = |name: &String| {
            status.preemption_gates.iter().any(|it| it.name == *name && it.position == GatePosition::Open)
        };
        let (job_uid, finalizers, spec) =
            (object.labels().get(JOB_UID_LABEL).cloned(), object.finalizers(), &object.spec);
        let is_left = job_uid.is_none()
            && annotation("kueue.x-k8s.io/is-group-workload").is_none()
            && object.owner_references().is_empty()
            && finalizers.iter().any(|it| it == IN_USE_FINALIZER);
        let job = object.owner_references().iter().find(|it| it.controller == Some(true));
        Self {
            version: object.resource_version().unwrap_or_default(),
            uid: object.uid().unwrap_or_default(),
            generation: object.metadata.generation,
            created: object.metadata.creation_timestamp.as_ref().map(clock::of).unwrap_or_default(),
            submitted: annotation(SUBMITTED_ANNOTATION).and_then(|micros| micros.parse().ok()),
            deleted: object.metadata.deletion_timestamp.is_some(),
            left_behind: is_left.then(|| finalizers.iter().filter(|it| *it != IN_USE_FINALIZER).cloned().collect()),
            job_uid,
            job: job.cloned().map(Into::into),
            queue: spec.queue_name.clone(),
            active: spec.active,
            priority: spec.priority.unwrap_or(0),
            priority_class: spec.priority_class_ref.clone(),
            max_time: spec.maximum_execution_time_seconds.map(seconds),
            gated_by: annotation(GATED_BY_ANNOTATION).cloned(),
            replaces: annotation(REPLACES_ANNOTATION)
                .and_then(|it| it.strip_prefix(&namespace)?.strip_prefix('/'))
                .map(Into::into),
            gang: annotation(SLICE_NAME_ANNOTATION).filter(|it| **it != object.name_any()).cloned(),
            lineage: annotation(LINEAGE_ANNOTATION).cloned(),
            is_movable: digest::is_movable(object.annotations()).unwrap_or(Some(false)),
            profile: sizing::profile_name(object),
            offer: object.labels().contains_key(ORIGIN_LABEL).then(|| Offer::new(object.annotations()).into()),
            may_preempt: spec.preemption_gates.iter().all(|gate| is_open(&gate.name)),
            counts: spec.pod_sets.iter().map(|set| (set.name.clone(), set.count.unsigned_abs())).collect(),
            sets: if is_finished { Sets::none() } else { Sets::new(object) }.into(),
            status,
            requests: Vec::new(),
            decision: None,
            remedy: None,
            deadline: None,
        }
    }

    pub fn is(&self, kind: &str) -> Option<&Condition> {
        conditions::if_true(&self.status.conditions, kind)
    }

    /// Since when a condition has been true.
    pub fn since(&self, kind: &str) -> Option<Time> {
        self.is(kind).map(|it| clock::of(&it.last_transition_time))
    }

    /// Whether it may have pods in another cluster.
    pub fn is_away(&self) -> bool {
        self.status.cluster_name.is_some() && self.is(FINISHED).is_none()
    }

    /// As its next version will have it.
    pub fn is_moving(&self) -> bool {
        let runs = self.is(EVICTED).or(self.is(FINISHED)).is_none();
        match &self.remedy {
            Some(Remedy::Move(..)) => runs,
            Some(Remedy::Moved | Remedy::Stay(..)) => false,
            _ => runs && self.is(MOVING).is_some(),
        }
    }

    /// As `KIND/NAME`.
    pub fn job_name(&self, key: &Key) -> String {
        self.job.as_ref().map_or_else(|| format!("Workload/{}", key.name), |it| format!("{}/{}", it.kind, it.name))
    }

    /// Whether it holds quota for any.
    pub fn has_gpus(&self) -> bool {
        self.assignments().flat_map(|it| it.flavors.keys()).any(|it| it.contains("gpu") || it.contains("mig"))
    }

    pub fn flavors(&self) -> BTreeSet<&String> {
        self.assignments().flat_map(|it| it.flavors.values()).collect()
    }

    /// With those of the pods that have ended.
    pub fn seats(&self) -> usize {
        self.assignments().map(|it| it.count.map_or(self.count(&it.name), i32::unsigned_abs) as usize).sum()
    }

    pub fn is_on_hold(&self) -> bool {
        conditions::find(&self.status.conditions, QUOTA_RESERVED).is_some_and(|it| it.reason == ON_HOLD)
    }

    pub fn has_failed_a_check(&self) -> bool {
        self.status.admission_checks.iter().any(|it| matches!(it.state, Verdict::Retry | Verdict::Rejected))
    }

    /// The end of its back-off.
    pub fn rests_until(&self) -> Option<Time> {
        Some(clock::of(&self.status.requeue_state.as_ref()?.requeue_at.as_ref()?.0))
    }

    pub fn time_left(&self) -> Option<Duration> {
        Some(self.max_time?.saturating_sub(seconds(self.status.accumulated_past_execution_time_seconds.unwrap_or(0))))
    }

    /// `None` if it holds no quota and wants none.
    pub fn for_planner(
        &mut self,
        namespace: &str,
        (prices, machines): (&mut Prices, &Machines),
        given_up: Vec<String>,
        config: &Config,
        now: Time,
    ) -> Option<Workload> {
        let is_out = self.deleted || !self.active || self.gated_by.is_some() || self.is_on_hold();
        let state = match &self.status.admission {
            _ if self.is(FINISHED).is_some() => return None,
            Some(admission) => State::Holding(Holding {
                // What its pods share cannot be told from what each has, so it keeps it all.
                admission: self.with_new_flavors(Admission {
                    placement: self.placement(machines),
                    ..digest::admission(admission, |name| {
                        (self.count(name), if self.sets.shares_a_claim() { u32::MAX } else { self.left(name) })
                    })
                }),
                pod_sets: self.placed_sets(namespace, prices, config),
                since: self.since(QUOTA_RESERVED).unwrap_or(self.created),
                admitted: self.since(ADMITTED),
                pods_ready: self.is(PODS_READY).is_some() || self.is_away(),
                leaving: self.is(EVICTED).is_some(),
                is_moving: self.is_moving(),
                is_cut_off: conditions::find(&self.status.conditions, DISPATCHED)
                    .is_some_and(|it| it.reason == CUT_OFF)
                    && self.is_away(),
            }),
            None if is_out || self.is(DEACTIVATION_TARGET).is_some() => return None,
            None if self.rests_until() > Some(now) || self.has_failed_a_check() => State::Pending(Demand::Resting),
            None => {
                let mut priced = prices.of(&self.sets, namespace, |name| self.left(name), &config.resources);
                self.offer.iter().zip(&mut priced).for_each(|(offer, sets)| offer.bind(sets));
                self.requests = priced.as_deref().unwrap_or_default().iter().map(request).collect();
                State::Pending(priced.map_or_else(Demand::Invalid, |sets| Demand::Pods {
                    sets,
                    may_preempt: self.may_preempt,
                    given_up,
                }))
            }
        };
        // One that could not use its turn goes to the back.
        let by_eviction =
            config.wait_for_pods_ready.iter().any(|it| it.requeuing_strategy.timestamp == Place::Eviction);
        let failed =
            self.is(EVICTED).filter(|it| it.reason == BY_CHECK || it.reason == BY_PODS_NOT_READY && by_eviction);
        let created = (self.created.as_secs().cast_signed(), self.submitted.unwrap_or(i64::MAX));
        Some(Workload {
            version: Version(self.version.clone()),
            queue: self.queue.clone(),
            priority: self.priority,
            submitted: failed.map_or(created, |it| (it.last_transition_time.0.as_second(), i64::MAX)),
            run_time: self.time_left(),
            replaces: self.replaces.clone(),
            gang: self.gang.clone(),
            state,
        })
    }

    /// It holds both the old and the new until that is written, since the write may fail.
    fn with_new_flavors(&self, mut admission: Admission) -> Admission {
        let new = if let Some(Remedy::Recharge(new)) = &self.remedy { &new.pod_sets[..] } else { &[] };
        for (set, new) in admission.pod_sets.iter_mut().zip(new) {
            let more = Vec::from_iter(new.usage.iter().filter(|it| set.usage.iter().all(|old| old.0 != it.0)).cloned());
            set.usage.extend(more);
        }
        admission
    }

    fn assignments(&self) -> impl Iterator<Item = &kueue::PodSetAssignment> {
        self.status.admission.iter().flat_map(|it| &it.pod_set_assignments)
    }

    /// Its place among the admission's.
    pub fn set_index(&self, pod_set: &str) -> Option<usize> {
        self.assignments().position(|it| it.name == pod_set)
    }

    pub fn pods_to_run(&self) -> usize {
        self.assignments()
            .map(|it| it.count.map_or(u32::MAX, i32::unsigned_abs).min(self.left(&it.name)) as usize)
            .sum()
    }

    /// As its admission has it, or its remedy will.
    pub fn placement(&self, machines: &Machines) -> Placement {
        let awaited = self.is(WAITING_FOR_NODES).filter(|_| self.status.admission.is_some());
        let nodes = |set: &kueue::PodSetAssignment| {
            let all = set.topology_assignment.as_ref().map(Domains::stored).filter(|it| it.levels == [HOSTNAME]);
            let count = set.count.map_or(self.count(&set.name), i32::unsigned_abs).min(MOST_PODS) as usize;
            Vec::from_iter(
                all.iter()
                    .flat_map(Domains::pods)
                    .filter_map(|it| Some(machines.named(it.first()?).into()))
                    .take(count),
            )
        };
        let nodes = Vec::from_iter(self.assignments().map(nodes));
        match (&self.remedy, awaited.and_then(|it| wording::awaited_flavor(&it.message))) {
            (Some(Remedy::Seat(nodes) | Remedy::Move(nodes, _) | Remedy::Stay(nodes, _)), _) => {
                Placement::Nodes(nodes.clone())
            }
            (_, Some(flavor)) => Placement::AwaitsNodes(flavor.into()),
            _ if self.assignments().any(|it| it.delayed_topology_request.as_deref() == Some(DELAYED)) => {
                Placement::AfterChecks
            }
            _ if nodes.iter().all(Vec::is_empty) => Placement::Unchecked,
            _ => Placement::Nodes(nodes),
        }
    }

    /// With what its admission checks add. One whose claims have gone has none, and its seats then keep no room.
    fn placed_sets(&self, namespace: &str, prices: &mut Prices, config: &Config) -> Vec<PodSet> {
        if self.assignments().all(|it| it.topology_assignment.is_none() && it.delayed_topology_request.is_none()) {
            return Vec::new();
        }
        let mut sets = prices.of(&self.sets, namespace, |name| self.count(name), &config.resources).unwrap_or_default();
        for update in self.status.admission_checks.iter().flat_map(|it| &it.pod_set_updates) {
            for pod in sets.iter_mut().filter(|it| it.name == update.name).filter_map(|it| it.pod.as_mut()) {
                let needs = &mut Arc::make_mut(pod).needs;
                needs.node_terms.push(vec![update.node_selector.iter().map(digest::equals).collect()]);
                needs.tolerations.extend(update.tolerations.iter().map(digest::toleration));
            }
        }
        sets
    }

    fn count(&self, pod_set: &str) -> u32 {
        self.counts.iter().find(|it| it.0 == pod_set).map_or(u32::MAX, |it| it.1)
    }

    /// The pods of a set that are still to run.
    fn left(&self, pod_set: &str) -> u32 {
        let ended = self.status.reclaimable_pods.iter().find(|it| it.name == pod_set);
        self.count(pod_set).saturating_sub(ended.map_or(0, |it| it.count.unsigned_abs()))
    }
}

pub fn seconds(count: i32) -> Duration {
    Duration::from_secs(count.max(0).unsigned_abs().into())
}

fn request(set: &PodSet) -> PodSetRequest {
    let mut totals = Resources::new();
    for request in set.requests.iter().filter(|it| it.resource != "pods") {
        *totals.entry(request.resource.clone()).or_default() += request.total(set.count).unwrap_or_default();
    }
    let resources = totals.into_iter().map(|(name, total)| (name.clone(), Quantity::new(&name, total.0)));
    PodSetRequest { name: set.name.clone(), resources: resources.collect() }
}
