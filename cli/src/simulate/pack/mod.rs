//! `berth simulate pack`.

mod berth;
mod elastic;
mod in_order;
mod published;
mod rivals;

use std::{collections::BTreeSet, ops::RangeInclusive, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use berth_digest::Span;
use berth_planner::Time;
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::{
    keep_inputs,
    machines::{GPU, GPUS, MOST_GPUS, Machine, Size, read_nodes},
    report::{Output, Report},
    sheet::{Column, Faults, Sheet},
};

const NAME: Column = &["name", "pod"];
const MOST_SEEDS: u64 = 1000;

#[derive(Args)]
pub struct Arguments {
    /// A CSV file with the columns sn and gpu, and perhaps cpu_milli, memory_mib and model.
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// A CSV file with the columns name and num_gpu, and perhaps gpu_milli, cpu_milli, memory_mib and gpu_spec.
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// Writes each pod's name, node and GPUs here, before the next pod is read.
    #[arg(long, value_name = "FILE")]
    placements: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t)]
    protocol: Protocol,
    /// [default: berth in order, and otherwise all]
    #[arg(long, value_enum, value_delimiter = ',')]
    policies: Vec<Policy>,
    /// For the published protocol: one, or the first and the last.
    #[arg(long, default_value = "42-51", value_parser = seeds)]
    seeds: RangeInclusive<u64>,
    /// For the elastic protocol: how many copies of the list run.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=100))]
    copies: u32,
    /// For the elastic protocol: how long after one copy the next starts.
    #[arg(long, default_value = "24h", value_parser = |it: &str| Span::try_from(it.to_owned()).map(|it| it.0))]
    shift: Duration,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Protocol {
    /// Offers each pod once, in the order of the file.
    #[default]
    InOrder,
    /// That of the FGD paper: for each seed, shuffles the pods and draws more, up to 130% of the GPUs.
    Published,
    /// Pods come and go at their creation_time and deletion_time, on as many of the largest node as they need.
    Elastic,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Policy {
    /// The planner, with its default packing.
    Berth,
    FirstFit,
    MostAllocated,
    /// Like kube-scheduler's default.
    Spread,
    /// Fragmentation gradient descent. It is told the mix of pods beforehand.
    Fgd,
}

/// Where a pod is.
#[derive(Clone)]
struct Spot {
    node: usize,
    gpus: Vec<u32>,
}

/// A policy, with a cluster of its own. Nodes and pods go by numbers.
trait Placer {
    fn set_node(&mut self, id: usize, machine: Option<&Machine>);

    fn place(&mut self, pod: usize, size: &Size, now: Time) -> Option<Spot>;

    fn release(&mut self, pod: usize);

    /// Returns the pods that it has moved, with their new nodes.
    fn consolidate(&mut self, _now: Time) -> Vec<(usize, usize)> {
        Vec::new()
    }
}

impl Policy {
    fn name(self) -> String {
        self.to_possible_value().map(|it| it.get_name().into()).unwrap_or_default()
    }

    /// In an elastic pool an empty node is used last. Only FGD looks at the `mix`.
    fn placer(self, nodes: &[Machine], mix: &[Size], is_elastic: bool) -> Box<dyn Placer> {
        let mut placer: Box<dyn Placer> = match self {
            Self::Berth => Box::new(berth::Berth::new(is_elastic)),
            _ => Box::new(rivals::Rival::new(self, mix, is_elastic)),
        };
        nodes.iter().enumerate().for_each(|(id, it)| placer.set_node(id, Some(it)));
        placer
    }
}

fn seeds(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first
        .parse()
        .ok()
        .zip(last.parse().ok())
        .filter(|(first, last): &(u64, u64)| first <= last && last - first < MOST_SEEDS);
    range.map(|(first, last)| first..=last).ok_or("write a number, or at most 1,000 of them like 42-51")
}

/// In thousandths of a GPU.
fn capacity(nodes: &[Machine]) -> u64 {
    nodes.iter().map(|it| u64::from(it.gpus * GPU)).sum()
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

pub fn run(arguments: &Arguments, faults: &Faults) -> Result<Report> {
    let Arguments { protocol, placements, pods, .. } = arguments;
    let usual = if *protocol == Protocol::InOrder { &[Policy::Berth] } else { Policy::value_variants() };
    let chosen = if arguments.policies.is_empty() { usual } else { &arguments.policies };
    let policies = Vec::from_iter(BTreeSet::from_iter(chosen.iter().copied()));
    let is_one_run = *protocol == Protocol::InOrder && policies.len() == 1;
    ensure!(placements.is_none() || is_one_run, "--placements is for one policy, with --protocol in-order");
    keep_inputs([pods, &arguments.nodes], placements.iter().chain(&arguments.output.out))?;
    let nodes = read_nodes(&arguments.nodes, faults)?;
    ensure!(capacity(&nodes) > 0, "{}: no node has a GPU", arguments.nodes.display());
    match protocol {
        Protocol::InOrder => {
            in_order::run(&nodes, Sheet::open(pods, &[NAME, GPUS])?, &policies, placements.as_deref(), faults)
        }
        Protocol::Published => {
            let list = Sheet::open(pods, &[GPUS])?.read_all(faults, |row| Size::read(row, MOST_GPUS))?;
            published::run(&nodes, &list, &policies, arguments.seeds.clone())
        }
        Protocol::Elastic => {
            elastic::run(&nodes, &elastic::read(pods, faults)?, &policies, (arguments.copies, arguments.shift))
        }
    }
}
