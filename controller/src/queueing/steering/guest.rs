//! What is kept of a pod: the room that it takes, and for one of a workload, how far it has come.

use berth_api::{
    kueue::Ranks,
    names::{
        POD_SET_LABEL, RAILS_ANNOTATION, SEAT_ANNOTATION, SLICE_NAME_ANNOTATION, TOPOLOGY_GATE, TPU_ID_ANNOTATION,
        WORKLOAD_ANNOTATION,
    },
};
use berth_layout::is_accelerator;
use berth_planner::{self as planner, Amount, Key, Labels, Member, Time};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::digest;

const OFFSET_ANNOTATION: &str = "kueue.x-k8s.io/pod-index-offset";
const MAKERS: [&str; 3] = ["Job", "ReplicaSet", "StatefulSet"];
const PINS: [(&str, &str); 2] =
    [("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"), ("karpenter.sh/do-not-disrupt", "true")];

pub struct Guest {
    pub uid: String,
    pub set: String,
    pub state: State,
    pub labels: Labels,
    pub node_selector: Labels,
    /// The index of its set's first pod.
    offset: usize,
    /// Whether something would make another if it were deleted.
    pub is_replaceable: bool,
    /// Whether that is certain. Some owners take a pod's end for a failure.
    pub is_remade: bool,
    pub is_movable: Option<bool>,
    pub created: Time,
    /// The number of its seat and its node, once it is bound to the one that it was sent to.
    pub home: Option<(usize, String)>,
    pub volumes: Vec<Key>,
    /// For a pod with TPUs: its host name and subdomain, if it has those.
    pub tpu: Option<Option<(String, String)>>,
    /// Whether it is bound, and the kubelet will never start it.
    pub is_stalled: bool,
    /// The seat that a write on its way gives it.
    pub offered: Option<usize>,
    /// Since when it has been refused by the scheduler, has been stalled, or has had a card that has failed.
    pub troubled: Option<Time>,
    /// Whether it is past its gates, with claims from templates and no sandbox to show that they serve.
    pub awaits_claims: bool,
    /// Since when the scheduler or the kubelet has left it so, and when its claims are next checked.
    pub ignored: Option<(Time, Time)>,
}

#[derive(PartialEq)]
pub enum State {
    /// Behind another's gate.
    Held,
    Gated,
    Steered {
        seat: Option<(usize, String)>,
        rails: Vec<u32>,
        refusal: Option<String>,
    },
    Bound,
}

/// The name by which it knows its workload.
pub fn gang_of(pod: &Pod) -> Option<Key> {
    let name = [SLICE_NAME_ANNOTATION, WORKLOAD_ANNOTATION].iter().find_map(|it| pod.annotations().get(*it))?;
    Some(Key::new(pod.namespace()?, name))
}

/// The one that it is bound to.
fn node_of(pod: &Pod) -> Option<&String> {
    pod.spec.as_ref()?.node_name.as_ref().filter(|it| !it.is_empty())
}

/// Its number in its set, and the node that it has been sent to.
fn seat(pod: &Pod) -> Option<(usize, String)> {
    let (index, node) = pod.annotations().get(SEAT_ANNOTATION)?.split_once(' ')?;
    Some((index.parse().ok()?, node.into()))
}

/// What it tells an autoscaler holds for Berth too.
fn is_movable(annotations: &Labels) -> Option<bool> {
    let is_pinned = PINS.iter().any(|(key, value)| annotations.get(*key).is_some_and(|it| it == value));
    if is_pinned { Some(false) } else { digest::is_movable(annotations).unwrap_or(Some(false)) }
}

fn has_made_claims(pod: &Pod) -> bool {
    pod.status.iter().flat_map(|it| &it.resource_claim_statuses).any(|it| !it.is_empty())
}

fn lacks_claims(pod: &Pod) -> bool {
    let made = pod.status.iter().flat_map(|it| &it.resource_claim_statuses).flatten().count();
    let wanted = pod.spec.iter().flat_map(|it| &it.resource_claims).flatten();
    made < wanted.filter(|it| it.resource_claim_template_name.is_some()).count()
}

/// Kubernetes 1.34, once it has recorded a pod's claims apart, erases one whenever it records the other. The kubelet can then
/// neither start the pod nor delete it.
pub fn has_lost_claims(pod: &Pod) -> bool {
    node_of(pod).is_some() && has_made_claims(pod) && lacks_claims(pod)
}

/// `None` until the kubelet has said.
fn has_sandbox(pod: &Pod) -> Option<bool> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|it| it.type_ == "PodReadyToStartContainers").map(|it| it.status == "True")
}

/// The kubelet gives a pod that is never restarted no new sandbox if it has a container, even one that has not started.
fn is_stalled(pod: &Pod) -> bool {
    let Some(status) = pod.status.as_ref().filter(|it| it.phase.as_deref() == Some("Pending")) else { return false };
    let mut containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let runs_once = pod.spec.iter().any(|it| it.restart_policy.as_deref() == Some("Never"));
    runs_once && has_sandbox(pod) == Some(false) && containers.any(|it| it.container_id.is_some())
}

/// `None` for one that has no node.
pub fn occupant(pod: &Pod) -> Option<planner::Pod> {
    let (spec, status, namespace) = (pod.spec.as_ref()?, pod.status.as_ref(), pod.namespace()?);
    let bound = node_of(pod).cloned();
    let mut requests = digest::requests_of(spec).unwrap_or_default();
    requests.insert("pods".into(), Amount::units(1));
    // Its claim shows what DRA gave it for its limits.
    let for_limits = status.and_then(|it| it.extended_resource_claim_status.as_ref());
    requests.retain(|resource, _| for_limits.is_none() || !is_accelerator(resource));
    let made = status.iter().flat_map(|it| &it.resource_claim_statuses).flatten().map(|it| &it.resource_claim_name);
    let names = spec.resource_claims.iter().flatten().map(|it| &it.resource_claim_name).chain(made).flatten();
    let member = gang_of(pod).zip(pod.labels().get(POD_SET_LABEL));
    Some(planner::Pod {
        is_bound: bound.is_some(),
        node: bound.or_else(|| Some(seat(pod)?.1))?,
        is_leaving: pod.metadata.deletion_timestamp.is_some(),
        requests,
        ports: digest::ports(spec),
        company: digest::company(&namespace, pod.labels().clone(), spec).into(),
        claims: names.chain(for_limits.map(|it| &it.resource_claim_name)).map(|it| Key::new(&namespace, it)).collect(),
        member: member.map(|(gang, set)| Member { gang, pod_set: set.clone(), seat: seat(pod).map(|it| it.0) }),
    })
}

impl Guest {
    /// `None` for one on its way out.
    pub fn new(pod: &Pod) -> Option<Self> {
        let spec = pod.spec.as_ref().filter(|_| pod.metadata.deletion_timestamp.is_none())?;
        let conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
        let refusal = conditions
            .into_iter()
            .find(|it| it.type_ == "PodScheduled" && it.reason.as_deref() == Some("Unschedulable"));
        let rails = pod
            .annotations()
            .get(RAILS_ANNOTATION)
            .into_iter()
            .flat_map(|it| it.split(','))
            .filter_map(|it| it.parse().ok());
        let state = match spec.scheduling_gates.as_deref().unwrap_or_default() {
            _ if node_of(pod).is_some() => State::Bound,
            [] => State::Steered {
                seat: seat(pod),
                rails: rails.collect(),
                refusal: refusal
                    .map(|it| it.message.clone().unwrap_or_default())
                    // The scheduler says nothing of such a pod.
                    .or(lacks_claims(pod).then(|| "its claims have not been made".into())),
            },
            [gate] if gate.name == TOPOLOGY_GATE => State::Gated,
            _ => State::Held,
        };
        let is_waiting = state == State::Gated;
        Some(Self {
            uid: pod.uid()?,
            set: pod.labels().get(POD_SET_LABEL).cloned().unwrap_or_default(),
            labels: if is_waiting { pod.labels().clone() } else { Labels::new() },
            node_selector: spec.node_selector.clone().unwrap_or_default(),
            offset: pod.annotations().get(OFFSET_ANNOTATION).and_then(|it| it.parse().ok()).unwrap_or(0),
            is_replaceable: pod.owner_references().iter().any(|it| it.controller == Some(true)),
            is_remade: pod.owner_references().iter().any(|it| MAKERS.contains(&&*it.kind)),
            created: pod.metadata.creation_timestamp.as_ref().map(crate::clock::of).unwrap_or_default(),
            is_movable: is_movable(pod.annotations()),
            home: seat(pod).filter(|it| Some(&it.1) == node_of(pod)),
            volumes: digest::volume_claims(&pod.namespace()?, spec),
            tpu: pod.annotations().get(TPU_ID_ANNOTATION).map(|_| spec.hostname.clone().zip(spec.subdomain.clone())),
            is_stalled: state == State::Bound && is_stalled(pod),
            offered: None,
            troubled: None,
            awaits_claims: !matches!(state, State::Held | State::Gated)
                && has_made_claims(pod)
                && has_sandbox(pod) != Some(true),
            ignored: None,
            state,
        })
    }

    /// Its number among the `pods` of its set, by the labels that its operator gave it. A leader may have the first index.
    pub fn rank(&self, ranks: &Ranks, pods: usize, has_leader: bool) -> Option<usize> {
        let number = |label: &Option<String>| self.labels.get(label.as_ref()?)?.parse::<usize>().ok();
        let index = number(&ranks.pod_index_label)?.checked_sub(self.offset + usize::from(has_leader))?;
        let Some(groups) = ranks.sub_group_count.filter(|it| *it > 0) else { return Some(index) };
        let size = pods / groups as usize;
        (index < size).then_some(number(&ranks.sub_group_index_label)?.checked_mul(size)?.checked_add(index)?)
    }
}
