//! Carries out one order on one worker. Any of them can be repeated, from wherever an earlier try got to.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result};
use berth_api::{
    kueue::{
        Workload,
        conditions::{self, ADMITTED, DISPATCHED},
    },
    names::{LEASE_ANNOTATION, POD_SET_LABEL, WORKLOAD_ANNOTATION},
    report::{describe, refusal},
};
use berth_planner::{
    Key, Time,
    fleet::{Answer, Cause, Footing, Grant, Order, Terms},
};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    core::v1::{Event, Pod},
    resource::v1::ResourceClaimTemplate,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::NamespaceResourceScope,
};
use serde_json::{Value, json};

use super::{
    answer, mirror,
    parcel::{self, Cargo, STAMP_ANNOTATION},
    session::Session,
    status,
};
use crate::{
    clock,
    jobs::{
        self,
        gated::{self, GROUP_LABEL, POD},
        labels::annotation,
    },
    kinds::Job,
    watch::key,
    work_queue::Next,
};

/// For what no watch shows.
const SOON: Duration = Duration::from_millis(300);
const LATER: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 16;

pub struct Errand<'a> {
    session: &'a Session<'a>,
    original: &'a Key,
    copy: Key,
    cargo: Option<Cargo>,
    /// When to come back, though nothing may have changed.
    pause: Option<Duration>,
}

/// The worker will not have it, and would say the same again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unwelcome(String);

fn failed(cause: Cause, message: &str) -> Answer {
    Answer::Failed { cause, message: message.into() }
}

impl<'a> Errand<'a> {
    pub async fn carry_out(session: &'a Session<'a>, original: &'a Key) -> Result<Next> {
        let (manager, worker) = (session.manager, &session.line.name);
        let found = manager
            .state
            .borrow()
            .cases
            .get(original)
            .and_then(|it| Some((it.dispatch.order_for(worker)?, it.cargo.clone())));
        let Some(((serial, order), cargo)) = found else { return Ok(Next::Done) };
        let copy = Key::new(&original.namespace, parcel::copy_name(&original.name));
        let mut errand = Self { session, original, copy, cargo, pause: None };
        let answer = match &order {
            Order::Offer(terms) => errand.offer(terms).await,
            Order::Run => errand.run().await,
            Order::Withdraw => errand.recall().await,
        };
        let answer = match answer {
            Err(error) if error.is::<Unwelcome>() => Some(Answer::Never(error.to_string())),
            Err(error) if refusal(&*error) == Some(409) => return Ok(Next::After(SOON)),
            answer => answer.with_context(|| format!("on worker {worker}"))?,
        };
        if let Some((answer, case)) = answer.zip(manager.state.borrow_mut().cases.get_mut(original))
            && case.dispatch.hear(worker, serial, answer, clock::now())
        {
            manager.looks.push(original.clone(), ());
        }
        Ok(errand.pause.map_or(Next::Done, Next::After))
    }

    fn come_back_in(&mut self, pause: Duration) {
        self.pause = Some(self.pause.map_or(pause, |it| it.min(pause)));
    }

    fn here<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.session.manager.client.clone(), &self.copy.namespace)
    }

    fn there<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.session.client.clone(), &self.copy.namespace)
    }

    fn any(&self, client: &Client, kind: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(client.clone(), &self.copy.namespace, kind)
    }

    async fn create(&self, kind: &ApiResource, object: Value) -> Result<()> {
        match self
            .any(&self.session.client, kind)
            .create(&PostParams::default(), &serde_json::from_value(object)?)
            .await
        {
            Err(error) if matches!(refusal(&error), Some(400 | 403 | 404 | 422)) => {
                Err(Unwelcome(format!("creating its {}: {}", kind.kind, describe(&error))).into())
            }
            result => Ok(result.map(drop)?),
        }
    }

    async fn delete(&self, kind: &ApiResource, object: &impl ResourceExt) -> Result<()> {
        let preconditions = Some(Preconditions { uid: object.uid(), resource_version: None });
        let params = DeleteParams { preconditions, ..DeleteParams::background() };
        match self.any(&self.session.client, kind).delete(&object.name_any(), &params).await {
            Err(error) if refusal(&error) != Some(404) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// The twins of its job or its pods.
    async fn twins(&self) -> Result<Option<(ApiResource, Vec<DynamicObject>)>> {
        let kinds = &self.session.manager.config.kinds;
        let Some((cargo, kind)) = self.cargo.as_ref().and_then(|it| Some((it, kinds.named(&it.kind)?.resource())))
        else {
            return Ok(None);
        };
        let api = self.any(&self.session.client, &kind);
        let found = match cargo.kind == POD {
            true => api
                .list(&ListParams::default().labels(&format!("{GROUP_LABEL}={}", self.copy.name)))
                .await
                .map(|it| it.items),
            false => api.get(&cargo.name).await.map(|it| vec![it]),
        };
        let mut all = found.or_else(|error| if refusal(&error) == Some(404) { Ok(Vec::new()) } else { Err(error) })?;
        all.retain(|it| {
            self.session.is_own(&it.metadata) && parcel::original(&it.metadata).as_ref() == Some(self.original)
        });
        Ok(Some((kind, all)))
    }

    async fn read(&self) -> Result<(Option<Workload>, Option<Workload>, Vec<DynamicObject>)> {
        let (here, there) = (self.here::<Workload>(), self.there::<Workload>());
        // In this order, so that a twin which an eviction has stopped comes with a copy that says so.
        let (workload, twins) = tokio::join!(here.get_opt(&self.original.name), self.twins());
        Ok((workload?, there.get_opt(&self.copy.name).await?, twins?.map(|it| it.1).unwrap_or_default()))
    }

    /// Work that has succeeded meanwhile is not thrown away.
    async fn recall(&mut self) -> Result<Option<Answer>> {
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

    fn is_here(&self, workload: &Workload) -> bool {
        workload.status.iter().any(|it| it.cluster_name.as_ref() == Some(&self.session.line.name))
    }

    /// Returns whether all is gone.
    async fn withdraw(&mut self) -> Result<bool> {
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

    async fn offer(&mut self, terms: &Terms) -> Result<Option<Answer>> {
        let ((Some(workload), copy, twins), Some(cargo)) = (self.read().await?, self.cargo.clone()) else {
            return Ok(None);
        };
        match &copy {
            Some(it) if !self.session.is_own(&it.metadata) => {
                return Err(Unwelcome(format!("it has another Workload named {}", self.copy)).into());
            }
            Some(it)
                if twins.is_empty() && parcel::is_current(it, &workload) && parcel::terms(&it.metadata) == *terms =>
            {
                return Ok(Some(self.answer(it)));
            }
            // A twin from an earlier time would start with the copy.
            _ if (copy.is_some() || !twins.is_empty()) && !self.withdraw().await? => return Ok(None),
            _ => {}
        }
        self.send_templates(&workload).await?;
        let copy = json!(self.session.copy(&workload, &cargo, terms));
        self.create(&ApiResource::erase::<Workload>(&()), copy).await.map(|()| None)
    }

    fn answer(&self, copy: &Workload) -> Answer {
        let admission = copy.status.as_ref().and_then(|it| it.admission.clone());
        if let Some((admission, case)) =
            admission.zip(self.session.manager.state.borrow_mut().cases.get_mut(self.original))
        {
            case.grants.insert(self.session.line.name.clone(), admission);
        }
        answer::of(copy)
    }

    /// The worker's own template of a name is left as it is.
    async fn send_templates(&self, workload: &Workload) -> Result<()> {
        let pods = workload.spec.pod_sets.iter().filter_map(|it| it.pod_template().ok()?.spec?.resource_claims);
        let kind = ApiResource::erase::<ResourceClaimTemplate>(&());
        let (here, there) = (self.here::<ResourceClaimTemplate>(), self.there::<ResourceClaimTemplate>());
        let mut has_sent = false;
        for name in BTreeSet::from_iter(pods.flatten().filter_map(|it| it.resource_claim_template_name)) {
            let (Some(own), found) = (here.get_opt(&name).await?, there.get_opt(&name).await) else { continue };
            match found {
                Ok(Some(old))
                    if self.session.is_own(&old.metadata)
                        && annotation(&old.metadata, STAMP_ANNOTATION) != own.metadata.uid.as_ref() =>
                {
                    self.delete(&kind, &old).await?
                }
                Ok(None) => {}
                // It may have one all the same.
                Err(error) if refusal(&error) == Some(403) => continue,
                other => {
                    other?;
                    continue;
                }
            }
            let mut new = ResourceClaimTemplate { metadata: self.session.wrap(&own.metadata), ..own.clone() };
            new.annotations_mut().extend(own.uid().map(|it| (STAMP_ANNOTATION.into(), it)));
            self.create(&kind, json!(new)).await?;
            has_sent = true;
        }
        // The worker would refuse a copy that it saw before them.
        tokio::time::sleep(if has_sent { SOON } else { Duration::ZERO }).await;
        Ok(())
    }

    async fn run(&mut self) -> Result<Option<Answer>> {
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
            Err(error) if refusal(&*error) == Some(409) => {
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
