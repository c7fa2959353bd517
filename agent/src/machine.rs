//! Looks at sysfs, the links and the runtime, so that what appears, goes or changes is noticed.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_api::report::describe;
use berth_driver::{nic, tpu};
use tokio::{task::block_in_place, time::sleep};

use crate::{
    agent::{Agent, Books},
    runtime,
    view::Machine,
};

/// Between looks, when no link changes.
const INTERVAL: Duration = Duration::from_secs(30);
/// Links change in bursts, and sysfs can lag behind them.
const SETTLE: Duration = Duration::from_secs(1);
const SECOND_LOOK: Duration = Duration::from_secs(4);

pub async fn follow(agent: Arc<Agent>) -> Result<()> {
    let changes = nic::Changes::subscribe().context("subscribing to changes of links")?;
    // First, because nothing is published before the machine has been scanned.
    runtime::check_cdi(&agent).await;
    agent.node().await;
    let mut pause = SECOND_LOOK;
    loop {
        let scanned = scan(&agent, &*agent.books().await).await;
        agent.report("DiscoveryFailed", scanned.as_ref().err().map(|error| describe(&**error))).await;
        pause = tokio::select! {
            () = sleep(if scanned.is_ok() { pause } else { SECOND_LOOK }) => INTERVAL,
            changed = changes.next() => {
                changed?;
                sleep(SETTLE).await;
                SECOND_LOOK
            }
        };
    }
}

/// Takes the books, so that it sees no link in the middle of a move.
pub async fn scan(agent: &Agent, _: &Books) -> Result<()> {
    let sysfs = &agent.sysfs;
    let functions = block_in_place(|| sysfs.functions()).with_context(|| format!("reading {}", sysfs.0.display()))?;
    let nic::Survey { free, rails } = nic::survey(sysfs, &functions, &agent.node().await.addresses).await?;
    let tpus = tpu::survey(sysfs, &functions);
    let machine = Machine { product: sysfs.product_name(), functions, tpus, rails, free_nics: free };
    agent.edit_view(|view| view.machine = Some(machine));
    Ok(())
}
