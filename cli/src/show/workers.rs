//! `berth fleet`, with no subcommand.

use anyhow::Result;
use berth_overview::{Amount, FLEET, Kind, Mirror, Pool, Worker};
use serde::Serialize;

use crate::{
    cluster::Cluster,
    output::{Output, View},
    page::{Page, Text, Tone, row},
};

#[derive(Serialize)]
pub struct Workers {
    pub items: Vec<Worker>,
}

pub async fn run(cluster: &Cluster, output: &Output) -> Result<()> {
    let mirror = cluster.connect().await?.mirror(FLEET, &[Kind::MultiKueueCluster]).await?;
    output.follow(mirror, async |it: &Mirror| Ok(Workers { items: berth_overview::fleet(&it.objects) })).await
}

fn pool(it: &Pool, page: &Page) -> Vec<Text> {
    let amount = |it: Option<Amount>| Text::or_dash(it.map(|it| it.show("")));
    let kinds =
        [(it.preemptible, "spot"), (it.elastic, "scales up")].into_iter().filter(|it| it.0).map(|it| it.1.into());
    let notes = Vec::from_iter(kinds.chain(it.stock_out.map(|it| format!("got no nodes {} ago", page.age(it)))));
    row![
        Text::or_dash(it.flavor.as_ref()),
        Text::or_dash(it.nodes),
        amount(it.accelerators),
        amount(it.free),
        amount(it.most_free_on_a_node),
        Text::or_dash(it.price.map(|it| format!("{it:.2}"))),
        notes.join(", "),
    ]
}

impl View for Workers {
    fn draw(&self, page: &mut Page) {
        let mut rows = Vec::new();
        for it in &self.items {
            let mut lead = row![
                &it.name,
                it.region.as_deref().unwrap_or_default(),
                if it.connected { Tone::Good.of("connected") } else { Tone::Bad.of("cut off") },
                Text::or_dash(it.reported_at.map(|it| page.age(it) + " ago")),
                it.jobs,
                Text::or_dash(it.cost_per_hour.map(|it| format!("{it:.2}"))),
            ];
            for each in &it.pools {
                rows.push([lead.clone(), pool(each, page)].concat());
                lead.fill(Text::default());
            }
        }
        let header = [
            "WORKER",
            "?REGION",
            "STATE",
            "+REPORTED",
            "JOBS",
            "COST/H",
            "FLAVOR",
            "+NODES",
            "GPUS",
            "FREE",
            "+MOST ON A NODE",
            "PRICE",
            "?NOTE",
        ];
        page.table(&header, rows);
        for (name, trouble) in self.items.iter().filter_map(|it| Some((&it.name, it.trouble.as_ref()?))) {
            page.gap();
            page.line(Tone::Bad.of(name).and(format!(": {trouble}")));
        }
    }

    fn if_empty(&self) -> Option<String> {
        self.items.is_empty().then(|| "This cluster has no workers; `berth fleet join` adds one.".into())
    }
}
