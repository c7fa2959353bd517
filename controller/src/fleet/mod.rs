//! The manager of a fleet: MultiKueue's admission check, which sends jobs to other clusters.
//!
//! ```text
//! Workload ──► look ──► planner ──► its status
//!                ▲         │ orders
//!        answers │         ▼
//!                └──── errands, in a queue for each worker ◄── that worker's watches
//! ```
//!
//! A look talks only to the manager's API server, so a slow worker delays nothing but its own errands. Both read afresh.

mod answer;
mod belongings;
mod errand;
mod kubeconfig;
mod look;
mod mirror;
mod parcel;
mod quota;
mod roster;
mod session;
mod settings;
mod status;
mod wording;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use berth_api::{
    events::{Recorder, Severity},
    kueue,
    report::refusal,
};
use berth_planner::{
    Key,
    fleet::{Dispatch, Fleet},
};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
pub use mirror::suspended;
use parcel::Cargo;
use roster::Roster;
use session::Line;
pub use settings::{Flags, Settings};
use tokio::sync::Notify;

use crate::{
    config::Config,
    queueing::Desk,
    work_queue::{Next, WorkQueue},
};

struct Manager<'a> {
    client: &'a Client,
    config: &'a Config,
    desk: &'a Desk,
    looks: &'a WorkQueue<Key, ()>,
    /// Of the admission checks.
    checks: WorkQueue<String, ()>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    roster: Roster,
    fleet: Fleet,
    lines: BTreeMap<String, Rc<Line>>,
    /// By the Workload.
    cases: BTreeMap<Key, Case>,
}

#[derive(Default)]
struct Case {
    dispatch: Dispatch,
    cargo: Option<Cargo>,
    /// Its priority, if room elsewhere would matter to it.
    waits: Option<i32>,
    /// By the worker.
    grants: BTreeMap<String, kueue::Admission>,
    /// The flavors that it could not be charged for at its last look.
    unpaid: BTreeSet<String>,
}

/// `looks` gets each workload that changes and that has one of its checks, or is away.
pub async fn run(client: &Client, config: &Config, desk: &Desk, looks: &WorkQueue<Key, ()>) {
    let fleet = Fleet { rules: config.multi_kueue.rules(&config.fleet), ..Fleet::default() };
    let state = State { fleet, ..State::default() }.into();
    let manager = &Manager { client, config, desk, looks, checks: WorkQueue::new(Duration::ZERO), state };
    let is_used = Notify::new();
    let work = async {
        is_used.notified().await;
        tokio::join!(
            manager.checks.run(2, async |name, ()| manager.activate(&name).await.map(|()| Next::Done)),
            looks.run(8, async |key, ()| match manager.look(&key).await {
                Err(error) if refusal(&*error) == Some(409) => Ok(Next::After(Duration::from_millis(20))),
                result => result,
            }),
            manager.follow_capacity(),
        )
    };
    tokio::join!(manager.follow_roster(&is_used), work);
}

impl Manager<'_> {
    /// Has those that wait looked at again, the most urgent first, and all that have dealings with a worker.
    fn wake(&self, worker: Option<&String>) {
        let state = self.state.borrow();
        let is_due = |it: &Case| it.waits.is_some() || it.dispatch.workers().any(|it| Some(it) == worker);
        let mut due = Vec::from_iter(state.cases.iter().filter(|it| is_due(it.1)));
        due.sort_by_key(|it| std::cmp::Reverse(it.1.waits));
        due.into_iter().for_each(|it| self.looks.push(it.0.clone(), ()));
    }

    /// Nothing waits for it.
    fn tell(&self, about: ObjectReference, severity: Severity, reason: &str, note: &str) {
        let recorder = Recorder { client: self.client.clone(), reporter: "berth-controller" };
        let (reason, note) = (reason.to_owned(), note.to_owned());
        tokio::spawn(async move { recorder.tell(about, severity, &reason, &note).await });
    }
}
