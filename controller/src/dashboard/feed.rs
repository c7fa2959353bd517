//! All that any viewer could be shown. It is kept only while someone looks.

use std::{collections::BTreeMap, convert::Infallible, future, sync::Arc, time::Duration};

use berth_api::{names::MAX_LABEL_VALUE, report::describe};
use berth_overview::{Kind, Mirror, Objects, Source};
use berth_planner::Key;
use kube::Client;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::history::{History, Store};
use crate::queueing::Desk;

pub const KINDS: [Kind; 10] = [
    Kind::Node,
    Kind::Pod,
    Kind::ResourceClaim,
    Kind::GpuUsage,
    Kind::Workload,
    Kind::LocalQueue,
    Kind::ClusterQueue,
    Kind::Cohort,
    Kind::MultiKueueCluster,
    Kind::CapacityReport,
];
/// How long the watches outlast the last viewer.
const LINGER: Duration = Duration::from_mins(5);
/// How long a viewer waits for the first lists, before being told to come again.
const PATIENCE: Duration = Duration::from_secs(10);
const OBJECTS_INTERVAL: Duration = Duration::from_millis(500);
const PLACES_INTERVAL: Duration = Duration::from_secs(2);
const HISTORY_INTERVAL: Duration = Duration::from_secs(10);
/// Of each ClusterQueue. The model decides nothing while it counts them.
const MAX_PLACES: usize = 1000;

#[derive(Clone, Default)]
pub struct Snapshot {
    pub objects: Arc<Objects>,
    is_listed: bool,
    /// Why the objects may be out of date.
    pub trouble: Option<String>,
    /// By the Workload: its place in its ClusterQueue's line, from 0.
    pub places: Arc<BTreeMap<Key, usize>>,
    pub history: Arc<History>,
}

impl Snapshot {
    /// Those that have jobs or queues, after the viewer's own.
    pub fn namespaces(&self, own: &str) -> Vec<String> {
        let mut others = &self.objects.namespaces(Kind::Workload) | &self.objects.namespaces(Kind::LocalQueue);
        others.remove(own);
        let own = Some(own).filter(|it| (1..=MAX_LABEL_VALUE).contains(&it.len()));
        own.into_iter().chain(others).map(Into::into).collect()
    }
}

pub struct Feed {
    client: Client,
    desk: Option<Arc<Desk>>,
    store: Store,
    looks: Notify,
    snapshot: watch::Sender<Snapshot>,
}

impl Feed {
    pub fn new(client: &Client, namespace: &str, desk: Option<Arc<Desk>>) -> Self {
        let (store, snapshot) = (Store::new(client, namespace), watch::Sender::default());
        Self { client: client.clone(), desk, store, looks: Notify::new(), snapshot }
    }

    /// Or why there is none yet.
    pub async fn latest(&self) -> Result<Snapshot, String> {
        self.looks.notify_one();
        let mut receiver = self.snapshot.subscribe();
        _ = timeout(PATIENCE, receiver.wait_for(|it| it.is_listed)).await;
        match receiver.borrow().clone() {
            snapshot if snapshot.is_listed => Ok(snapshot),
            Snapshot { trouble, .. } => Err(trouble.unwrap_or_else(|| "Berth is still reading the cluster".into())),
        }
    }

    pub async fn run(&self) -> ! {
        loop {
            self.looks.notified().await;
            tracing::info!("watching for the dashboard");
            tokio::select! {
                () = async { while timeout(LINGER, self.looks.notified()).await.is_ok() {} } => {}
                _ = async { tokio::join!(self.follow_objects(), self.follow_places(), self.follow_history()) } => {}
            }
            self.snapshot.send_replace(Snapshot::default());
            tracing::info!("nobody looks at the dashboard, so its watches have ended");
        }
    }

    async fn follow_objects(&self) -> Infallible {
        let mut mirror = loop {
            match Mirror::open(&self.client, KINDS.map(Source::from)).await {
                Ok(mirror) => break mirror,
                Err(error) => self.snapshot.send_modify(|it| it.trouble = Some(describe(&error))),
            }
            sleep(PATIENCE / 2).await;
        };
        loop {
            let (objects, trouble) = (Arc::new(mirror.objects.clone()), mirror.trouble.clone());
            self.snapshot.send_modify(|it| (it.objects, it.trouble, it.is_listed) = (objects, trouble, true));
            mirror.changed().await;
            // One copy serves for all the changes of a moment.
            let more = async {
                loop {
                    mirror.changed().await;
                }
            };
            _ = timeout(OBJECTS_INTERVAL, more).await;
        }
    }

    async fn follow_places(&self) -> Infallible {
        let Some(desk) = &self.desk else { return future::pending().await };
        loop {
            let places = desk.ask(|model| model.places(MAX_PLACES)).await.unwrap_or_default();
            self.snapshot.send_modify(|it| it.places = places.into());
            sleep(PLACES_INTERVAL).await;
        }
    }

    async fn follow_history(&self) -> Infallible {
        loop {
            match self.store.read().await {
                Ok(history) => self.snapshot.send_modify(|it| it.history = history.into()),
                Err(error) => tracing::warn!(error = describe(&error), "cannot read the dashboard's history"),
            }
            sleep(HISTORY_INTERVAL).await;
        }
    }
}
