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

use futures::{StreamExt, stream::BoxStream};
use kube::{Client, runtime::watcher::Config};
use model::Model;
use writer::{Target, Write};

use crate::{
    watch::{Change, watch},
    work_queue::WorkQueue,
};

/// How long a cosmetic write waits for a newer one to replace it.
const MERGE_WINDOW: Duration = Duration::from_millis(250);
const BATCH: usize = 1024;

/// A change of one object, or `None` for the end of a watch's first list.
type Update = Option<Box<dyn FnOnce(&mut Model) + Send>>;

pub async fn run(client: Client) {
    let admissions = WorkQueue::<Target, Write>::new(Duration::ZERO);
    let reports = WorkQueue::<Target, Write>::new(MERGE_WINDOW);
    let write = |target, write| writer::write(&client, target, write);

    let watches = [
        updates(&client, Model::namespace),
        updates(&client, Model::flavor),
        updates(&client, Model::cluster_queue),
        updates(&client, Model::local_queue),
        updates(&client, Model::workload),
        updates(&client, Model::claim_template),
        updates(&client, Model::claim),
        updates(&client, Model::slice),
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

fn updates<K>(client: &Client, apply: fn(&mut Model, berth_planner::Key, Option<K>)) -> BoxStream<'static, Update>
where
    K: kube::Resource<DynamicType = ()> + Clone + std::fmt::Debug + serde::de::DeserializeOwned + Send + 'static,
{
    let update = move |change| -> Update {
        let Change::Object(key, object) = change else { return None };
        Some(Box::new(move |model| apply(model, key, object)))
    };
    watch(client, Config::default()).map(update).boxed()
}
