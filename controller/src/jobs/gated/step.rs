//! The next step that brings gated pods and their Workload into line.

use berth_api::{
    kueue::{
        PodSet, Ranks, ReclaimablePods, TOPOLOGY_ANNOTATIONS, Workload,
        conditions::{self, EVICTED, FINISHED, QUOTA_RESERVED},
    },
    names::{MAX_POD_SETS, ORIGIN_LABEL},
};
use k8s_openapi::{
    api::core::v1::{Pod, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;

use super::*;
use crate::jobs::{
    labels::{self, says_true},
    step::{self, Step, is},
    workload,
};

#[derive(Debug, PartialEq)]
pub enum Action<'a> {
    /// Creates the Workload.
    Submit(Vec<PodSet>),
    /// Says why there can be none yet.
    Complain(String),
    /// Lets each pod be scheduled, as one of this set.
    Open(Vec<(&'a Pod, &'a str)>),
    /// Deletes them, for this reason.
    Delete(Vec<&'a Pod>, &'static str),
    /// Has a pod that its StatefulSet has gained queue by itself.
    Detach(&'a Pod),
    Resize(Vec<PodSet>),
    /// A Deployment's pod waits for quota, which may be held by the pod that it is to replace.
    MakeRoom(&'a Pod),
    /// For pods to go. That may take a look with no event, if their node does not answer.
    Wait,
    OnWorkload(Step),
}

impl Gang {
    /// What has the labels that say how it is queued.
    pub fn meta(&self) -> Option<&ObjectMeta> {
        let pod = self.waiting().next().or(self.pods.first());
        self.parent.as_ref().map(|it| &it.meta).or(pod.map(|pod| &pod.metadata))
    }

    fn waiting(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| is_gated(pod) && is_staying(pod))
    }

    /// Those that hold quota, even if they are on their way out.
    fn placed(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| !is_gated(pod) && is_alive(pod))
    }

    fn is_serving(&self) -> bool {
        self.parent.is_some() || self.pods.iter().any(|pod| says_true(&pod.metadata, SERVING_ANNOTATION))
    }

    /// The set that a pod is of. One that has not been let in goes by its shape, whatever it says.
    fn role<'a>(&self, pod: &Pod, workload: &'a Workload) -> Option<&'a str> {
        let is_of = |set: &&PodSet| match annotation(&pod.metadata, ROLE_ANNOTATION) {
            _ if self.is_single || self.parent.is_some() && workload.spec.pod_sets.len() == 1 => true,
            Some(role) if self.parent.is_some() || !is_gated(pod) || is_sent(&workload.metadata) => *role == set.name,
            _ => set.pod_template().ok().and_then(|it| it.spec).map(|it| shape(&it)) == pod.spec.as_ref().map(shape),
        };
        workload.spec.pod_sets.iter().find(is_of).map(|set| &*set.name)
    }

    fn outcome(&self, workload: &Workload) -> Option<bool> {
        let succeeded = pods_ended(self, workload).iter().map(|it| i64::from(it.count)).sum::<i64>();
        let is_last = |pod: &Pod| {
            self.is_single || annotation(&pod.metadata, RETRIABLE_ANNOTATION).is_some_and(|it| it == "false")
        };
        let has_failed =
            self.pods.iter().any(is_last) && !self.pods.iter().any(is_alive) && (self.is_single || !self.is_serving());
        let has_succeeded = succeeded >= workload.spec.pod_sets.iter().map(|it| i64::from(it.count)).sum();
        (has_succeeded || has_failed).then_some(has_succeeded)
    }

    fn compose(&self) -> Result<Vec<PodSet>, String> {
        if let Some(parent) = &self.parent {
            return Ok(parent.sets.clone());
        }
        let pods = Vec::from_iter(self.waiting());
        let set = |name: &str, pod: &Pod, count| {
            let annotations = pod.annotations().clone().into_iter().filter(|it| TOPOLOGY_ANNOTATIONS.contains(&&*it.0));
            let metadata = ObjectMeta {
                labels: pod.metadata.labels.clone(),
                annotations: Some(annotations.collect()),
                ..ObjectMeta::default()
            };
            let label = annotation(&pod.metadata, INDEX_LABEL_ANNOTATION).map_or(INDEX_LABEL, |it| it);
            let ranks = Ranks { pod_index_label: (!self.is_single).then(|| label.into()), ..Ranks::default() };
            workload::pod_set(
                name,
                &PodTemplateSpec { metadata: Some(metadata), spec: pod.spec.clone() },
                count,
                &ranks,
            )
        };
        let Some(first) = pods.first().filter(|_| !self.is_single) else {
            return Ok(pods.iter().map(|pod| set(&PodSet::default_name(), pod, 1)).collect());
        };
        let terms = |pod: &Pod| {
            (labels::queue_name(&pod.metadata).cloned(), annotation(&pod.metadata, TOTAL_ANNOTATION).cloned())
        };
        if let Some(odd) = pods.iter().find(|pod| terms(pod) != terms(first)) {
            let (odd, first) = (odd.name_any(), first.name_any());
            return Err(format!("pods {odd} and {first} differ in their queue or {TOTAL_ANNOTATION}; make them agree"));
        }
        let total = labels::positive(terms(first).1.as_ref(), "annotation", TOTAL_ANNOTATION)?;
        let total = total.ok_or_else(|| format!("give the annotation {TOTAL_ANNOTATION}"))?;
        let shape_of = |pod: &Pod| pod.spec.as_ref().map(shape).unwrap_or_default();
        if says_true(&first.metadata, FAST_ANNOTATION) {
            return Ok(vec![set(&shape_of(first), first, total)]);
        }
        let Some(pods) = pods.get(..total.unsigned_abs() as usize) else {
            return Err(format!("its group has fewer than {total} pods that wait; create the rest"));
        };
        let mut sets = Vec::<PodSet>::new();
        for (pod, name) in pods.iter().map(|pod| (pod, shape_of(pod))) {
            match sets.iter_mut().find(|set| set.name == name) {
                Some(set) => set.count += 1,
                None => sets.push(set(&name, pod, 1)),
            }
        }
        let too_many = || format!("its group has more than {MAX_POD_SETS} shapes of pod; make some alike");
        Some(sets).filter(|all| all.len() <= MAX_POD_SETS).ok_or_else(too_many)
    }

    /// The pods that have quota and may start, or else those for which the Workload has no place.
    fn sort_out<'a>(&'a self, workload: &'a Workload, may_start: bool) -> Option<Action<'a>> {
        let (mut opened, ended) = (Vec::new(), pods_ended(self, workload));
        let mut surplus = Vec::from_iter(self.waiting().filter(|pod| self.role(pod, workload).is_none()));
        for set in &workload.spec.pod_sets {
            let is_of = |pod: &&Pod| self.role(pod, workload) == Some(&set.name);
            let left = set.count - ended.iter().find(|it| it.name == set.name).map_or(0, |it| it.count);
            let room = |most: i32, taken: usize| usize::try_from(most).unwrap_or(0).saturating_sub(taken);
            let waiting = Vec::from_iter(self.waiting().filter(is_of));
            let free = room(left.min(step::pods_given(workload, &set.name)), self.placed().filter(is_of).count());
            opened.extend(waiting.iter().take(if may_start { free } else { 0 }).map(|pod| (*pod, &*set.name)));
            surplus.extend(
                waiting.iter().skip(room(left, self.placed().filter(is_of).filter(|it| is_staying(it)).count())),
            );
        }
        match surplus.first() {
            _ if !opened.is_empty() => Some(Action::Open(opened)),
            Some(pod) if self.parent.is_some() => Some(Action::Detach(pod)),
            Some(_) => Some(Action::Delete(surplus, "its group has all the pods of its shape")),
            None => None,
        }
    }
}

/// Whether a manager has made it. That makes and removes both the pods and their Workload.
fn is_sent(meta: &ObjectMeta) -> bool {
    labels::label(meta, ORIGIN_LABEL).is_some()
}

fn is_staying(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none() && is_alive(pod)
}

/// Never fewer than it has been told of, since a pod that has succeeded may be deleted.
pub fn pods_ended(gang: &Gang, workload: &Workload) -> Vec<ReclaimablePods> {
    let ended = workload.spec.pod_sets.iter().filter(|_| gang.is_single || !gang.is_serving()).map(|set| {
        let succeeded =
            gang.pods.iter().filter(|pod| phase(pod) == "Succeeded" && pod.metadata.deletion_timestamp.is_none());
        // Those of an earlier group of this name may still be there.
        let is_own = |pod: &&Pod| {
            annotation(&pod.metadata, RUN_ANNOTATION).is_none_or(|it| Some(it) == workload.metadata.uid.as_ref())
        };
        let count = succeeded.filter(is_own).filter(|pod| gang.role(pod, workload) == Some(&set.name)).count();
        let told = workload.status.iter().flat_map(|it| &it.reclaimable_pods).find(|it| it.name == set.name);
        let count = count.try_into().unwrap_or(i32::MAX).max(told.map_or(0, |it| it.count)).min(set.count);
        ReclaimablePods { name: set.name.clone(), count }
    });
    ended.filter(|it| it.count > 0).collect()
}

pub fn next<'a>(gang: &'a Gang, workload: Option<&'a Workload>) -> Option<Action<'a>> {
    let running = Vec::from_iter(gang.placed().filter(|pod| is_staying(pod)));
    let once_gone = |step| Some(if gang.placed().next().is_some() { Action::Wait } else { Action::OnWorkload(step) });
    let Some(workload) = workload else {
        // Only those that a queue has let in: the labels may have been copied.
        let started = Vec::from_iter(running.into_iter().filter(|it| it.annotations().contains_key(ROLE_ANNOTATION)));
        if !started.is_empty() {
            return Some(Action::Delete(started, "it has no Workload"));
        }
        let first = gang.waiting().next().filter(|it| !is_sent(&it.metadata));
        return first.map(|_| gang.compose().map_or_else(Action::Complain, Action::Submit));
    };
    let (objection, is_copy) = (step::objection(workload), is_sent(&workload.metadata));
    if is_copy && gang.pods.is_empty() {
        return (step::holds_quota(workload) && is(workload, EVICTED)).then_some(Action::OnWorkload(Step::Release));
    }
    if workload.metadata.deletion_timestamp.is_some() {
        let all = [running, gang.waiting().filter(|_| !is(workload, FINISHED)).collect()].concat();
        return if all.is_empty() { once_gone(Step::Discard) } else { Some(Action::Delete(all, objection?)) };
    }
    if let Some(why) = objection.filter(|_| !running.is_empty()) {
        return Some(Action::Delete(running, why));
    }
    if is(workload, FINISHED) {
        // A new group of the same name needs that for its own, and a group's has no owner to go with.
        return if gang.waiting().next().is_some() || gang.pods.is_empty() && !gang.is_single {
            once_gone(Step::Discard)
        } else {
            step::finish(workload, true).map(Action::OnWorkload)
        };
    }
    if let Some(succeeded) = gang.outcome(workload) {
        return step::finish(workload, succeeded).map(Action::OnWorkload);
    }
    let (Some(meta), parent) = (gang.meta(), gang.parent.as_ref()) else { return once_gone(Step::Discard) };
    let shapes = |sets: &[PodSet]| {
        Vec::from_iter(sets.iter().map(|set| set.pod_template().ok().and_then(|it| it.spec).map(|it| shape(&it))))
    };
    // A parent's shape changes only while it has no pods. A Workload of Kueue's may differ from the start.
    let is_stale = running.is_empty() && parent.is_some_and(|it| shapes(&it.sets) != shapes(&workload.spec.pod_sets));
    let is_over = match parent {
        Some(parent) => !parent.wants_pods && !gang.pods.iter().any(is_staying),
        None => gang.pods.iter().all(|pod| pod.metadata.deletion_timestamp.is_some()),
    };
    if is_over && !is_copy || is_stale {
        return once_gone(Step::Discard);
    }
    if step::holds_quota(workload) && is(workload, EVICTED) {
        return once_gone(Step::Release);
    }
    if let Some(sets) = parent.and_then(|it| shrunk(gang, it, workload)) {
        return Some(Action::Resize(sets));
    }
    let may_start = objection.is_none() && !step::is_away(workload);
    let (ended, sorted) = (pods_ended(gang, workload), gang.sort_out(workload, may_start));
    let step = if objection.is_none() {
        let ready = running.iter().filter(|pod| is_ready(pod)).count() as u64
            + ended.iter().map(|it| u64::from(it.count.unsigned_abs())).sum::<u64>();
        step::while_admitted(
            meta,
            workload,
            &ended,
            ready >= workload.spec.pod_sets.iter().map(|it| u64::from(it.count.unsigned_abs())).sum(),
        )
    } else if step::holds_quota(workload) {
        None
    } else if step::has_moved(meta, workload) {
        Some(Step::Resubmit)
    } else {
        step::while_waiting(meta, workload, &ended)
    };
    let lacks_quota = workload
        .status
        .iter()
        .filter_map(|it| conditions::find(&it.conditions, QUOTA_RESERVED))
        .any(|it| ["WaitingForQuota", "TopologyPlacementFailed"].contains(&&*it.reason));
    let replica =
        gang.waiting().find(|pod| lacks_quota && parent_kind(&pod.metadata).is_some_and(|it| it == "deployment"));
    let is_held_up = may_start && gang.waiting().next().is_some();
    sorted.or(step.map(Action::OnWorkload)).or(replica.map(Action::MakeRoom)).or(is_held_up.then_some(Action::Wait))
}

/// A StatefulSet that is scaled down gives back the quota of the pods that have gone.
fn shrunk(gang: &Gang, parent: &Parent, workload: &Workload) -> Option<Vec<PodSet>> {
    let ([set], [wanted]) = (&workload.spec.pod_sets[..], &parent.sets[..]) else { return None };
    let count = wanted.count.max(gang.placed().count().try_into().ok()?);
    (0 < count && count < set.count).then(|| vec![PodSet { count, ..set.clone() }])
}
