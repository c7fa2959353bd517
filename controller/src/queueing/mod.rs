//! Feeds the planner from watches, and writes what it decides.
//!
//! ```text
//! watches ──► Model (digests, planner) ──► decisions ──► admissions: written at once
//!                                                   └──► reasons, queue status: merged, written after
//! ```
//!
//! The loop never waits for a write. Each write names the version that it was worked out from, and one that comes
//! too late is dropped: the newer version is on its way through the watch, and is decided afresh.

mod model;
mod status;
mod wording;
mod writer;

use std::time::Duration;

use futures::StreamExt;
use kube::{Client, runtime::watcher::Config};
use model::Model;
use writer::{Target, Write};

use crate::{watch::updates, work_queue::WorkQueue};

/// How long a cosmetic write waits for a newer one to replace it.
const MERGE_WINDOW: Duration = Duration::from_millis(250);
const BATCH: usize = 1024;

pub async fn run(client: Client) {
    let admissions = WorkQueue::<Target, Write>::new(Duration::ZERO);
    let reports = WorkQueue::<Target, Write>::new(MERGE_WINDOW);
    let write = |target, write| writer::write(&client, target, write);

    let watches = [
        updates(&client, Config::default(), Model::namespace),
        updates(&client, Config::default(), Model::flavor),
        updates(&client, Config::default(), Model::cluster_queue),
        updates(&client, Config::default(), Model::local_queue),
        updates(&client, Config::default(), Model::workload),
        updates(&client, Config::default(), Model::claim_template),
        updates(&client, Config::default(), Model::claim),
        updates(&client, Config::default(), Model::slice),
    ];
    let decide = async {
        let (mut model, mut unsynced) = (Model::default(), watches.len());
        let mut batches = futures::stream::select_all(watches).ready_chunks(BATCH);
        while let Some(batch) = batches.next().await {
            for update in batch {
                match update {
                    Some(apply) => apply(&mut model),
                    None => unsynced -= 1,
                }
            }
            if unsynced > 0 {
                continue;
            }
            for (target, write) in model.decide() {
                match write {
                    Some(write) if write.urgent => {
                        reports.cancel(&target);
                        admissions.push(target, write);
                    }
                    Some(write) => reports.push(target, write),
                    None => reports.cancel(&target),
                }
            }
        }
    };
    tokio::join!(decide, admissions.run(16, write), reports.run(4, write));
}
