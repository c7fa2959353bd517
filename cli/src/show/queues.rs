//! `berth queues`.

use anyhow::{Result, bail};
use berth_api::kueue::StopPolicy;
use berth_layout::is_accelerator;
use berth_overview::{Branch, Kind, Mirror, QUEUES, Quota};
use clap::Args;
use serde::Serialize;

use crate::{
    cluster::Cluster,
    output::{Output, View},
    page::{Page, Text, Tone, Twig, row},
    words,
};

#[derive(Args)]
#[command(after_help = "A queue with quota for accelerators shows its other resources only with -o wide.")]
pub struct Arguments {
    /// Only this cohort or queue, and what is below it.
    name: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
pub struct Queues {
    pub items: Vec<Branch>,
}

pub async fn run(cluster: &Cluster, arguments: &Arguments) -> Result<()> {
    let mirror = cluster.connect().await?.mirror(QUEUES, &[Kind::LocalQueue]).await?;
    let view = async |mirror: &Mirror| {
        let roots = berth_overview::queues(&mirror.objects);
        let Some(name) = &arguments.name else { return Ok(Queues { items: roots }) };
        let all = flatten(&roots);
        let Some(top) = all.iter().find(|it| it.name == *name) else {
            bail!("there is no cohort or queue {name:?}{}", words::did_you_mean(name, all.iter().map(|it| &*it.name)));
        };
        Ok(Queues {
            items: all.iter().filter(|it| it.name == *name && it.kind == top.kind).map(|it| (*it).clone()).collect(),
        })
    };
    arguments.output.follow(mirror, view).await
}

fn flatten(all: &[Branch]) -> Vec<&Branch> {
    all.iter().chain(all.iter().flat_map(|it| flatten(&it.members))).collect()
}

fn quota(it: &Quota) -> Vec<Text> {
    let show = |amount: berth_overview::Amount| amount.show(&it.resource);
    let used = it.nominal.map_or(show(it.used), |nominal| format!("{}/{}", show(it.used), show(nominal)));
    row![
        &it.flavor,
        &it.resource,
        used,
        it.nominal.map(|nominal| Text::bar(it.used.0, nominal.0)).unwrap_or_default(),
        if it.borrowed.0 > 0 { Tone::Warning.of(show(it.borrowed)) } else { Text::default() },
        it.borrowing_limit.map(show).unwrap_or_default(),
        it.lending_limit.map(show).unwrap_or_default(),
    ]
}

fn rows(branch: &Branch, twig: &Twig, is_wide: bool, all: &mut Vec<Vec<Text>>) {
    let matters = |it: &&Quota| it.used.0 > 0 || it.nominal.is_some_and(|it| it.0 > 0);
    let has_accelerators = branch.quotas.iter().any(|it| is_accelerator(&it.resource));
    let is_shown = |it: &&Quota| is_wide || (matters(it) && (!has_accelerators || is_accelerator(&it.resource)));
    let mut quotas = branch.quotas.iter().filter(is_shown).map(quota);
    let name = match (branch.kind, &branch.namespace) {
        (Kind::Cohort, _) => Tone::Strong.of(&branch.name).and(Tone::Faint.of(" (cohort)")),
        (_, Some(namespace)) => Tone::Faint.of(format!("{namespace}/")).and(&branch.name),
        _ => Tone::Strong.of(&branch.name),
    };
    let note = match (branch.stop_policy, &branch.trouble) {
        (Some(StopPolicy::HoldAndDrain), _) => Tone::Warning.of("stopped, and drained"),
        (Some(_), _) => Tone::Warning.of("stopped"),
        (None, trouble) => Tone::Bad.of(trouble.as_deref().unwrap_or_default()),
    };
    let waiting = if branch.waiting > 0 { Tone::Warning } else { Tone::Plain }.of(branch.waiting);
    let (first, share) =
        (quotas.next().unwrap_or(vec![Text::default(); 7]), branch.weighted_share.map(|it| it.to_string()));
    all.push([row![twig.to(name), branch.holding, waiting], first, row![share.unwrap_or_default(), note]].concat());
    let stem = Tone::Faint.of(format!("{}{}", twig.rest, if branch.members.is_empty() { "" } else { "│" }));
    all.extend(quotas.map(|it| [row![stem.clone(), "", ""], it, row!["", ""]].concat()));
    twig.members(&branch.members).for_each(|(twig, member)| rows(member, &twig, is_wide, all));
}

impl View for Queues {
    fn draw(&self, page: &mut Page) {
        let mut all = Vec::new();
        self.items.iter().for_each(|it| rows(it, &Twig::default(), page.is_wide, &mut all));
        let header = [
            "NAME",
            "RUNNING",
            "WAITING",
            "FLAVOR",
            "RESOURCE",
            "USED",
            "?",
            "?BORROWED",
            "+MAY BORROW",
            "+MAY LEND",
            "+SHARE",
            "?NOTE",
        ];
        page.table(&header, all);
    }

    fn if_empty(&self) -> Option<String> {
        self.items.is_empty().then(|| "There are no queues; `berth init` prints some that fit the cluster.".into())
    }
}
