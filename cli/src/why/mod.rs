//! `berth why`. It gathers [`Evidence`], and makes an [`Explanation`] of that alone.

mod evidence;
mod explanation;
mod names;
mod pods;
mod quota;
mod room;
mod story;
#[cfg(test)]
mod tests;
mod worker;

use std::time::Duration;

use anyhow::{Result, bail};
use berth_overview::{Kind, Source, State};
use clap::Args;
use evidence::Evidence;
use explanation::Explanation;
use tokio::time::{sleep, timeout};

use crate::{
    Outcome,
    cluster::Cluster,
    output::{Output, PACE},
    target::Target,
};

/// A watch looks at the whole cluster again this often, and whenever the job's namespace changes.
const REFRESH: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(after_help = "With --watch it ends when the job runs or has ended.")]
pub struct Arguments {
    /// A job of any kind, a pod or a Workload. A bare name is a Job's.
    #[arg(required = true, num_args = 1..=2, value_name = "KIND/NAME")]
    target: Vec<String>,
    /// Exits with 3 if it waits for what will pass, and with 4 if it is stuck, stopped or has failed.
    #[arg(long)]
    exit_code: bool,
    /// Reaches the job's worker cluster. [default: the context with the worker's name, or the manager's Secret]
    #[arg(long, value_name = "NAME")]
    worker_context: Option<String>,
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, arguments: &Arguments) -> Result<Outcome> {
    let [target] = &Target::all(&arguments.target)?[..] else { bail!("give one job, as KIND/NAME") };
    let (session, mut screen) = (cluster.connect().await?, arguments.output.screen());
    let sources = [Kind::Workload, Kind::Pod].map(|it| Source::from(it).within(Some(&session.namespace)));
    let mut near = session.mirror(sources, &[]).await?;
    loop {
        let evidence = Evidence::gather(&session, target, &near).await?;
        let mut explanation = story::tell(&evidence);
        worker::follow(cluster, &session, arguments.worker_context.as_deref(), &evidence, &mut explanation).await;
        // What is hidden is mentioned only where it would have mattered.
        screen.show(&explanation, &[].into(), near.trouble.as_deref())?;
        let outcome = match explanation.state {
            State::Running | State::Succeeded => Outcome::Fine,
            State::Starting | State::Reserved | State::Leaving | State::Waiting => Outcome::Waits,
            State::Stuck | State::Stopped | State::Failed => Outcome::NeedsAction,
        };
        if !arguments.output.watch || outcome == Outcome::Fine || explanation.state.has_ended() {
            return Ok(if arguments.exit_code { outcome } else { Outcome::Fine });
        }
        sleep(PACE * 4).await;
        _ = timeout(REFRESH, near.changed()).await;
    }
}
