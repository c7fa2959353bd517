//! `berth nodes`.

use anyhow::{Result, bail};
use berth_overview::{Accelerator, Amount, Kind, Mirror, NODES, Node, Objects, Source};
use clap::Args;
use serde::Serialize;

use crate::{
    cluster::Cluster,
    output::{Output, View},
    page::{Page, Text, Tone, row},
    words,
};

#[derive(Args)]
#[command(after_help = "Neighbouring cards that are alike share a row; -o wide gives each its own.")]
pub struct Arguments {
    /// Only these.
    names: Vec<String>,
    /// Only those with these labels, as KEY=VALUE,...
    #[arg(short = 'l', long)]
    selector: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
pub struct Nodes {
    pub items: Vec<Node>,
}

/// With no names, all that have accelerators or should have.
pub fn chosen(objects: &Objects, names: &[String]) -> Result<Vec<Node>> {
    let mut all = berth_overview::nodes(objects);
    if let Some(name) = names.iter().find(|name| !all.iter().any(|it| it.name == **name)) {
        bail!("there is no node {name:?}{}", words::did_you_mean(name, all.iter().map(|it| &*it.name)));
    }
    all.retain(|it| names.contains(&it.name) || (names.is_empty() && it.is_notable()));
    Ok(all)
}

pub async fn run(cluster: &Cluster, Arguments { names, selector, output }: &Arguments) -> Result<()> {
    let source = |kind| match (kind, selector) {
        (Kind::Node, Some(labels)) => Source::from(kind).selecting(labels, ""),
        _ => kind.into(),
    };
    let mirror = cluster.connect().await?.mirror(NODES.map(source), &[Kind::Node]).await?;
    output.follow(mirror, async |it: &Mirror| Ok(Nodes { items: chosen(&it.objects, names)? })).await
}

pub fn totals(nodes: &[Node]) -> String {
    let cards = || nodes.iter().flat_map(|it| &it.accelerators);
    let allocated: Amount = cards().map(|it| it.allocated).sum();
    let free: usize = nodes.iter().filter(|it| it.takes_pods()).map(Node::free).sum();
    let mut parts = vec![format!("{} allocated", allocated.show("")), format!("{free} free")];
    parts.extend(
        Some(cards().filter(|it| !it.healthy).count()).filter(|it| *it > 0).map(|it| format!("{it} unhealthy")),
    );
    format!(
        "{} on {}: {}",
        words::count(cards().count(), "accelerator"),
        words::count(nodes.len(), "node"),
        parts.join(", ")
    )
}

fn holders(card: &Accelerator, is_wide: bool) -> Text {
    let each = card.holders.iter().map(|it| {
        let who = if is_wide { format!("{} pod/{}", it.namespace, it.pod) } else { super::owner(it) };
        if it.parts.is_empty() { who } else { format!("{who} ({})", it.parts.join(", ")) }
    });
    match card.holders.len() {
        0 if card.allocated.0 > 0 => "held".into(),
        0 => Tone::Faint.of('-'),
        _ if is_wide => Vec::from_iter(each).join(", ").into(),
        _ => words::some(each).into(),
    }
}

/// What follows its name.
fn cells(card: &Accelerator, is_wide: bool) -> Vec<Text> {
    let wanted = card.wanted_layout.as_ref().map(|it| Tone::Warning.of(format!(" → {it}")));
    let memory = card
        .memory_bytes
        .map(|all| card.used_bytes.iter().map(|it| words::bytes(*it) + "/").chain([words::bytes(all)]));
    row![
        card.product.trim_start_matches("NVIDIA "),
        Text::from(&card.layout).and(wanted.unwrap_or_default()),
        if card.healthy { Tone::Good.of("ok") } else { Tone::Bad.of("unhealthy") },
        Text::or_dash(card.load.map(|it| format!("{it}%"))),
        if is_wide { Text::or_dash(memory.map(String::from_iter)) } else { Text::default() },
        if is_wide { Text::or_dash(card.place.rail) } else { Text::default() },
        holders(card, is_wide),
    ]
}

impl View for Nodes {
    fn draw(&self, page: &mut Page) {
        let (mut rows, is_wide) = (Vec::new(), page.is_wide);
        for node in &self.items {
            let state = [(!node.ready, " (not ready)"), (node.cordoned, " (cordoned)")].into_iter().filter(|it| it.0);
            let lead = row![
                Text::from(&node.name).and(Tone::Bad.of(String::from_iter(state.map(|it| it.1)))),
                Text::or_dash(node.rack.as_ref())
            ];
            let cards = Vec::from_iter(node.accelerators.iter().map(|it| (&it.name, cells(it, is_wide))));
            for like in cards.chunk_by(|one, next| !is_wide && one.1 == next.1) {
                let last = like[1..].last().map(|it| format!("..{}", it.0.rsplit('-').next().unwrap_or_default()));
                rows.push(
                    [lead.clone(), row![format!("{}{}", like[0].0, last.unwrap_or_default())], like[0].1.clone()]
                        .concat(),
                );
            }
            rows.extend(cards.is_empty().then(|| [lead, row![Tone::Faint.of("none")]].concat()));
        }
        page.table(&["NODE", "+RACK", "GPU", "MODEL", "LAYOUT", "HEALTH", "LOAD", "+MEMORY", "+RAIL", "HOLDERS"], rows);
        page.gap();
        page.line(totals(&self.items));
        for node in &self.items {
            let faults = node.accelerators.iter().filter_map(|it| it.fault.as_ref()).chain(&node.troubles);
            faults.for_each(|it| page.line(Tone::Bad.of(&node.name).and(format!(": {it}"))));
            for (card, why) in node.accelerators.iter().filter_map(|it| Some((&it.name, it.blocked.as_ref()?))) {
                page.line(Tone::Warning.of(&node.name).and(format!(": {card} keeps its layout: {why}")));
            }
        }
    }

    fn if_empty(&self) -> Option<String> {
        self.items
            .is_empty()
            .then(|| "No node with accelerators was found; if there should be one, try `berth doctor`.".into())
    }
}
