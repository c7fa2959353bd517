//! Looks at sysfs, the links and the runtime, so that what appears, goes or changes is noticed.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_api::report::describe;
use berth_driver::{nic, tpu};
use tokio::{task::block_in_place, time::sleep};

use crate::{
    agent::{Agent, Books},
    nics, runtime,
    view::{Machine, View},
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
    let of_node = |view: &View| {
        view.node
            .as_ref()
            .map(|node| (agent.config.network.pool(node), node.addresses.clone(), nics::are_served(&agent, view)))
    };
    let mut pause = SECOND_LOOK;
    loop {
        let before = of_node(&agent.view());
        let scanned = scan(&agent, &mut *agent.books().await).await;
        agent.report("DiscoveryFailed", scanned.as_ref().err().map(|error| describe(&**error))).await;
        let troubles = agent.view().machine.as_ref().map(|it| [it.nic_trouble.clone(), it.rail_trouble.clone()]);
        for (reason, trouble) in ["NicWithdrawn", "RailsUnknown"].into_iter().zip(troubles.unwrap_or_default()) {
            agent.report(reason, trouble).await;
        }
        pause = tokio::select! {
            () = sleep(if scanned.is_ok() { pause } else { SECOND_LOOK }) => INTERVAL,
            () = agent.wait_for(|view| (of_node(view) != before).then_some(())) => INTERVAL,
            changed = changes.next() => {
                changed?;
                sleep(SETTLE).await;
                SECOND_LOOK
            }
        };
    }
}

/// Takes the books, so that it sees no link in the middle of a move.
pub async fn scan(agent: &Agent, books: &mut Books) -> Result<()> {
    let (sysfs, node) = (&agent.sysfs, agent.node().await);
    let pool = agent.config.network.pool(&node);
    let machine = block_in_place(|| -> Result<_> {
        let functions = sysfs.functions().with_context(|| format!("reading {}", sysfs.0.display()))?;
        let nic::Survey { mut free, candidates, linkless } =
            nic::survey(sysfs, &functions, &node.addresses, &agent.arguments.netns_dir)?;
        runtime::nics::notice_losses(agent, books, &linkless)?;
        let are_served = nics::are_served(agent, &agent.view()) == Some(true);
        free.retain(|nic| are_served && pool.offers(nic));
        // One that is held is as its claim has it.
        let own = Vec::from_iter(free.iter().filter(|nic| books.records().require_free(nic).is_ok()));
        let up = own.iter().filter(|nic| nic.link.as_ref().is_some_and(|link| link.settings.up));
        books.update(|records| {
            records.links_seen_up.extend(up.map(|nic| nic.function.address));
            Ok(())
        })?;
        let trouble = |nic: &_| nics::trouble(nic, &books.records().links_seen_up);
        let nic_trouble = own.into_iter().filter_map(trouble).reduce(|all, next| format!("{all}; {next}"));
        // No rails are better than wrong ones.
        let rails = nics::rails(agent, &pool, &functions, candidates);
        Ok(Machine {
            product: sysfs.product_name(),
            tpus: tpu::survey(sysfs, &functions),
            functions,
            rail_trouble: rails.as_ref().err().map(|error| format!("no device has a rail: {}", describe(&**error))),
            rails: rails.unwrap_or_default(),
            nic_trouble,
            free_nics: free.into_iter().filter(|nic| trouble(nic).is_none()).collect(),
        })
    })?;
    agent.edit_view(|view| view.machine = Some(machine));
    Ok(())
}
