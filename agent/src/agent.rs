//! What the agent's tasks share.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use berth_api::events::{Recorder, Severity};
use berth_driver::pci::Sysfs;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use tokio::{
    sync::{Mutex, MutexGuard, watch},
    task::block_in_place,
    time::{Duration, timeout},
};

use crate::{
    cdi::Cdi,
    config::{Arguments, Config},
    ledger::{Ledger, Records},
    probes::Readiness,
    runtime,
    view::{Node, View},
};

/// For any one exchange with the API server or the kubelet.
const PATIENCE: Duration = Duration::from_secs(20);
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub struct Agent {
    pub arguments: Arguments,
    pub config: Config,
    pub client: Client,
    pub sysfs: Sysfs,
    pub cdi: Cdi,
    pub readiness: Readiness,
    pub gpu_users: runtime::gpus::Users,
    view: watch::Sender<View>,
    books: Mutex<Books>,
    recorder: Recorder,
    /// The last message of each kind of trouble.
    troubles: Mutex<BTreeMap<&'static str, String>>,
}

/// Whoever holds this may give out devices, move links and write CDI files.
pub struct Books {
    ledger: Ledger,
    view: watch::Sender<View>,
    /// The GPUs that the device plugin has given out since the layout task last cleared this.
    pub allocated: BTreeSet<String>,
}

impl Books {
    pub fn records(&self) -> &Records {
        self.ledger.records()
    }

    pub fn update<T>(&mut self, change: impl FnOnce(&mut Records) -> Result<T>) -> Result<T> {
        let result = block_in_place(|| self.ledger.update(change))?;
        edit(&self.view, |view| view.records.clone_from(self.ledger.records()));
        Ok(result)
    }
}

impl Agent {
    pub fn new(arguments: Arguments, config: Config, client: Client) -> Result<Self> {
        let mut ledger = Ledger::open(&arguments.state_dir)?;
        let boot = std::fs::read_to_string(BOOT_ID).with_context(|| format!("reading {BOOT_ID}"))?;
        ledger.update(|records| {
            records.enter_boot(boot.trim().into());
            Ok(())
        })?;
        let view = watch::Sender::new(View { records: ledger.records().clone(), ..View::default() });
        Ok(Self {
            sysfs: Sysfs(arguments.sysfs_root.clone()),
            cdi: Cdi::install(&arguments.cdi_dir, &arguments.hook_dir)?,
            readiness: Readiness::default(),
            gpu_users: runtime::gpus::Users::default(),
            books: Mutex::new(Books { ledger, view: view.clone(), allocated: BTreeSet::new() }),
            recorder: Recorder { client: client.clone(), reporter: "berth-agent" },
            troubles: Mutex::default(),
            arguments,
            config,
            client,
            view,
        })
    }

    pub async fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().await
    }

    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    pub fn views(&self) -> watch::Receiver<View> {
        self.view.subscribe()
    }

    pub fn edit_view(&self, change: impl FnOnce(&mut View)) {
        edit(&self.view, change);
    }

    /// Waits until `part` of the view is there.
    pub async fn wait_for<T>(&self, part: impl Fn(&View) -> Option<T>) -> T {
        let mut found = None;
        let present = |view: &View| {
            found = part(view);
            found.is_some()
        };
        drop(self.views().wait_for(present).await);
        found.expect("the view's sender lives as long as the agent")
    }

    pub async fn node(&self) -> Node {
        self.wait_for(|view| view.node.clone()).await
    }

    /// Says what is wrong in the log and in an Event on the Node, once for as long as it stays the same.
    pub async fn report(&self, reason: &'static str, trouble: Option<String>) {
        let Some(message) = trouble else {
            self.troubles.lock().await.remove(reason);
            return;
        };
        if self.troubles.lock().await.insert(reason, message.clone()).as_ref() == Some(&message) {
            return;
        }
        tracing::warn!(reason, "{message}");
        let Node { name, uid, .. } = self.node().await;
        let (api_version, kind) = (Some("v1".into()), Some("Node".into()));
        let node =
            ObjectReference { api_version, kind, name: Some(name), uid: Some(uid), ..ObjectReference::default() };
        if let Err(error) = patiently(self.recorder.record(node, Severity::Warning, reason, &message)).await {
            tracing::debug!(%error, reason, "the Event was not recorded");
        }
    }
}

/// Wakes the view's readers only if it has changed.
fn edit(view: &watch::Sender<View>, change: impl FnOnce(&mut View)) {
    view.send_if_modified(|view| {
        let before = view.clone();
        change(view);
        *view != before
    });
}

/// Gives up on a call that is never answered.
pub async fn patiently<T, E: Into<anyhow::Error>>(call: impl Future<Output = Result<T, E>>) -> Result<T> {
    timeout(PATIENCE, call).await.context("no answer")?.map_err(Into::into)
}
