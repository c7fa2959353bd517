//! The measurements of `hack/bench`. Each run prints one row of a table.

mod agent;
mod controller;
mod subject;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Arguments {
    Agent(agent::Arguments),
    Controller(controller::Arguments),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Arguments::parse() {
        Arguments::Agent(arguments) => agent::run(&arguments).await,
        Arguments::Controller(arguments) => controller::run(&arguments).await,
    }
}

/// The median, and one more.
fn percentiles(mut times: Vec<Duration>, high: usize) -> String {
    times.sort();
    let at = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0;
    format!("{:.1}, {:.1} ms", at(50), at(high))
}
