//! Counts, and tells in Events, what a new version of a workload shows to have happened.

use std::time::Duration;

use berth_api::{
    events::Severity,
    kueue::conditions::{
        self, ADMITTED, DEACTIVATION_TARGET, EVICTED, FINISHED, PODS_READY, PREEMPTED, QUOTA_RESERVED, REQUEUED,
    },
};
use berth_planner::{Decision, Key};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::Model;
use crate::{
    clock,
    queueing::{
        lifecycle::{BY_CHECK, GATED, REPLACED},
        metrics::{ATTEMPT_DURATION, Labels, Owner, RUN_TIME},
        record::Record,
        wording,
        writer::{Kind, News, Target},
    },
};

impl Model {
    /// An attempt is one pass of the planner that decided anything.
    pub(super) fn note_attempt(&mut self, decisions: &[(Key, Decision)], time: Duration) {
        let admits = decisions.iter().any(|it| matches!(it.1, Decision::Admit(_)));
        if !decisions.is_empty() {
            let labels = vec![("result", if admits { "success" } else { "inadmissible" }.into())];
            self.metrics.count(&[Owner::Nobody], "admission_attempts", &labels);
            self.metrics.observe(&[Owner::Nobody], ATTEMPT_DURATION, &labels, Some(time.as_secs_f64()));
        }
    }

    pub(super) fn note_history(&mut self, key: &Key, old: Option<&Record>, new: &Record) {
        let Some((old, name)) = old.zip(self.cluster_queue_of(key, new).cloned()).filter(|_| self.decides) else {
            return;
        };
        let turned = |kind| new.is(kind).filter(|_| old.is(kind).is_none());
        let since = |time: Option<_>| time.map(|time| clock::now().saturating_sub(time).as_secs_f64());
        let (waited, reserved) = (since(new.since(REQUEUED).or(Some(new.created))), since(old.since(QUOTA_RESERVED)));
        let class = ("priority_class", new.priority_class.as_ref().map(|it| it.name.clone()).unwrap_or_default());
        let owners = [Owner::ClusterQueue(name.clone()), Owner::LocalQueue(Key::new(&key.namespace, &new.queue))];
        let exists = [
            self.cluster_queues.contains_key(&name),
            self.local_queues.contains_key(&Key::new(&key.namespace, &new.queue)),
        ];
        let owners = Vec::from_iter(owners.into_iter().zip(exists).filter(|it| it.1).map(|it| it.0));
        let (metrics, by_class): (_, Labels) = (&mut self.metrics, vec![class.clone()]);
        let mut tell = |severity, reason: &str, note: &str| {
            let about = Target { kind: Kind::Workload, key: key.clone() };
            self.output.news.push(News {
                about,
                uid: new.uid.clone(),
                severity,
                reason: reason.into(),
                note: note.into(),
            });
        };

        if let Some(condition) = turned(QUOTA_RESERVED) {
            metrics.count(&owners, "quota_reserved_workloads", &by_class);
            metrics.observe(&owners, "quota_reserved_wait_time_seconds", &by_class, waited);
            tell(Severity::Normal, QUOTA_RESERVED, &condition.message);
        }
        if turned(ADMITTED).is_some() {
            tracing::info!(workload = %key, "admitted");
            let cohorts = self.planner.ancestors(&name);
            cohorts.iter().for_each(|it| _ = self.deleted_cohorts.remove(&**it));
            let cohorts = Vec::from_iter(cohorts.iter().map(|it| Owner::Cohort(it.to_string())));
            metrics.count(&[&owners[..], &cohorts].concat(), "admitted_workloads", &by_class);
            metrics.observe(&owners, "admission_wait_time_seconds", &by_class, waited);
            metrics.observe(&owners, "admission_checks_wait_time_seconds", &by_class, reserved);
            tell(Severity::Normal, ADMITTED, &format!("Admitted by ClusterQueue {name}"));
        }
        if turned(PODS_READY).is_some() {
            metrics.observe(&owners, "ready_wait_time_seconds", &by_class, waited);
            metrics.observe(&owners, "admitted_until_ready_wait_time_seconds", &by_class, since(new.since(ADMITTED)));
        }
        if let Some(condition) = turned(DEACTIVATION_TARGET) {
            let reason = if condition.reason == BY_CHECK { "AdmissionCheckRejected" } else { &condition.reason };
            tell(Severity::Warning, reason, &format!("It is made inactive, due to {}", condition.message));
        }
        if let Some(condition) = turned(EVICTED).filter(|_| new.status.admission.is_some()) {
            tracing::info!(workload = %key, reason = condition.reason, "evicted");
            let [before, after] =
                [old, new].map(|it| it.status.scheduling_stats.as_ref().map_or(&[][..], |it| &it.evictions));
            let counted = after.iter().find(|it| !before.contains(it));
            let (reason, cause) = counted.map_or((&*condition.reason, ""), |it| (&it.reason, &it.underlying_cause));
            let labels = vec![("reason", reason.into()), ("underlying_cause", cause.into()), class];
            metrics.count(&owners, "evicted_workloads", &labels);
            if counted.is_some_and(|it| it.count == 1) {
                metrics.count(&owners[..owners.len().min(1)], "evicted_workloads_once", &labels);
            }
            tell(Severity::Normal, &format!("EvictedDueTo{}", condition.reason), &condition.message);
        }
        if let (Some(condition), Some(Decision::Preempt(by))) = (turned(PREEMPTED), &old.decision) {
            let preemptor = Owner::Preemptor(by.cluster_queue.clone());
            metrics.count(&[preemptor], "preempted_workloads", &vec![("reason", condition.reason.clone())]);
            tell(Severity::Normal, PREEMPTED, &format!("By Workload {}. {}", by.workload, condition.message));
        }
        if let Some(cluster) = new.status.cluster_name.as_ref().filter(|_| old.status.cluster_name.is_none()) {
            metrics.count(
                &owners[..owners.len().min(1)],
                "berth_fleet_dispatches",
                &vec![("cluster", cluster.clone())],
            );
        }
        if let Some(condition) = turned(FINISHED) {
            metrics.count(&owners, "finished_workloads", &by_class);
            metrics.observe(&owners, "execution_time_seconds", &by_class, since(old.since(ADMITTED)));
            for flavor in old.flavors().into_iter().filter(|_| exists[0]) {
                metrics.observe(&owners[..1], RUN_TIME, &vec![("flavor", flavor.clone())], since(old.since(ADMITTED)));
            }
            if condition.reason == REPLACED {
                tell(Severity::Normal, REPLACED, &condition.message);
                metrics.count(&owners[..owners.len().min(1)], "replaced_workload_slices", &Vec::new());
            }
        }
        if old.gated_by.is_some() && new.gated_by.is_none() {
            tell(Severity::Normal, "AdmissionGateCleared", "It has joined the queue");
        }
        let [before, after] = [old, new].map(|it| conditions::find(&it.status.conditions, QUOTA_RESERVED));
        let is_news = |it: &&Condition| it.status == "False" && before.is_none_or(|old| old.message != it.message);
        if let (Some(why), Some(Decision::Wait(reason))) = (after.filter(is_news), &old.decision) {
            tell(Severity::Warning, &why.reason, &wording::waiting_in_full(reason));
        } else if let Some(gated) = after.filter(|it| it.reason == GATED && before != after) {
            tell(Severity::Normal, GATED, &gated.message);
        }
        if let (Some(_), Some(Decision::Preempt(by))) = (turned(PREEMPTED), &old.decision) {
            let news = |it: &Record| News {
                about: Target { kind: Kind::Workload, key: by.workload.clone() },
                uid: it.uid.clone(),
                severity: Severity::Normal,
                reason: "PreemptedWorkload".into(),
                // The same for each victim, so that they are counted in one Event.
                note: "It has preempted another workload, whose own Events name this one".into(),
            };
            self.output.news.extend(self.workloads.get(&by.workload).map(Box::as_ref).map(news));
        }
    }
}
