//! Sends the job to the worker that has won it, and follows it there.

use anyhow::{Context, Result};
use berth_api::{
    kueue::{
        Workload,
        conditions::{self, ADMITTED, DISPATCHED},
    },
    names::LEASE_ANNOTATION,
    report::is_taken,
};
use berth_planner::{
    Time,
    fleet::{Answer, Cause, Footing, Grant},
};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams},
};
use serde_json::json;

use super::{AT_ONCE, Errand, LATER, SOON, Unwelcome, failed};
use crate::fleet::{
    mirror,
    parcel::{self, Cargo},
    status,
};
use crate::{
    clock,
    jobs::{
        self,
        gated::{self, POD},
        labels::annotation,
    },
    kinds::Job,
    watch::key,
};

impl Errand<'_> {
    pub(super) async fn run(&mut self) -> Result<Option<Answer>> {
        let (workload, copy, twins) = self.read().await?;
        let (Some(workload), Some(cargo)) = (workload.filter(|it| self.is_here(it)), self.cargo.clone()) else {
            return Ok(None);
        };
        let copy = copy.filter(|it| self.session.is_own(&it.metadata));
        let mut answer = match &copy {
            Some(copy) if parcel::is_current(copy, &workload) => self.answer(copy),
            _ => failed(Cause::Other, "its Workload there was deleted, or is out of date"),
        };
        if let (Some(copy), Answer::Admitted(_)) = (&copy, &answer) {
            self.renew(copy, &workload).await?;
        }
        self.session.line.watch_kind(&cargo.kind);
        match cargo.kind == POD {
            true => self.run_pods(&workload, twins, &mut answer).await?,
            false => self.run_job(&workload, &cargo, twins.into_iter().next(), &mut answer).await?,
        }
        let Answer::Admitted(grant) = &mut answer else { return Ok(Some(answer)) };
        let is_final = workload.status.iter().any(|it| conditions::is_true(&it.conditions, DISPATCHED));
        let refused = self.session.pods.borrow().count(&self.copy, grant);
        let failure = match refused.filter(|_| grant.footing != Footing::Placed && !is_final) {
            Some(pod) => self.ask_autoscaler(&pod, grant).await,
            None => None,
        };
        Ok(Some(failure.unwrap_or(answer)))
    }

    /// Its lease, which it has before it has a job, and its priority.
    async fn renew(&mut self, copy: &Workload, workload: &Workload) -> Result<()> {
        let mut patch = json!({});
        if let Some(lease) = status::lease(workload) {
            let end = annotation(&copy.metadata, LEASE_ANNOTATION).and_then(|it| it.parse().ok()).map(Time::from_secs);
            if end < Some(clock::now() + lease * 3 / 4) {
                patch["metadata"]["annotations"][LEASE_ANNOTATION] =
                    (clock::now() + lease).as_secs().to_string().into();
            }
            self.come_back_in(lease / 8);
        }
        if copy.spec.priority != workload.spec.priority {
            patch["spec"]["priority"] = json!(workload.spec.priority);
        }
        if patch != json!({}) {
            self.there::<Workload>()
                .patch_metadata(&self.copy.name, &PatchParams::default(), &Patch::Merge(patch))
                .await?;
        }
        Ok(())
    }

    /// Whether it failed because preemptible nodes were taken from under it.
    fn was_reclaimed(&self, answer: &Answer) -> bool {
        let state = self.session.manager.state.borrow();
        let is_preemptible = |grant: &Grant| {
            state.fleet.workers.get(&self.session.line.name).is_some_and(|it| it.is_preemptible(&grant.flavors))
        };
        matches!(answer, Answer::Admitted(it) if is_preemptible(it))
            && self.session.pods.borrow().has_disrupted(&self.copy)
    }

    async fn run_job(
        &mut self,
        workload: &Workload,
        cargo: &Cargo,
        twin: Option<DynamicObject>,
        answer: &mut Answer,
    ) -> Result<()> {
        let (manager, is_admitted) = (self.session.manager, matches!(answer, Answer::Admitted(_)));
        let kind = manager.config.kinds.named(&cargo.kind).context("its kind is not known")?;
        let is_own = |it: &DynamicObject| {
            jobs::owner(workload, &manager.config.kinds).is_some_and(|id| it.uid() == Some(id.uid))
        };
        let Some(job) = self.any(manager.client, &kind.resource()).get_opt(&cargo.name).await?.filter(is_own) else {
            return Ok(());
        };
        let read = |object| Job::new(&manager.config.kinds, kind, object);
        let (job, has_run) =
            (read(job), workload.status.iter().any(|it| conditions::is_true(&it.conditions, ADMITTED)));
        let Some(twin) = twin.map(read) else {
            if is_admitted && has_run {
                *answer = failed(Cause::Other, "its job there was deleted");
            } else if is_admitted {
                self.send_job(&job, workload).await?;
            }
            return Ok(());
        };
        match twin.outcome() {
            Some(false) if self.was_reclaimed(answer) => {
                *answer = failed(Cause::NodesLost, "its pods were ended with their nodes")
            }
            Some(false) if matches!(answer, Answer::Failed { cause: Cause::NodesLost, .. }) => {}
            Some(_) => {
                mirror::job(manager.client, &job, &twin).await?;
                *answer = Answer::Admitted(Grant { is_ready: true, ..Grant::default() });
            }
            None if !is_admitted || !job.is_for_fleet() => {}
            None if job.is_suspended() => self.come_back_in(if has_run { SOON } else { LATER }),
            None => mirror::job(manager.client, &job, &twin).await?,
        }
        Ok(())
    }

    async fn send_job(&self, job: &Job, workload: &Workload) -> Result<()> {
        let kind = job.kind.resource();
        match self.create(&kind, self.session.job_twin(job, workload)).await {
            Err(error) if is_taken(&*error) => {
                let other = self.any(&self.session.client, &kind).get_metadata(&job.name_any()).await?;
                // An earlier job's twin is on its way out.
                let is_own = self.session.is_own(&other.metadata);
                Err(if is_own {
                    error
                } else {
                    Unwelcome(format!("it has another {} named {}", kind.kind, key(&job.metadata))).into()
                })
            }
            result => result,
        }
    }

    async fn run_pods(&mut self, workload: &Workload, twins: Vec<DynamicObject>, answer: &mut Answer) -> Result<()> {
        let (manager, kind) = (self.session.manager, ApiResource::erase::<Pod>(&()));
        let twins = twins.into_iter().map(DynamicObject::try_parse).collect::<Result<Vec<Pod>, _>>()?;
        if twins.iter().any(|it| gated::phase(it) == "Failed") && self.was_reclaimed(answer) {
            *answer = failed(Cause::NodesLost, "its pods were ended with their nodes");
        }
        let Some(id) = jobs::owner(workload, &manager.config.kinds) else { return Ok(()) };
        let (pods, is_admitted) = (gated::members(manager.client, &id).await?, matches!(answer, Answer::Admitted(_)));
        let tend = async |pod: &Pod| match twins.iter().find(|it| it.metadata.name == pod.metadata.name) {
            // How a pod ends that is being deleted says nothing of its work.
            Some(twin)
                if parcel::is_twin(twin, pod)
                    && (gated::phase(twin) == "Succeeded" || is_admitted)
                    && twin.metadata.deletion_timestamp.is_none() =>
            {
                mirror::pod(manager.client, pod, twin).await
            }
            None if is_admitted
                && gated::is_alive(pod)
                && let Some(twin) = self.session.pod_twin(pod, workload) =>
            {
                self.create(&kind, json!(twin)).await
            }
            _ => Ok(()),
        };
        stream::iter(&pods).map(Ok).try_for_each_concurrent(AT_ONCE, tend).await?;
        for twin in twins.iter().filter(|twin| {
            twin.metadata.deletion_timestamp.is_none() && !pods.iter().any(|pod| parcel::is_twin(twin, pod))
        }) {
            self.delete(&kind, twin).await?;
        }
        if id.kind != POD {
            let is_whole = pods.len() >= workload.spec.pod_sets.iter().map(|it| it.count.unsigned_abs() as usize).sum();
            self.come_back_in(if is_whole { LATER * 5 } else { LATER });
        }
        Ok(())
    }

    /// Cluster Autoscaler and Karpenter speak through the Events of a pod that waits.
    async fn ask_autoscaler(&mut self, pod: &str, grant: &mut Grant) -> Option<Answer> {
        self.come_back_in(LATER);
        let events = self
            .there::<Event>()
            .list(&ListParams::default().fields(&format!("involvedObject.uid={pod}")))
            .await
            .ok()?;
        let has = |it: &Event, reasons: &[&str]| it.reason.as_deref().is_some_and(|it| reasons.contains(&it));
        let (begun, failures) = (["TriggeredScaleUp", "Nominated"], ["FailedScaleUp", "NotTriggerScaleUp"]);
        let last = events
            .iter()
            .filter(|it| has(it, &begun) || has(it, &failures))
            .max_by_key(|it| (it.last_timestamp.clone(), has(it, &failures)))?;
        grant.footing = Footing::AwaitsNodes;
        has(last, &failures).then(|| failed(Cause::StockOut, last.message.as_deref().unwrap_or_default()))
    }
}
