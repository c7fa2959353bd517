//! `berth top`.

use std::cmp::Reverse;

use anyhow::Result;
use berth_overview::{Holder, Kind, Mirror, NODES, Node};
use clap::{Args, ValueEnum};
use jiff::Timestamp;
use serde::Serialize;

use super::nodes::{chosen, totals};
use crate::{
    cluster::Cluster,
    output::{Output, View},
    page::{Page, Text, Tone, row},
    words,
};

#[derive(Args)]
#[command(after_help = "It shows all namespaces unless -n is given. Agents report every gpus.reportSeconds.")]
pub struct Arguments {
    /// Only on these nodes.
    nodes: Vec<String>,
    /// What comes first.
    #[arg(long, value_enum, default_value = "load")]
    sort_by: Order,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Order {
    Load,
    Idle,
    Memory,
    Node,
}

#[derive(Serialize)]
pub struct Top {
    items: Vec<Use>,
    #[serde(skip)]
    totals: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Use {
    node: String,
    accelerator: String,
    healthy: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    measured_at: Option<Timestamp>,
    #[serde(flatten)]
    holder: Holder,
}

pub async fn run(cluster: &Cluster, Arguments { nodes, sort_by, output }: &Arguments) -> Result<()> {
    let mirror = cluster.connect().await?.mirror(NODES, &[Kind::Node]).await?;
    let view = async |it: &Mirror| Ok(Top::of(&chosen(&it.objects, nodes)?, cluster.namespace.as_deref(), *sort_by));
    output.follow(mirror, view).await
}

impl Top {
    pub fn of(nodes: &[Node], namespace: Option<&str>, order: Order) -> Self {
        let mut items = Vec::new();
        for (node, card) in nodes.iter().flat_map(|node| node.accelerators.iter().map(move |it| (node, it))) {
            items.extend(card.holders.iter().filter(|it| namespace.is_none_or(|own| it.namespace == own)).map(|it| {
                Use {
                    node: node.name.clone(),
                    accelerator: card.name.clone(),
                    healthy: card.healthy,
                    measured_at: node.measured_at.filter(|_| it.held_bytes.is_some()),
                    holder: it.clone(),
                }
            }));
        }
        match order {
            Order::Load => items.sort_by_key(|it| Reverse(it.holder.load)),
            Order::Idle => items.sort_by_key(|it| (it.holder.idle_since.unwrap_or(Timestamp::MAX), it.holder.load)),
            Order::Memory => items.sort_by_key(|it| Reverse(it.holder.used_bytes)),
            Order::Node => {}
        }
        Self { items, totals: totals(nodes) }
    }
}

impl View for Top {
    fn draw(&self, page: &mut Page) {
        let loads = Vec::from_iter(self.items.iter().filter_map(|it| it.holder.load).map(i64::from));
        let mean = loads.iter().sum::<i64>().checked_div(loads.len().try_into().unwrap_or(0));
        page.line(format!(
            "{}{}",
            self.totals,
            mean.map(|it| format!(". The mean load of these is {it}%")).unwrap_or_default()
        ));
        page.gap();
        let rows =
            Vec::from_iter(self.items.iter().map(|Use { node, accelerator, healthy, measured_at, holder: it }| {
                let load = it.load.map(|it| Text::bar(it.unsigned_abs().into(), 100).and(format!(" {it:>3}%")));
                row![
                    &it.namespace,
                    &it.pod,
                    Text::or_dash(it.job.as_ref()),
                    Text::or_dash(it.cluster_queue.as_ref()),
                    node,
                    Text::from(accelerator).and(Tone::Bad.of(if *healthy { "" } else { " (unhealthy)" })),
                    it.parts.join(","),
                    Text::or_dash(load),
                    Text::or_dash(it.used_bytes.zip(it.held_bytes).map(|it| format!(
                        "{}/{}",
                        words::bytes(it.0),
                        words::bytes(it.1)
                    ))),
                    Text::or_dash(it.peak_bytes.map(words::bytes)),
                    it.idle_since.map(|it| Tone::Warning.of(page.age(it))).unwrap_or_default(),
                    Text::or_dash(measured_at.map(|it| page.age(it) + " ago")),
                ]
            }));
        let header = [
            "NAMESPACE",
            "POD",
            "+JOB",
            "+CLUSTERQUEUE",
            "NODE",
            "GPU",
            "?PART",
            "LOAD",
            "MEMORY",
            "+PEAK",
            "?IDLE",
            "MEASURED",
        ];
        page.table(&header, rows);
    }

    fn if_empty(&self) -> Option<String> {
        self.items.is_empty().then(|| format!("No pod was found that holds an accelerator. {}.", self.totals))
    }
}
