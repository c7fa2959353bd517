//! `berth savings`.

use anyhow::Result;
use berth_api::own::{GpuProfileStatus, SAVINGS_REPORT, SavingsReportStatus, Sharing, Step};
use berth_overview::{Kind, Mirror, Objects, Source, named};
use clap::Args;
use serde::Serialize;

use crate::{
    cluster::Cluster,
    output::{Output, View},
    page::{Page, Text, Tone, row},
    words::{self, count},
};

#[derive(Args)]
#[command(after_help = "It shows all namespaces unless -n is given.")]
pub struct Arguments {
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Savings {
    right_sizing: Vec<Advice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    consolidates: Option<bool>,
    #[serde(flatten)]
    report: Option<SavingsReportStatus>,
}

#[derive(Serialize)]
struct Advice {
    namespace: String,
    job: String,
    #[serde(flatten)]
    profile: GpuProfileStatus,
}

pub async fn run(cluster: &Cluster, Arguments { output }: &Arguments) -> Result<()> {
    let namespace = cluster.namespace.as_deref();
    let sources = [Kind::GpuProfile, Kind::SavingsReport].map(|it| Source::from(it).within(namespace));
    let mirror = cluster.connect().await?.mirror(sources, &[Kind::GpuProfile]).await?;
    output.follow(mirror, async |it: &Mirror| Ok(Savings::of(&it.objects, namespace))).await
}

impl Savings {
    pub fn of(objects: &Objects, namespace: Option<&str>) -> Self {
        let advice = objects.profiles.iter().filter_map(|((namespace, _), it)| {
            let profile = it.status.clone()?;
            let matters = profile.recommendation.iter().any(|it| it.mig.is_some() || it.share.is_some())
                || profile.contention.iter().any(|it| it.verdict != Sharing::Harmless);
            matters.then(|| Advice { namespace: namespace.clone(), job: it.spec.job.clone(), profile })
        });
        let object = named(&objects.savings, SAVINGS_REPORT);
        let mut report = object.and_then(|it| it.status.clone());
        report.iter_mut().for_each(|it| it.idle.retain(|it| namespace.is_none_or(|own| it.namespace == own)));
        Self { right_sizing: advice.collect(), consolidates: object.map(|it| it.spec.consolidates), report }
    }

    fn draw_advice(&self, page: &mut Page) {
        page.heading("Right-sizing");
        if self.right_sizing.is_empty() {
            return page.line("No job has been seen to need less of a GPU than it has.");
        }
        let rows = self.right_sizing.iter().map(|Advice { namespace, job, profile: it }| {
            let advice = it.recommendation.clone().unwrap_or_default();
            let sharing = it
                .contention
                .as_ref()
                .map(|it| if it.verdict == Sharing::Harmless { Tone::Plain } else { Tone::Warning }.of(&it.message));
            row![
                namespace,
                job,
                &it.held,
                &it.peak,
                Text::or_dash(advice.mig),
                Text::or_dash(advice.share),
                sharing.unwrap_or_default()
            ]
        });
        page.table(&["NAMESPACE", "JOB", "HAS", "PEAK", "FITS MIG", "FITS SHARE", "?WITH NEIGHBOURS"], rows);
    }
}

fn draw_idle(report: &SavingsReportStatus, page: &mut Page) {
    page.heading("Idle GPUs");
    if report.idle.is_empty() {
        return page.line("None is held and idle.");
    }
    let rows = Vec::from_iter(report.idle.iter().map(|it| {
        row![
            &it.namespace,
            &it.pod,
            Text::or_dash(it.job.as_ref()),
            Text::or_dash(it.queue.as_ref()),
            &it.node,
            &it.gpu,
            Tone::Warning.of(page.age(it.since.0.0))
        ]
    }));
    page.table(&["NAMESPACE", "POD", "JOB", "QUEUE", "NODE", "GPU", "IDLE"], rows);
    page.line(format!("{} idle in the whole cluster.", count(report.idle_gpus, "GPU")));
}

fn draw_plan(report: &SavingsReportStatus, consolidates: bool, page: &mut Page) {
    page.heading("Consolidation");
    if report.steps.is_empty() {
        return page.line("No move would gain anything, among the work that may be moved.");
    }
    let gain = format!("{} with {}", count(report.nodes_to_free, "node"), count(report.gpus_to_free, "GPU"));
    let pods = count(report.pods_to_move, "pod");
    page.line(match consolidates {
        true => format!("It is about to move {pods}, which frees {gain}."),
        false => format!("Moving {pods} would free {gain}. The chart's consolidation.enabled turns that on."),
    });
    let rows = report.steps.iter().flat_map(|Step { empties, makes_room_for, moves, waits_for }| {
        let aim = makes_room_for
            .as_ref()
            .map_or_else(|| format!("empty {}", words::some(empties)), |it| format!("make room for {it}"));
        let wait = Tone::Warning.of(waits_for.as_deref().unwrap_or_default());
        moves.iter().map(move |it| row![&aim, &it.workload, words::some(&it.from), words::some(&it.to), wait.clone()])
    });
    page.table(&["TO", "MOVE", "FROM", "ONTO", "?WAITS FOR"], rows);
}

impl View for Savings {
    fn draw(&self, page: &mut Page) {
        self.draw_advice(page);
        if let Some(report) = &self.report {
            draw_idle(report, page);
            draw_plan(report, self.consolidates == Some(true), page);
        }
    }
}
