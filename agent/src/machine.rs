//! Looks at the hardware again and again, so that what appears, fails or returns is noticed.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_api::report::describe;
use berth_driver::{gpu, nic};
use tokio::{
    sync::mpsc,
    task::block_in_place,
    time::{sleep, timeout},
};

use crate::{
    agent::{Agent, Books},
    layout,
    ledger::Interface,
    runtime,
    view::{Gpus, Machine, gpu_name},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// Starting NVML takes a few seconds for each GPU that nothing keeps open.
const NVML_PATIENCE: Duration = Duration::from_secs(30);

pub async fn follow_machine(agent: Arc<Agent>) -> Result<()> {
    agent.node().await;
    loop {
        // First, because nothing is published before the machine has been scanned.
        if let Some(off) = runtime::ignores_cdi(&agent.arguments.host_root).await {
            agent.edit_view(|view| view.cdi_off = off);
        }
        let scanned = scan_machine(&agent, &*agent.books().await).await;
        agent.report("DiscoveryFailed", scanned.err().map(|error| describe(&*error))).await;
        let view = agent.view();
        let matters = view.cards().next().is_some() || !view.nics().is_empty();
        agent.report("CdiDisabled", (view.cdi_off && matters).then(|| runtime::CDI_OFF.into())).await;
        sleep(INTERVAL).await;
    }
}

/// Takes the books, so that it sees no link in the middle of a move.
pub async fn scan_machine(agent: &Agent, _: &Books) -> Result<()> {
    let sysfs = &agent.sysfs;
    let functions = block_in_place(|| sysfs.functions()).with_context(|| format!("reading {}", sysfs.0.display()))?;
    let nic::Survey { free, rails } = nic::survey(sysfs, &functions, &agent.node().await.addresses).await?;
    let machine = Machine { product: sysfs.product_name(), functions, rails, free_nics: free };
    agent.edit_view(|view| view.machine = Some(machine));
    Ok(())
}

pub async fn follow_gpus(agent: Arc<Agent>) -> Result<()> {
    let mut surveys = survey_gpus(agent.arguments.host_root.clone(), agent.arguments.driver_roots.clone());
    loop {
        let Ok(survey) = timeout(INTERVAL + NVML_PATIENCE, surveys.recv()).await else {
            let trouble =
                format!("NVML has not answered for {NVML_PATIENCE:?}; see the kernel's log, and reboot the node");
            agent.report("GpuUnavailable", Some(trouble)).await;
            continue;
        };
        let survey = survey.context("the NVML thread ended")?;
        let has_gpus = agent.wait_for(|view| Some(view.machine.as_ref()?.functions.iter().any(|it| it.is_gpu()))).await;
        let mut troubles = Vec::new();
        let gpus = match survey {
            Ok(gpu::Survey { install, gpus, failed }) => {
                troubles.extend(
                    failed.into_iter().map(|(index, error)| anyhow::Error::new(error).context(format!("GPU {index}"))),
                );
                let partitioned = gpus.iter().filter(|gpu| gpu.mig_enabled == Some(true));
                troubles.extend(
                    partitioned
                        .map(|gpu| anyhow::anyhow!("{} is in MIG mode, which Berth does not serve", gpu_name(gpu))),
                );
                Gpus { install: Some(install), cards: gpus }
            }
            Err(error) => {
                troubles.extend(has_gpus.then(|| error.into()));
                Gpus::default()
            }
        };
        troubles.extend(accept(&agent, gpus).await.err());
        let troubles: Vec<_> = troubles.into_iter().map(|error| describe(&*error)).collect();
        agent.report("GpuUnavailable", Some(troubles.join(". ")).filter(|all| !all.is_empty())).await;
    }
}

/// A GPU is offered only once it has an interface in the ledger and a place in the CDI spec.
async fn accept(agent: &Agent, gpus: Gpus) -> Result<()> {
    let interface = layout::wanted(&agent.node().await).unwrap_or(Interface::Dra);
    let mut books = agent.books().await;
    agent.cdi.write_gpus(&gpus)?;
    books.update(|records| {
        for gpu in &gpus.cards {
            records.interfaces.entry(gpu.uuid.clone()).or_insert(interface);
        }
        Ok(())
    })?;
    agent.edit_view(|view| view.gpus = Some(gpus));
    Ok(())
}

/// NVML can block for ever, so it has a thread that nothing waits for. The thread ends with its receiver.
fn survey_gpus(host: PathBuf, roots: Vec<PathBuf>) -> mpsc::Receiver<Result<gpu::Survey, gpu::Error>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut loaded = None;
        loop {
            // A driver that fails is unloaded, as the one that replaces it may be of another version.
            let survey = loaded.take().map_or_else(|| gpu::Driver::load(&host, &roots), Ok).and_then(|driver| {
                let survey = driver.survey()?;
                loaded = Some(driver);
                Ok(survey)
            });
            if sender.blocking_send(survey).is_err() {
                return;
            }
            std::thread::sleep(INTERVAL);
        }
    });
    receiver
}
