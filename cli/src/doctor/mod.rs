//! `berth doctor`. It gathers [`Facts`], and each check is a function of those. Its only write is a dry run.

mod facts;
mod install;
mod nodes;
mod rivals;
#[cfg(test)]
mod tests;

use anyhow::Result;
use clap::Args;
pub use facts::CONTROLLER;
use facts::Facts;
use serde::Serialize;
use tokio::time::sleep;

use crate::{
    Outcome,
    cluster::Cluster,
    output::{Output, PACE, View},
    page::{Page, Tone, row},
    words::count,
};

#[derive(Args)]
#[command(
    after_help = "It changes nothing, and exits with 4 if it finds a fault. What you may not read is shown as unknown."
)]
pub struct Arguments {
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Unknown,
    Warning,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    verdict: Verdict,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

/// An error is why it could not be looked at.
type Findings = Result<Vec<Finding>, String>;

fn fine(message: impl Into<String>) -> Finding {
    Finding { verdict: Verdict::Ok, message: message.into(), fix: None }
}

fn warning(message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { verdict: Verdict::Warning, message: message.into(), fix: Some(fix.into()) }
}

fn fault(message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { verdict: Verdict::Fault, ..warning(message, fix) }
}

/// The findings, or if there are none the good news.
fn or_fine(all: impl IntoIterator<Item = Finding>, news: impl Into<String>) -> Findings {
    Ok(Some(Vec::from_iter(all)).filter(|it| !it.is_empty()).unwrap_or_else(|| vec![fine(news)]))
}

#[derive(Serialize)]
struct Item {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Report {
    items: Vec<Item>,
}

impl Report {
    fn of(facts: &Facts) -> Self {
        let checks = [
            ("Kubernetes", install::kubernetes(facts)),
            ("Feature gates", install::feature_gates(facts)),
            ("Versions", install::versions(facts)),
            ("Controller", install::controller(facts)),
            ("Webhooks", install::webhooks(facts)),
            ("Agents", nodes::agents(facts)),
            ("CDI", nodes::cdi(facts)),
            ("NRI", nodes::nri(facts)),
            ("Driver", nodes::driver(facts)),
            ("Accelerators", nodes::accelerators(facts)),
            ("Rivals", rivals::check(facts)),
            ("Queues", install::queues(facts)),
        ];
        let items = checks.into_iter().flat_map(|(check, findings)| {
            let findings =
                findings.unwrap_or_else(|message| vec![Finding { verdict: Verdict::Unknown, message, fix: None }]);
            findings.into_iter().map(move |finding| Item { check, finding })
        });
        Self { items: items.collect() }
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.items.iter().filter(|it| it.finding.verdict == verdict).count()
    }
}

impl View for Report {
    fn draw(&self, page: &mut Page) {
        let rows = self.items.iter().flat_map(|Item { check, finding: Finding { verdict, message, fix } }| {
            let mark = match verdict {
                Verdict::Ok => Tone::Good.of("ok"),
                Verdict::Unknown => Tone::Faint.of("unknown"),
                Verdict::Warning => Tone::Warning.of("warning"),
                Verdict::Fault => Tone::Bad.of("FAULT"),
            };
            [row![mark, check, message]]
                .into_iter()
                .chain(fix.iter().map(|it| row!["", "", Tone::Strong.of("Fix: ").and(it)]))
        });
        page.columns(rows);
        page.gap();
        let [faults, warnings, unknown] = [Verdict::Fault, Verdict::Warning, Verdict::Unknown].map(|it| self.count(it));
        let unknown =
            if unknown == 0 { String::new() } else { format!("; {} could not be made", count(unknown, "check")) };
        page.line(format!("{}, {}{unknown}.", count(faults, "fault"), count(warnings, "warning")));
    }
}

pub async fn run(cluster: &Cluster, Arguments { output }: &Arguments) -> Result<Outcome> {
    let (session, mut screen) = (cluster.connect().await?, output.screen());
    loop {
        let report = Report::of(&Facts::gather(&session).await?);
        screen.show(&report, &[].into(), None)?;
        if !output.watch {
            return Ok(if report.count(Verdict::Fault) > 0 { Outcome::NeedsAction } else { Outcome::Fine });
        }
        sleep(PACE * 20).await;
    }
}
