//! Two replicas take turns to lead, while 1,000 workloads wait.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kube::Client;
use nix::sys::signal::Signal;

use super::{Arguments, audit::Audit, floor};
use crate::{percentiles, subject::Subject};

const ROUNDS: u32 = 3;
/// For a replica to start following. Each round is a third of a renewal longer.
const WARM_UP: Duration = Duration::from_secs(3);
const STAGGER: Duration = Duration::from_millis(667);

pub async fn measure(client: &Client, audit: &mut Audit, arguments: &Arguments) -> Result<String> {
    let mut names = (0..).map(|it| format!("replica-{it}"));
    let mut start = || {
        let name = names.next().unwrap_or_default();
        let ports = ["webhook", "visibility", "health"].map(|it| format!("--{it}-address=127.0.0.1:0"));
        let own = ["--namespace=default".into(), "--no-dashboard".into(), format!("--identity={name}")];
        Subject::start(&[&arguments.command[..], &ports, &own].concat(), &arguments.folder.join(name + ".log"))
    };
    let (mut leader, mut rows) = (start()?, Vec::new());
    audit.until(|it| it.admitted == 1).await?;
    for (name, signal) in [("stop", Signal::SIGTERM), ("crash", Signal::SIGKILL)] {
        let mut times = Vec::new();
        for round in 0..ROUNDS {
            let follower = start()?;
            audit.for_a_while(WARM_UP + STAGGER * round).await?;
            let (began, admitted) = (Instant::now(), audit.admitted);
            leader.signal(signal)?;
            floor::finish(client, &audit.running().context("nothing runs")?).await?;
            audit.until(|it| it.admitted > admitted).await?;
            times.push(began.elapsed());
            leader = follower;
        }
        rows.push(format!("{name}: {}", percentiles(times, 100)));
    }
    Ok(rows.join("; "))
}
