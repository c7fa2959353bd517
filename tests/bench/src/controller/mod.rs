//! Measures one queue controller on one load, against an API server that has nothing else.
//!
//! Times come from the benchmark's own watch, which also audits each admission.

mod audit;
mod failover;
mod floor;
mod objects;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use audit::Audit;
use clap::ValueEnum;
use kube::Client;
use objects::{GANGS, in_parallel};
use tokio::time::timeout;

use crate::{
    percentiles,
    subject::{self, Subject},
};

const DEEP: usize = 5000;
const WAITING: usize = 1000;
const ROUNDS: usize = 20;
const PATIENCE: Duration = Duration::from_mins(20);

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Load {
    /// 5,000 workloads wait in one queue as the controller starts, and all fit.
    Deep,
    /// So do 500 gangs of 8 whole nodes, each for one of 128 racks of 32.
    Big,
    /// From one workload's end to the next admission, while 1,000 wait.
    Reaction,
    /// From the leader's clean stop, and from its crash, to an admission by the other replica. It is Berth's alone.
    Failover,
    /// Whatever Kueue's runner makes.
    Baseline,
}

#[derive(clap::Args)]
pub struct Arguments {
    load: Load,
    /// For the row.
    #[arg(long)]
    name: String,
    /// Takes the programs' output.
    #[arg(long)]
    folder: PathBuf,
    /// Has `runner` and its `generator.yaml`.
    #[arg(long, required_if_eq("load", "baseline"))]
    runner: Option<PathBuf>,
    /// With none it measures the floor: writes that are decided beforehand.
    #[arg(last = true, required_if_eq("load", "baseline"))]
    command: Vec<String>,
}

pub async fn run(arguments: &Arguments) -> Result<()> {
    let (client, log) = (Client::try_default().await?, arguments.folder.join("controller.log"));
    objects::prepare(&client, arguments.load).await?;
    let mut audit = Audit::begin(&client).await?;
    if let Load::Failover = arguments.load {
        let times = timeout(PATIENCE, failover::measure(&client, &mut audit, arguments)).await??;
        println!("| Failover | {} | {times} | | | {} |", arguments.name, audit.writes);
        return Ok(());
    }
    let began = Instant::now();
    let subject = (!arguments.command.is_empty()).then(|| Subject::start(&arguments.command, &log)).transpose()?;
    let floor = subject.is_none().then_some(&client);
    let measure = async {
        match (arguments.load, &arguments.runner) {
            (Load::Deep, _) => admit_all(&mut audit, floor, DEEP, began, |_| None).await,
            (Load::Big, _) => admit_all(&mut audit, floor, GANGS, began, |it| Some(objects::nodes_of(it))).await,
            (Load::Reaction | Load::Failover, _) => react(&client, &mut audit, floor).await,
            (Load::Baseline, runner) => {
                baseline(&mut audit, runner.as_ref().context("give --runner")?, &arguments.folder, began).await
            }
        }
    };
    let time = timeout(PATIENCE, measure).await.context("the work was not done").flatten();
    let time = time.with_context(|| subject::last_words(&log))?;
    let cost = match &subject {
        Some(it) => format!("{:.2} s | {:.0} MiB", it.cpu_time()?.as_secs_f64(), it.mebibytes("VmHWM")?),
        None => "|".into(),
    };
    println!("| {:?} | {} | {time} | {cost} | {} |", arguments.load, arguments.name, audit.writes);
    Ok(())
}

async fn admit_all(
    audit: &mut Audit,
    floor: Option<&Client>,
    count: usize,
    began: Instant,
    nodes: fn(usize) -> Option<Vec<String>>,
) -> Result<String> {
    let write = async {
        let Some(client) = floor else { return Ok(()) };
        in_parallel((0..count).map(|index| floor::admit(client, index, nodes(index)))).await
    };
    tokio::try_join!(write, audit.until(|it| it.admitted == count))?;
    Ok(format!("{:.1} s", began.elapsed().as_secs_f64()))
}

async fn react(client: &Client, audit: &mut Audit, floor: Option<&Client>) -> Result<String> {
    let mut times = Vec::new();
    for round in 0..=ROUNDS {
        let began = Instant::now();
        if let Some(running) = audit.running() {
            floor::finish(client, &running).await?;
        }
        if let Some(client) = floor {
            floor::admit(client, round, None).await?;
        }
        audit.until(|it| it.admitted > round).await?;
        times.extend((round > 0).then(|| began.elapsed()));
        audit.for_a_while(Duration::from_millis(500)).await?;
    }
    Ok(percentiles(times, 100))
}

/// The runner writes its summary when all that it made has finished, and then deletes that.
async fn baseline(audit: &mut Audit, runner: &Path, folder: &Path, began: Instant) -> Result<String> {
    let (summary, log) = (folder.join("summary.yaml"), folder.join("runner.log"));
    ensure!(!summary.exists(), "{} is from an earlier run", summary.display());
    let command = [
        runner.join("runner").display().to_string(),
        format!("-o={}", folder.display()),
        format!("-generatorConfig={}", runner.join("generator.yaml").display()),
    ];
    let flags = ["-qps=1000", "-burst=2000", "-timeout=20m"].map(String::from);
    let mut runner = Subject::start(&[&command[..], &flags].concat(), &log)?;
    while !summary.exists() {
        runner.ensure_running().with_context(|| subject::last_words(&log))?;
        audit.for_a_while(Duration::from_millis(200)).await?;
    }
    audit.until(|it| it.finished == it.made()).await?;
    drop(runner);
    let waits = audit.waits().map(|(class, wait)| format!("{class} {:.1} s", wait.as_secs_f64()));
    let time = audit.last_end.saturating_duration_since(began).as_secs_f64();
    Ok(format!("{time:.0} s; mean waits: {}", Vec::from_iter(waits).join(", ")))
}
