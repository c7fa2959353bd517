//! One look at one Workload: the planner's orders go to the workers, and its verdict into the status.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::{
    events::Severity,
    kueue::{
        Verdict as Check, Workload,
        conditions::{self, DISPATCHED},
    },
    names::COST_ANNOTATION,
};
use berth_planner::{
    Key,
    fleet::{Dispatcher, Job, Plan, Stage, Verdict},
};
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::{
    Manager, State, mirror,
    parcel::Cargo,
    status::{self, Draft, LEASE_LENGTH_ANNOTATION},
    wording,
};
use crate::{
    clock, digest,
    jobs::{self, labels::says_true},
    kinds::ELASTIC,
    patch::difference,
    queueing::Charge,
    work_queue::Next,
};

/// The model may not have seen this version yet.
const MODEL_TIME: Duration = Duration::from_millis(20);

impl Manager<'_> {
    pub(super) async fn look(&self, key: &Key) -> Result<Next> {
        let api = Api::<Workload>::namespaced(self.client.clone(), &key.namespace);
        let Some(mut workload) = api.get_opt(&key.name).await? else {
            self.plan(key, &Job::default(), None);
            return Ok(Next::Done);
        };
        let mut checks = workload.status.iter().flat_map(|it| &it.admission_checks).map(|it| it.name.clone());
        let check = checks.find(|it| self.state.borrow().roster.checks.contains_key(it));
        let (check, now) = (check.as_deref(), clock::now());
        let mut job = status::job(&workload, check);
        let workers = check.and_then(|it| Some(self.state.borrow().roster.config_of(it).ok()?.clusters.clone()));
        job.workers = workers.unwrap_or_default();
        if job.stage == Stage::Sought {
            if let Some(why) = self.objection(&workload).filter(|_| job.cluster.is_none()) {
                let mut draft =
                    Draft { status: workload.status.clone().unwrap_or_default(), workload: &workload, check, now };
                draft.say(Check::Rejected, "CannotBeSent", &why);
                return self.write(draft).await.map(|()| Next::Done);
            }
            let (key, sets) = (key.clone(), job.sets.clone());
            job.quota = self
                .desk
                .ask(move |model| model.alternatives(&key, &sets))
                .await
                .context("the queues are not known yet")?;
        }

        let Plan { verdict, deadline, .. } =
            self.plan(key, &job, Some(&workload).filter(|_| check.is_some() || job.cluster.is_some()));
        let next = deadline.map_or(Next::Done, |it| Next::After(it.saturating_sub(clock::now())));
        let Some(verdict) = verdict else { return Ok(next) };
        let worker = if let Verdict::Commit(worker) = &verdict { Some(worker) } else { job.cluster.as_ref() };
        let (flavors, price) = worker.map(|it| self.terms(key, it)).unwrap_or_default();
        let cost = price.map(|it| it * job.accelerators());
        match &verdict {
            Verdict::Commit(worker) if !self.charge(key, &workload, worker).await? => {
                return Ok(Next::After(MODEL_TIME));
            }
            Verdict::Commit(worker) => workload = self.annotate(workload, worker, cost).await?,
            Verdict::Clear(_)
                if let Some(id) = jobs::owner(&workload, &self.config.kinds).filter(|_| job.cluster.is_some()) =>
            {
                // It is only for show.
                _ = mirror::clear(self.client, self.config, &id).await;
            }
            _ => {}
        }
        let place =
            wording::place(worker.map_or("", |it| it), &flavors, cost, workload.spec.maximum_execution_time_seconds);
        let mut draft = Draft { status: workload.status.clone().unwrap_or_default(), workload: &workload, check, now };
        draft.apply(&verdict, &place, self.state.borrow().fleet.rules.dispatcher != Dispatcher::External);
        self.write(draft).await.map(|()| next)
    }

    fn objection(&self, workload: &Workload) -> Option<String> {
        match jobs::owner(workload, &self.config.kinds) {
            None => Some("It has no job of a kind that is queued, so there is nothing to send".into()),
            _ if says_true(&workload.metadata, ELASTIC) => {
                Some(format!("An elastic job cannot be sent; remove {ELASTIC}"))
            }
            _ => digest::fleet::wishes(workload.annotations()).err(),
        }
    }

    /// `workload` is absent unless it is the fleet's.
    fn plan(&self, key: &Key, job: &Job, workload: Option<&Workload>) -> Plan {
        let State { fleet, lines, cases, .. } = &mut *self.state.borrow_mut();
        let case = cases.entry(key.clone()).or_default();
        let mut job = job.clone();
        job.quota.spent.append(&mut case.unpaid);
        let cargo = workload.and_then(|it| jobs::owner(it, &self.config.kinds));
        case.cargo = cargo.as_ref().map(Cargo::of).or(case.cargo.take());
        let waits = matches!(job.stage, Stage::Sought | Stage::Resting | Stage::Accepted { is_final: false });
        case.waits = workload.filter(|_| waits).map(|it| it.spec.priority.unwrap_or(0));
        let plan = case.dispatch.plan(&job, fleet, clock::now());
        // The errand of its own cluster also follows the Workload.
        for line in plan.orders.iter().chain(&job.cluster).filter_map(|it| lines.get(it)) {
            line.errands.push(key.clone(), ());
        }
        if case.dispatch.is_idle() && (workload.is_none() || job.stage == Stage::Finished) {
            cases.remove(key);
        }
        plan
    }

    /// The flavors that a worker has given it, and their price.
    fn terms(&self, key: &Key, worker: &str) -> (Vec<String>, Option<f64>) {
        let state = self.state.borrow();
        let flavors = state.cases.get(key).map(|it| it.dispatch.flavors_in(worker).to_vec()).unwrap_or_default();
        let price = state.fleet.workers.get(worker).and_then(|it| it.price(&flavors));
        (flavors, price)
    }

    /// Returns whether it now holds quota for what the worker has given it.
    async fn charge(&self, key: &Key, workload: &Workload, worker: &str) -> Result<bool> {
        let given =
            self.state.borrow().cases.get(key).and_then(|it| it.grants.get(worker).cloned()).unwrap_or_default();
        let (own, version) = (key.clone(), workload.resource_version().unwrap_or_default());
        let charge = self
            .desk
            .ask(move |model| model.recharge(&own, &version, &given))
            .await
            .context("the queues are not known yet")?;
        if charge == Charge::Refused {
            let flavors = self.terms(key, worker).0;
            self.state.borrow_mut().cases.entry(key.clone()).or_default().unpaid.extend(flavors);
        }
        Ok(charge == Charge::Done)
    }

    /// Only a worker that runs Berth keeps to a lease.
    async fn annotate(&self, workload: Workload, worker: &str, cost: Option<f64>) -> Result<Workload> {
        let is_berth = self.state.borrow().fleet.workers.get(worker).is_some_and(|it| it.is_berth);
        let lease = digest::fleet::wishes(workload.annotations()).ok().and_then(|it| it.failover).filter(|_| is_berth);
        let new = [
            (COST_ANNOTATION, cost.map(|it| format!("{it:.2}"))),
            (LEASE_LENGTH_ANNOTATION, lease.map(|it| it.as_secs().to_string())),
        ];
        if new.iter().all(|(key, it)| workload.annotations().get(*key) == it.as_ref()) {
            return Ok(workload);
        }
        let metadata =
            json!({ "resourceVersion": workload.resource_version(), "annotations": serde_json::Value::from_iter(new) });
        let api = Api::<Workload>::namespaced(self.client.clone(), &workload.namespace().unwrap_or_default());
        Ok(api
            .patch(&workload.name_any(), &PatchParams::default(), &Patch::Merge(json!({ "metadata": metadata })))
            .await?)
    }

    async fn write(&self, Draft { status, workload, .. }: Draft<'_>) -> Result<()> {
        let Some(old) = workload.status.as_ref().filter(|it| **it != status) else { return Ok(()) };
        let patch = json!({ "metadata": { "resourceVersion": workload.resource_version() }, "status": difference(&json!(old), json!(status)) });
        let api = Api::<Workload>::namespaced(self.client.clone(), &workload.namespace().unwrap_or_default());
        api.patch_status(&workload.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        let [old, new] = [old, &status].map(|it| conditions::find(&it.conditions, DISPATCHED));
        if let Some(new) = new.filter(|new| old.is_none_or(|old| old.reason != new.reason)) {
            let is_well = ["WaitingForWorker", "Sent", "Starting", "PodsBound", "RoomAtHome"].contains(&&*new.reason);
            self.tell(
                workload.object_ref(&()),
                if is_well { Severity::Normal } else { Severity::Warning },
                &new.reason,
                &new.message,
            );
        }
        Ok(())
    }
}
