//! `berth topology`.

use std::collections::BTreeMap;

use anyhow::Result;
use berth_api::names::NIC_DRIVER;
use berth_overview::{Holder, Kind, Mirror, NODES, Node, Place, Source};
use clap::Args;
use serde::Serialize;

use super::{nodes::chosen, owner};
use crate::{
    cluster::Cluster,
    output::{Output, View},
    page::{Page, Text, Tone, Twig, row},
    words,
};

#[derive(Args)]
pub struct Arguments {
    /// The node's name.
    #[arg(value_parser = crate::target::name)]
    node: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
pub struct Topology(pub Node);

pub async fn run(cluster: &Cluster, Arguments { node, output }: &Arguments) -> Result<()> {
    let nics =
        Source::from(Kind::ResourceSlice).selecting("", &format!("spec.driver={NIC_DRIVER},spec.nodeName={node}"));
    let mirror =
        cluster.connect().await?.mirror(NODES.map(Source::from).into_iter().chain([nics]), &[Kind::Node]).await?;
    output
        .follow(mirror, async |it: &Mirror| Ok(Topology(chosen(&it.objects, std::slice::from_ref(node))?.remove(0))))
        .await
}

struct Device<'a> {
    name: &'a str,
    is_nic: bool,
    what: Text,
    place: &'a Place,
    holders: Vec<&'a Holder>,
}

impl Topology {
    fn devices(&self) -> Vec<Device<'_>> {
        let cards = self.0.accelerators.iter().map(|it| Device {
            name: &it.name,
            is_nic: false,
            what: Text::from(&it.product).and(Tone::Bad.of(if it.healthy { "" } else { ", unhealthy" })),
            place: &it.place,
            holders: it.holders.iter().collect(),
        });
        let nics = self.0.nics.iter().map(|it| Device {
            name: it.interface.as_ref().unwrap_or(&it.name),
            is_nic: true,
            what: if it.rdma { "RDMA NIC" } else { "NIC" }.into(),
            place: &it.place,
            holders: it.holder.iter().collect(),
        });
        cards.chain(nics).collect()
    }
}

/// The levels above a device, as far as they are known.
fn path(place: &Place) -> Vec<String> {
    let numa = place.numa_node.map(|it| format!("NUMA node {it}"));
    let root = place.pcie_root.as_ref().map(|it| format!("root {it}"));
    [numa, root, place.pcie_switch.as_ref().map(|it| format!("switch {it}"))].into_iter().flatten().collect()
}

fn branch(devices: &[&Device<'_>], depth: usize, twig: &Twig, rows: &mut Vec<Vec<Text>>) {
    let groups = devices
        .chunk_by(|one, next| path(one.place).get(depth).is_some_and(|it| path(next.place).get(depth) == Some(it)));
    for (twig, group) in twig.members(groups) {
        let Device { name, what, place, holders, is_nic } = group[0];
        if let Some(level) = path(place).get(depth) {
            rows.push(row![twig.to(Tone::Faint.of(level))]);
            branch(group, depth + 1, &twig, rows);
        } else {
            let (name, rail) =
                (if *is_nic { Tone::Plain } else { Tone::Strong }.of(name), place.rail.map(|it| format!("rail {it}")));
            let (address, holders) = (
                Tone::Faint.of(place.address.as_deref().unwrap_or_default()),
                words::some(holders.iter().map(|it| owner(it))),
            );
            rows.push(row![twig.to(name), what.clone(), rail.unwrap_or_default(), address, holders]);
        }
    }
}

/// What the traffic between the devices of a rail must cross.
fn crossing(rail: &[&Device<'_>]) -> Text {
    let share = |level: fn(&Place) -> Option<String>| {
        rail.iter().all(|it| level(it.place).is_some_and(|it| Some(it) == level(rail[0].place)))
    };
    match () {
        () if rail.iter().all(|it| it.is_nic == rail[0].is_nic) => Text::default(),
        () if share(|it| it.pcie_switch.clone()) => Tone::Good.of("behind one switch"),
        () if share(|it| it.pcie_root.clone()) => "through their PCIe root".into(),
        () if share(|it| it.numa_node.map(|it| it.to_string())) => "through their CPU".into(),
        () if rail.iter().all(|it| it.place.numa_node.is_some()) => Tone::Warning.of("across NUMA nodes"),
        () => Text::default(),
    }
}

impl View for Topology {
    fn draw(&self, page: &mut Page) {
        let (node, devices) = (&self.0, self.devices());
        let levels = [("block", &node.block), ("rack", &node.rack), ("NVLink clique", &node.clique)];
        // A level that is not known has the name of the one below it.
        let known = levels.iter().enumerate().filter_map(|(at, (level, name))| {
            let below = levels.get(at + 1).map_or(Some(&node.name), |it| it.1.as_ref());
            name.as_ref().filter(|it| Some(*it) != below).map(|it| format!("{level} {it}"))
        });
        page.line(Tone::Strong.of(&node.name).and("   ").and(Tone::Faint.of(Vec::from_iter(known).join(", "))));
        let (mut sorted, mut rows) = (Vec::from_iter(&devices), Vec::new());
        sorted.sort_by_key(|it| it.place);
        branch(&sorted, 0, &Twig::default(), &mut rows);
        page.columns(rows);

        let mut rails = BTreeMap::<_, Vec<_>>::new();
        devices
            .iter()
            .filter_map(|it| Some((it.place.rail?, it)))
            .for_each(|(rail, it)| rails.entry(rail).or_default().push(it));
        if devices.iter().any(|it| it.is_nic && it.place.rail.is_some()) {
            let names = |all: &[&Device<'_>], is_nic| {
                Vec::from_iter(all.iter().filter(|it| it.is_nic == is_nic).map(|it| it.name)).join(", ")
            };
            page.gap();
            page.table(
                &["RAIL", "GPU", "", "NIC", "?PATH"],
                rails.iter().map(|(rail, all)| {
                    row![rail, names(all, false), Tone::Faint.of("──"), names(all, true), crossing(all)]
                }),
            );
        }
    }

    fn if_empty(&self) -> Option<String> {
        self.devices().is_empty().then(|| format!("Node {} offers no accelerator and no NIC.", self.0.name))
    }
}
