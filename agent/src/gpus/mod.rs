//! The GPUs as hardware: loads the driver, and gives each card a watcher.
//!
//! Any NVML call can block for ever. So each is made on a thread that nothing else needs, and is waited for only so
//! long. A card takes one job at a time, so threads do not pile up behind one that is stuck.

pub mod health;
mod imex;
pub mod mps;
pub mod setup;
mod watcher;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Context, Result};
use berth_api::report::describe;
use berth_driver::gpu::{self, Card, Driver, Install};
use tokio::{
    sync::oneshot,
    task::block_in_place,
    time::{sleep, timeout},
};
use watcher::Watcher;

use crate::{
    agent::Agent,
    view::{Gpus, View},
};

/// Between looks at a driver that works, and at one that does not.
const INTERVAL: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(3);
/// Starting NVML takes a few seconds for each GPU that nothing keeps open.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long the first publication waits for a slow card.
const STRAGGLER: Duration = Duration::from_secs(5);

type Turn = Arc<tokio::sync::Mutex<Arc<Card>>>;

/// The cards that are open, by UUID.
#[derive(Default)]
pub struct Cards(Mutex<BTreeMap<String, Turn>>);

impl Cards {
    fn all(&self) -> MutexGuard<'_, BTreeMap<String, Turn>> {
        self.0.lock().expect("nothing panics while it holds the cards")
    }

    /// A job that outlasts `patience` goes on by itself, and keeps the card's turn.
    pub async fn run<T: Send + 'static>(
        &self,
        uuid: &str,
        patience: Duration,
        job: impl FnOnce(&Card) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.all().get(uuid).cloned().context("it does not answer; the Node's Events say why")?;
        let run = async {
            let card = turn.lock_owned().await;
            apart(move || job(&card)).await?
        };
        timeout(patience, run).await.ok().with_context(|| format!("NVML has not answered for {patience:?}"))?
    }
}

/// tokio would wait for its own blocking threads at exit.
async fn apart<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new().spawn(move || sender.send(job()).is_ok()).context("starting a thread")?;
    receiver.await.context("a thread ended early")
}

pub async fn follow(agent: Arc<Agent>) -> Result<()> {
    let (mut loaded, mut watchers, mut imex) = (None, Vec::new(), imex::Daemon::default());
    loop {
        // A driver that fails is unloaded, as the one that replaces it may be of another version.
        let looked = look(&agent, loaded.take()).await?.and_then(|(driver, install, count)| {
            let channels = imex.channels(&agent, &install);
            block_in_place(|| accept(&agent, install, channels))?;
            Ok((driver, count))
        });
        match looked {
            Ok((driver, count)) => {
                // NVML numbers the cards afresh when one comes or goes.
                if watchers.len() != count as usize {
                    watchers.clear();
                    agent.edit_view(|view| forget_cards(&mut view.gpus));
                    watchers.extend((0..count).map(|index| Watcher::start(&agent, &driver, index)));
                    let heard = agent.wait_for(|view| {
                        (view.gpus.cards.len() + view.gpus.silent.len() >= count as usize).then_some(())
                    });
                    let _ = timeout(STRAGGLER, heard).await;
                    let channels = agent.view().gpus.install.as_ref().map(|install| imex.channels(&agent, install));
                    agent.edit_view(|view| view.gpus.channels = channels.unwrap_or_default());
                }
                loaded = Some(driver);
                let written = block_in_place(|| agent.cdi.write_accelerators(|| agent.view()));
                agent.edit_view(|view| view.gpus.surveyed = true);
                agent.report("DiscoveryFailed/cdi", written.err().map(|error| describe(&*error))).await;
            }
            Err(error) => {
                watchers.clear();
                agent.cards.all().clear();
                agent.edit_view(|view| {
                    view.gpus = Gpus { surveyed: true, trouble: Some(describe(&*error)), ..Gpus::default() }
                });
            }
        }
        let has_none = agent.view().machine.is_some() && !agent.view().functions().iter().any(|it| it.is_gpu());
        tokio::select! {
            () = sleep(if loaded.is_some() || has_none { INTERVAL } else { RETRY }) => {}
            () = agent.driver_doubted.notified() => {}
        }
        watchers.iter().for_each(|watcher| watcher.check(&agent));
    }
}

/// The driver's files may have been replaced since the last look, and a container cannot start without one of them.
pub async fn require_driver_files(agent: &Agent) -> Result<()> {
    let host = &agent.arguments.host_root;
    let missing = |view: &View| Some(view.gpus.install.as_ref()?.missing(host)?.display().to_string());
    let Some(file) = missing(&agent.view()) else { return Ok(()) };
    agent.driver_doubted.notify_one();
    let whole = agent.wait_for(|view| (view.gpus.install.is_some() && missing(view).is_none()).then_some(()));
    timeout(STRAGGLER, whole).await.ok().with_context(|| format!("the driver's {file} is gone from the host"))
}

fn forget_cards(gpus: &mut Gpus) {
    *gpus = Gpus { surveyed: gpus.surveyed, install: gpus.install.take(), ..Gpus::default() };
}

async fn look(agent: &Agent, loaded: Option<Arc<Driver>>) -> Result<Result<(Arc<Driver>, Install, u32)>> {
    let (host, roots) = (agent.arguments.host_root.clone(), agent.arguments.driver_roots.clone());
    let look = apart(move || {
        let driver = loaded.map_or_else(|| Driver::load(&host, &roots), Ok)?;
        Ok::<_, gpu::Error>((driver.install()?, driver.count()?, driver))
    });
    tokio::pin!(look);
    let looked = match timeout(PATIENCE, &mut look).await {
        Ok(looked) => looked,
        Err(_) => {
            let trouble = format!("NVML has not answered for {PATIENCE:?}; see the kernel's log, and reboot the node");
            agent.edit_view(|view| (view.gpus.surveyed, view.gpus.trouble) = (true, Some(trouble)));
            look.await
        }
    };
    Ok(looked?.map(|(install, count, driver)| (driver, install, count)).map_err(Into::into))
}

fn accept(agent: &Agent, install: Install, channels: Vec<berth_driver::DeviceNode>) -> Result<()> {
    if agent.view().gpus.install.as_ref() != Some(&install) {
        let linked = agent.programs.link(&agent.arguments.host_root, &install);
        linked.with_context(|| format!("linking the driver's programs in {}", agent.programs.0.display()))?;
    }
    agent
        .edit_view(|view| (view.gpus.install, view.gpus.trouble, view.gpus.channels) = (Some(install), None, channels));
    Ok(())
}
