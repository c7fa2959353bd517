//! `berth simulate replay`.

mod history;
mod play;
mod queues;
mod summary;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::{
    keep_inputs,
    machines::read_nodes,
    report::{Output, Report},
    sheet::Faults,
};

#[derive(Args)]
pub struct Arguments {
    /// YAML with flavors, cohorts and queues, and perhaps priority classes, Namespaces and Kueue's Configuration. May be repeated.
    #[arg(long, value_name = "FILE", required = true)]
    queues: Vec<PathBuf>,
    /// A CSV file with the columns name and gpu, and perhaps count, model, labels, cpu_milli and memory_mib.
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// A CSV file with the columns timestamp, duration, num_gpus and team, and perhaps priority, pods and more.
    #[arg(long, value_name = "FILE")]
    jobs: PathBuf,
    /// A job that is preempted starts again from nothing. Without this it loses no work.
    #[arg(long)]
    restart: bool,
    #[command(flatten)]
    pub output: Output,
}

pub fn run(arguments: &Arguments, faults: &Faults) -> Result<Report> {
    keep_inputs(arguments.queues.iter().chain([&arguments.nodes, &arguments.jobs]), &arguments.output.out)?;
    let (mut queues, nodes) = (queues::Queues::read(&arguments.queues)?, read_nodes(&arguments.nodes, faults)?);
    let jobs = history::read(&arguments.jobs, &mut queues, &nodes, faults)?;
    let record = play::play(queues.planner(&nodes)?, &jobs, arguments.restart);
    Ok(summary::report(&jobs, &record, &nodes, queues.notes))
}
