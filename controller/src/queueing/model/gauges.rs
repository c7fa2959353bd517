//! The metrics that are read off the model at each scrape.

use std::collections::BTreeMap;

use berth_api::kueue::conditions::{self, ADMITTED, FINISHED, QUOTA_RESERVED};
use berth_planner::{Amount, Inactive, Key, QueueReport, Trouble};

use super::Model;
use crate::queueing::metrics::{Gauges, Labels, Owner};

impl Model {
    /// Only the model that decides has any, so that sums over the replicas are right.
    pub fn metrics(&mut self) -> String {
        let mut gauges = Gauges::default();
        if self.decides {
            gauges.set(&Owner::Nobody, "berth_leader", Vec::new(), 1.0);
            gauges.set(&Owner::Nobody, "berth_queues_behind", Vec::new(), self.planner.queues_behind() as f64);
            self.gauge_savings(&mut gauges, crate::clock::now());
            self.cluster_queues.keys().for_each(|name| _ = self.gauge_cluster_queue(&mut gauges, name));
            self.local_queues.keys().for_each(|key| _ = self.gauge_local_queue(&mut gauges, key));
            let cohorts = self.planner.cohorts().filter(|name| !self.deleted_cohorts.contains(&***name));
            cohorts.for_each(|name| _ = self.gauge_cohort(&mut gauges, name));
            self.gauge_unadmitted(&mut gauges);
        }
        self.metrics.encode(gauges)
    }

    fn gauge_unadmitted(&self, gauges: &mut Gauges) {
        let mut counts = BTreeMap::<_, f64>::new();
        for (key, record) in
            self.workloads.iter().filter(|(_, it)| !it.deleted && it.is(ADMITTED).or(it.is(FINISHED)).is_none())
        {
            let why = match conditions::find(&record.status.conditions, QUOTA_RESERVED) {
                Some(it) if it.status == "True" => ("UnsatisfiedAdmissionChecks", ""),
                reserved => ("NoReservation", reserved.map_or("PendingEvaluation", |it| &it.reason)),
            };
            if let Some(queue) = self.cluster_queue_of(key, record).filter(|it| self.cluster_queues.contains_key(*it)) {
                *counts.entry((queue, &key.namespace, &record.queue, why)).or_default() += 1.0;
            }
        }
        for ((queue, namespace, local, (reason, cause)), count) in counts {
            let mut labels = vec![("reason", reason.into()), ("underlying_cause", cause.into())];
            gauges.add(&Owner::ClusterQueue(queue.clone()), "unadmitted_workloads", labels.clone(), count);
            labels.push(("cluster_queue", queue.clone()));
            gauges.add(&Owner::LocalQueue(Key::new(namespace, local)), "unadmitted_workloads", labels, count);
        }
    }

    fn gauge_cluster_queue(&self, gauges: &mut Gauges, name: &str) -> Option<()> {
        let (report, owner, cohorts) =
            (self.planner.cluster_queue(name)?, Owner::ClusterQueue(name.into()), self.planner.ancestors(name));
        let [parent, root] =
            [cohorts.first(), cohorts.last()].map(|it| it.map(ToString::to_string).unwrap_or_default());
        gauge_queue(gauges, &owner, &report);
        let state = match &report.inactive {
            None => "active",
            Some(Inactive::ClusterQueue(_, Trouble::Terminating)) => "terminating",
            Some(_) => "pending",
        };
        let mut set = |name, labels: Labels, value| gauges.set(&owner, name, labels, value);
        for status in ["pending", "active", "terminating"] {
            set("cluster_queue_status", vec![("status", status.into())], f64::from(status == state));
        }
        set("cluster_queue_info", vec![("parent_cohort", parent.clone()), ("root_cohort", root)], 1.0);
        report
            .share
            .map(share)
            .into_iter()
            .for_each(|it| set("cluster_queue_weighted_share", vec![("cohort", parent.clone())], it));
        let covered = report.slots.iter().map(|it| (it.slot.resource.clone(), Amount::ZERO));
        for (resource, amount) in covered.chain(self.planner.asked(name)) {
            set("cluster_queue_resource_pending", vec![("resource", resource)], units(amount));
        }
        for it in &report.slots {
            let labels = vec![
                ("cohort", parent.clone()),
                ("flavor", it.slot.flavor.clone()),
                ("resource", it.slot.resource.clone()),
            ];
            let amounts = [
                ("cluster_queue_nominal_quota", Some(it.quota.nominal)),
                ("cluster_queue_borrowing_limit", it.quota.borrowing_limit),
                ("cluster_queue_lending_limit", it.quota.lending_limit),
                ("cluster_queue_resource_reservation", Some(it.reserved)),
                ("cluster_queue_resource_usage", Some(it.used)),
            ];
            amounts.into_iter().for_each(|(name, amount)| set(name, labels.clone(), amount.map_or(0.0, units)));
        }
        Some(())
    }

    fn gauge_local_queue(&self, gauges: &mut Gauges, key: &Key) -> Option<()> {
        let (report, owner) = (self.planner.local_queue(key)?, Owner::LocalQueue(key.clone()));
        gauge_queue(gauges, &owner, &report);
        for (word, is_so) in
            [("True", report.inactive.is_none()), ("False", report.inactive.is_some()), ("Unknown", false)]
        {
            gauges.set(&owner, "status", vec![("active", word.into())], is_so.into());
        }
        for it in &report.slots {
            let labels = vec![("flavor", it.slot.flavor.clone()), ("resource", it.slot.resource.clone())];
            gauges.set(&owner, "resource_reservation", labels.clone(), units(it.reserved));
            gauges.set(&owner, "resource_usage", labels, units(it.used));
        }
        Some(())
    }

    fn gauge_cohort(&self, gauges: &mut Gauges, name: &str) -> Option<()> {
        let (report, owner) = (self.planner.cohort(name).filter(|it| it.flaw.is_none())?, Owner::Cohort(name.into()));
        let (parent, root) =
            (report.ancestors.first().map_or("", |it| it), report.ancestors.last().map_or(name, |it| it));
        let of_cohort = |labels: Labels| [vec![("cohort", name.to_owned())], labels].concat();
        gauges.set(
            &Owner::Nobody,
            "cohort_info",
            of_cohort(vec![("parent_cohort", parent.into()), ("root_cohort", root.into())]),
            1.0,
        );
        report
            .share
            .map(share)
            .into_iter()
            .for_each(|it| gauges.set(&Owner::Nobody, "cohort_weighted_share", of_cohort(Vec::new()), it));
        gauges.set(&owner, "admitted_active_workloads", Vec::new(), report.admitted as f64);
        for (slot, quota, reserved) in report.slots {
            let labels = vec![("flavor", slot.flavor), ("resource", slot.resource)];
            gauges.set(&owner, "quota", labels.clone(), units(quota));
            gauges.set(&owner, "resource_reservations", labels, units(reserved));
        }
        Some(())
    }
}

fn gauge_queue(gauges: &mut Gauges, owner: &Owner, report: &QueueReport) {
    for (status, count) in [("active", report.in_line), ("inadmissible", report.pending - report.in_line)] {
        gauges.set(owner, "pending_workloads", vec![("status", status.into())], count as f64);
    }
    gauges.set(owner, "reserving_active_workloads", Vec::new(), report.reserving as f64);
    gauges.set(owner, "admitted_active_workloads", Vec::new(), report.admitted as f64);
}

/// Kueue's is not a number where one with no weight borrows.
fn share(share: f64) -> f64 {
    if share.is_finite() { share } else { f64::NAN }
}

fn units(amount: Amount) -> f64 {
    amount.0 as f64 / 1000.0
}
