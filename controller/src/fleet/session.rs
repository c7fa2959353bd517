//! The connection to one worker: its watches, its errands, and whether it still answers.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result};
use berth_api::{
    kueue::{ClusterSource, MultiKueueCluster, Workload},
    names::{ORIGIN_LABEL, POD_SET_LABEL, REGION_LABEL},
    own::{CAPACITY_REPORT, CapacityReport, CapacityReportSpec, CapacityReportStatus, FlavorCapacity},
    report::{describe, refusal},
};
use berth_planner::{
    Key,
    fleet::{Link, Nodes, Pool, Worker},
};
use futures::{StreamExt, future, stream::SelectAll};
use k8s_openapi::{
    api::{core::v1::Pod, resource::v1::ResourceClaimTemplate},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, DynamicObject, ListParams, PostParams},
    core::PartialObjectMeta,
    runtime::watcher::Config,
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    Manager, State,
    answer::{self, Pods},
    errand::Errand,
    kubeconfig,
    parcel::{self, Cargo},
};
use crate::{
    clock, digest,
    kinds::Gates,
    watch::{Change, key, watch, watch_as},
    work_queue::WorkQueue,
};

/// Between calls that show whether it answers, and how long one may take.
const PULSE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(6);
/// A report that has not been renewed for so long is of a Berth that no longer runs.
const REPORT_LIFE: Duration = Duration::from_mins(5);

/// What outlasts a session.
pub struct Line {
    pub name: String,
    pub errands: WorkQueue<Key, ()>,
    pub closed: Notify,
    /// While it answers.
    pub client: RefCell<Option<Client>>,
    pub report: RefCell<Option<CapacityReportStatus>>,
    /// The names of the kinds of job that it has been sent.
    kinds: RefCell<BTreeSet<String>>,
    has_new_kind: Notify,
}

pub struct Session<'a> {
    pub manager: &'a Manager<'a>,
    pub line: &'a Line,
    pub client: Client,
    pub pods: RefCell<Pods>,
    /// By a copy: the Workload that it is of.
    originals: RefCell<BTreeMap<Key, Key>>,
}

impl Line {
    pub fn new(name: &str) -> Self {
        let (closed, client, report, kinds, has_new_kind) = Default::default();
        Self { name: name.into(), errands: WorkQueue::new(Duration::ZERO), closed, client, report, kinds, has_new_kind }
    }

    pub fn watch_kind(&self, name: &str) {
        if self.kinds.borrow_mut().insert(name.into()) {
            self.has_new_kind.notify_one();
        }
    }

    pub fn describe(&self, cluster: &MultiKueueCluster, worker: &mut Worker) {
        worker.region = cluster.labels().get(REGION_LABEL).cloned();
        // What runs there goes on, and nothing more is sent.
        let Ok(tariff) = digest::fleet::tariff(cluster.annotations()) else { return worker.pools.clear() };
        let pool = |it: &FlavorCapacity| {
            let nodes = it.nodes.as_ref().map(|all| {
                let amounts =
                    all.iter().map(|it| [it.count, it.milli_accelerators, it.milli_free].map(i32::unsigned_abs));
                amounts.map(|[count, all, free]| Nodes { count, all, free }).collect()
            });
            let (price, is_preemptible) = (it.price.or(tariff.price), it.preemptible || tariff.is_preemptible);
            let stock_out = it.stock_out.as_ref().map(|it| clock::of(&it.0));
            (it.name.clone(), Pool { price, is_preemptible, is_elastic: it.elastic, stock_out, nodes })
        };
        let report = self.report.borrow();
        let pools = report.as_ref().map(|it| it.flavors.iter().map(pool).collect());
        worker.pools = pools.unwrap_or_else(|| [(String::new(), tariff)].into());
    }
}

impl Manager<'_> {
    /// Until the worker is removed.
    pub(super) async fn serve(&self, line: Rc<Line>) {
        let again = async {
            loop {
                let trouble = self.converse(&line).await.err();
                line.client.take();
                self.set_link(&line.name, |old| match old {
                    Link::Up if trouble.is_none() => Link::Connecting(clock::now()),
                    Link::Up => Link::Lost(clock::now()),
                    Link::Connecting(since) | Link::Lost(since) => Link::Lost(since),
                });
                if trouble.is_some() {
                    _ = self.report_worker(&line.name, trouble).await;
                    sleep(PULSE).await;
                }
            }
        };
        tokio::select! { () = line.closed.notified() => {}, () = again => {} }
    }

    fn source(&self, name: &str) -> ClusterSource {
        self.state.borrow().roster.clusters.get(name).map(|it| it.spec.cluster_source.clone()).unwrap_or_default()
    }

    /// Ends well when the kubeconfig has changed, and otherwise with a reason and a message.
    async fn converse(&self, line: &Line) -> Result<(), (&'static str, String)> {
        let because = |reason| move |error: anyhow::Error| (reason, describe(&*error));
        let text = self.read_kubeconfig(&self.source(&line.name)).await.map_err(because("BadKubeConfig"))?;
        let file = kubeconfig::parse(&text).map_err(because("BadKubeConfig"))?;
        let hazard = kubeconfig::hazard(&file).filter(|_| !self.config.fleet.allow_unsafe_kubeconfigs);
        hazard.map_or(Ok(()), |it| Err(("InsecureKubeConfig", it)))?;
        let client = kubeconfig::connect(file).await.map_err(because("BadKubeConfig"))?;
        let session = Session { manager: self, line, client, pods: RefCell::default(), originals: RefCell::default() };
        let rotation = async {
            // The manager's own API server may be down for a moment.
            let is_passing = |error: anyhow::Error| error.is::<kube::Error>();
            while self.read_kubeconfig(&self.source(&line.name)).await.map_or_else(is_passing, |it| it == text) {
                sleep(PULSE * 2).await;
            }
        };
        tokio::select! {
            result = session.run() => result.map_err(because("ClientConnectionFailed")),
            () = rotation => Ok(()),
        }
    }

    fn set_link(&self, name: &String, new: impl FnOnce(Link) -> Link) {
        let has_changed = self.state.borrow_mut().fleet.workers.get_mut(name).is_some_and(|worker| {
            let link = new(worker.link);
            worker.epoch += u64::from(link == Link::Up);
            std::mem::replace(&mut worker.link, link) != link
        });
        if has_changed {
            self.wake(Some(name));
            self.state.borrow().roster.checks.keys().for_each(|it| self.checks.push(it.clone(), ()));
        }
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(PATIENCE, call).await.ok().context("It does not answer")?
}

impl Session<'_> {
    pub fn selector(&self) -> String {
        format!("{ORIGIN_LABEL}={}", self.manager.config.multi_kueue.origin())
    }

    /// Ends only with an error.
    async fn run(&self) -> Result<()> {
        let (manager, name) = (self.manager, &self.line.name);
        let has_reports = in_time(self.greet()).await?;
        let (copies, pods) = (Notify::new(), Notify::new());
        let work = async {
            tokio::join!(copies.notified(), pods.notified());
            self.line.client.replace(Some(self.client.clone()));
            manager.set_link(name, |_| Link::Up);
            for (key, _) in manager.state.borrow().cases.iter().filter(|it| it.1.dispatch.order_for(name).is_some()) {
                self.line.errands.push(key.clone(), ());
            }
            let errands = self.line.errands.run(8, async |key, ()| Errand::carry_out(self, &key).await);
            tokio::join!(errands, self.sweep(), async { manager.report_worker(name, None).await.ok() });
        };
        let reports = future::OptionFuture::from(has_reports.then(|| self.follow_report()));
        let all = async {
            tokio::join!(work, self.follow_copies(&copies), self.follow_pods(&pods), self.follow_jobs(), reports)
        };
        let pulse = async {
            let mut copied = None;
            loop {
                sleep(PULSE).await;
                in_time(self.knock::<Workload>()).await?;
                if self.line.client.borrow().is_some() {
                    _ = manager.report_worker(name, None).await;
                }
                let report = self.line.report.borrow().clone();
                if copied.as_ref() != Some(&report) && manager.copy_report(name, report.clone()).await.is_ok() {
                    copied = Some(report);
                }
            }
        };
        tokio::select! { _ = all => Ok(()), result = pulse => result }
    }

    async fn knock<K>(&self) -> Result<()>
    where
        K: kube::Resource<DynamicType = ()> + Clone + std::fmt::Debug + serde::de::DeserializeOwned,
    {
        let list = Api::<K>::all(self.client.clone()).list_metadata(&ListParams::default().limit(1)).await;
        list.map(drop).with_context(|| format!("listing its {}", K::plural(&())))
    }

    /// Asks for its report. Returns whether it has that kind.
    async fn greet(&self) -> Result<bool> {
        tokio::try_join!(self.knock::<Workload>(), self.knock::<Pod>())?;
        let (api, empty) = (Api::all(self.client.clone()), CapacityReport::new(CAPACITY_REPORT, CapacityReportSpec {}));
        let report = async {
            if api.get_opt(CAPACITY_REPORT).await?.is_none() {
                api.create(&PostParams::default(), &empty).await?;
                sleep(Duration::from_millis(500)).await;
            }
            api.get(CAPACITY_REPORT).await
        };
        match report.await {
            Err(error) if !matches!(refusal(&error), Some(403 | 404)) => {
                Err(error).context("reading its CapacityReport")
            }
            found => {
                self.note_report(found.as_ref().ok().and_then(|it| it.status.clone()));
                Ok(found.is_ok())
            }
        }
    }

    async fn follow_report(&self) {
        let mut changes = pin!(watch::<CapacityReport>(&self.client, Config::default().fields("metadata.name=berth")));
        loop {
            match timeout(REPORT_LIFE, changes.next()).await {
                Ok(Some(Change::Object(_, Some(report)))) if report.status.is_some() => self.note_report(report.status),
                Ok(Some(Change::Object(_, None))) => _ = self.greet().await,
                Err(_) => self.note_report(None),
                Ok(_) => {}
            }
        }
    }

    fn note_report(&self, new: Option<CapacityReportStatus>) {
        let new = new.filter(|it| clock::now() < clock::of(&it.renewed_at.0) + REPORT_LIFE);
        let old = self.line.report.replace(new.clone());
        let present = |it: &Option<CapacityReportStatus>| it.as_ref().map(|it| (it.workloads, it.flavors.clone()));
        let lasting = |it: &Option<CapacityReportStatus>| {
            let nodes = |it: &FlavorCapacity| {
                it.nodes
                    .iter()
                    .flatten()
                    .map(|it| i64::from(it.count) * (1 + i64::from(it.milli_accelerators)))
                    .sum::<i64>()
            };
            let flavor =
                |it: &FlavorCapacity| (nodes(it), FlavorCapacity { nodes: None, stock_out: None, ..it.clone() });
            it.as_ref().map(|it| (it.local_queues, Vec::from_iter(it.flavors.iter().map(flavor))))
        };
        {
            let State { roster, fleet, .. } = &mut *self.manager.state.borrow_mut();
            let Some((cluster, worker)) =
                roster.clusters.get(&self.line.name).zip(fleet.workers.get_mut(&self.line.name))
            else {
                return;
            };
            worker.is_berth = new.is_some();
            worker.revision += u64::from(present(&old) != present(&new));
            worker.epoch += u64::from(lasting(&old) != lasting(&new));
            self.line.describe(cluster, worker);
        }
        self.manager.wake(None);
    }

    /// For something that this manager has made here. Returns its Workload.
    fn found(&self, meta: &ObjectMeta, cargo: Option<Cargo>, may_stand: bool) -> Option<Key> {
        let (name, key) = (&self.line.name, parcel::original(meta).filter(|_| self.is_own(meta))?);
        let mut state = self.manager.state.borrow_mut();
        let case = state.cases.entry(key.clone()).or_default();
        case.cargo = case.cargo.take().or(cargo);
        if case.dispatch.order_for(name).is_none() {
            case.dispatch.find(name, may_stand.then(|| parcel::terms(meta)), clock::now());
            self.manager.looks.push(key.clone(), ());
        }
        self.line.errands.push(key.clone(), ());
        Some(key)
    }

    async fn follow_copies(&self, listed: &Notify) {
        let (changes, mut is_listed) =
            (watch::<PartialObjectMeta<Workload>>(&self.client, Config::default().labels(&self.selector())), false);
        let mut changes = pin!(changes);
        while let Some(change) = changes.next().await {
            let Change::Object(key, copy) = change else {
                is_listed = true;
                listed.notify_one();
                continue;
            };
            let original = copy.and_then(|it| self.found(&it.metadata, Cargo::of_copy(&it.metadata), !is_listed));
            let mut originals = self.originals.borrow_mut();
            originals.remove(&key).into_iter().for_each(|it| self.line.errands.push(it, ()));
            originals.extend(original.map(|it| (key, it)));
        }
    }

    async fn follow_pods(&self, listed: &Notify) {
        let mut changes = pin!(watch::<Pod>(&self.client, Config::default().labels(POD_SET_LABEL)));
        while let Some(change) = changes.next().await {
            let Change::Object(key, pod) = change else {
                listed.notify_one();
                continue;
            };
            let originals = self.originals.borrow();
            let copy = self.pods.borrow_mut().set(key, pod.as_ref().and_then(answer::sight));
            copy.and_then(|it| originals.get(&it)).into_iter().for_each(|it| self.line.errands.push(it.clone(), ()));
        }
    }

    async fn follow_jobs(&self) {
        let (mut watched, mut changes, mut known) = (BTreeSet::new(), SelectAll::new(), BTreeMap::new());
        loop {
            let new =
                Vec::from_iter(self.line.kinds.borrow().iter().filter(|it| watched.insert((*it).clone())).cloned());
            for kind in new.iter().filter_map(|it| self.manager.config.kinds.named(it)) {
                let jobs = watch_as::<DynamicObject>(
                    &self.client,
                    kind.resource(),
                    Config::default().labels(&self.selector()),
                );
                changes.push(jobs.map(move |it| (kind, it)).boxed_local());
            }
            tokio::select! {
                () = self.line.has_new_kind.notified() => {}
                Some((kind, change)) = changes.next() => if let Change::Object(key, job) = change {
                    let cargo = Cargo { kind: kind.name.clone(), name: key.name.clone() };
                    let (id, original) = ((&kind.name, key), job.and_then(|it| self.found(&it.metadata, Some(cargo), false)));
                    known.remove(&id).into_iter().for_each(|it| self.line.errands.push(it, ()));
                    known.extend(original.map(|it| (id, it)));
                }
            }
        }
    }

    /// Finds the jobs that have lost their copies, and removes the claim templates that nothing needs.
    async fn sweep(&self) {
        let Some(interval) = self.manager.config.multi_kueue.sweep_interval() else { return };
        let own = ListParams::default().labels(&self.selector());
        let mut unneeded = BTreeSet::new();
        loop {
            for kind in
                self.manager.config.kinds.queued().iter().filter(|it| it.gates.is_none_or(|it| it == Gates::Own))
            {
                let jobs = Api::<DynamicObject>::all_with(self.client.clone(), &kind.resource());
                if jobs.list_metadata(&own.clone().limit(1)).await.is_ok_and(|it| !it.items.is_empty()) {
                    self.line.watch_kind(&kind.name);
                }
            }
            let templates = Api::<ResourceClaimTemplate>::all(self.client.clone()).list_metadata(&own).await;
            let is_needed = |it: &Key| {
                let state = self.manager.state.borrow();
                let mut near = state
                    .cases
                    .range(Key::new(&it.namespace, "")..)
                    .take_while(|case| case.0.namespace == it.namespace);
                near.any(|it| it.1.dispatch.workers().any(|it| *it == self.line.name))
            };
            let spare =
                templates.into_iter().flatten().filter(|it| self.is_own(&it.metadata)).map(|it| key(&it.metadata));
            let spare = BTreeSet::from_iter(spare.filter(|it| !is_needed(it)));
            // Twice in a row, since a new leader may not have looked at their jobs yet.
            for it in spare.intersection(&unneeded).filter(|it| !is_needed(it)) {
                let api = Api::<ResourceClaimTemplate>::namespaced(self.client.clone(), &it.namespace);
                _ = api.delete(&it.name, &DeleteParams::default()).await;
            }
            unneeded = spare;
            sleep(interval).await;
        }
    }
}
