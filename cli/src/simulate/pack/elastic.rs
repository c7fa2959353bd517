//! Pods come and go in a pool that gains a node when one does not fit, and loses each node that is empty. Moves are free.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use berth_planner::Time;
use serde::Serialize;

use super::{Column, Faults, GPU, GPUS, MOST_GPUS, Machine, Placer, Policy, Report, Sheet, Size, percent};
use crate::simulate::{
    progress,
    report::{Chart, Table, Timeline},
    sheet::refuse_serial_dates,
};

const START: Column = &["creation_time"];
const END: Column = &["deletion_time"];
/// Between passes of consolidation.
const INTERVAL: Duration = Duration::from_mins(1);
const MOST_PODS: usize = 5_000_000;

pub struct Life {
    size: Size,
    start: Time,
    end: Time,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outcome {
    policy: Policy,
    consolidates: bool,
    node_hours: f64,
    over_bound: f64,
    over_bound_throughout: f64,
    pods_moved: f64,
}

/// The nodes that are in use, and one that is empty.
struct Pool<'a> {
    placer: Box<dyn Placer>,
    machine: &'a Machine,
    /// By the pod, and the number of pods by the node.
    homes: BTreeMap<usize, usize>,
    loads: BTreeMap<usize, usize>,
    spare: usize,
    unused: BTreeSet<usize>,
}

impl Pool<'_> {
    fn put(&mut self, pod: usize, node: Option<usize>) {
        node.into_iter().for_each(|node| *self.loads.entry(node).or_default() += 1);
        let old = match node {
            Some(node) => self.homes.insert(pod, node),
            None => self.homes.remove(&pod),
        };
        if node == Some(self.spare) {
            self.spare = self.unused.pop_first().unwrap_or(self.loads.len());
            self.placer.set_node(self.spare, Some(self.machine));
        }
        let Some((old, load)) = old.and_then(|it| self.loads.remove_entry(&it)) else { return };
        if load > 1 {
            self.loads.insert(old, load - 1);
        } else {
            self.placer.set_node(old, None);
            self.unused.insert(old);
        }
    }
}

/// There is one model of GPU, so any will do.
pub fn read(path: &Path, faults: &Faults) -> Result<Vec<Life>> {
    let all = Sheet::open(path, &[GPUS, START, END])?.read_all(faults, |row| {
        let [start, end] = [START, END].map(|it| row.given(it, row.time(it)));
        let life =
            Life { size: Size { models: BTreeSet::new(), ..Size::read(row, MOST_GPUS)? }, start: start?, end: end? };
        if life.end < life.start {
            Err(row.fault(END, "write a time that is not before its creation"))
        } else {
            Ok(life)
        }
    })?;
    refuse_serial_dates(path, all.iter().map(|it| it.start)).map(|()| all)
}

pub fn run(nodes: &[Machine], list: &[Life], policies: &[Policy], (copies, shift): (u32, Duration)) -> Result<Report> {
    let machine = nodes.iter().max_by_key(|it| (it.gpus, it.cpu, it.memory)).context("there is no node")?;
    let fits = |it: &Size| it.gpus <= machine.gpus && it.cpu <= machine.cpu && it.memory <= machine.memory;
    let lives = Vec::from_iter(list.iter().filter(|it| it.start < it.end && fits(&it.size)));
    let (mut starts, pods) = (Vec::from_iter(lives.iter().map(|it| it.start)), lives.len() * copies as usize);
    ensure!(
        (1..=MOST_PODS).contains(&pods),
        "{pods} pods would run on node {}; the simulation takes 1 to 5,000,000",
        machine.name
    );
    ensure!(shift <= Duration::from_hours(24 * 366), "--shift is more than a year");
    starts.sort();
    // A trace's first pods are those that were running when it began, and its last are cut short.
    let busy = starts[starts.len() / 100]..lives.iter().map(|it| it.end).max().unwrap_or_default();
    let shifted = (0..copies).flat_map(|copy| lives.iter().map(move |it| (*it, shift * copy))).enumerate();
    let events =
        shifted.flat_map(|(pod, (it, by))| [(it.start + by, true, pod, &it.size), (it.end + by, false, pod, &it.size)]);
    let mut events = Vec::from_iter(events);
    events.sort_by_key(|it| (it.0, it.1, it.2));

    let (mut bound, mut asked) = (Timeline::default(), [0_u64; 3]);
    for (now, comes, _, size) in &events {
        let amounts = [size.demand(), size.cpu, size.memory];
        asked.iter_mut().zip(amounts).for_each(|(sum, it)| *sum = if *comes { *sum + it } else { *sum - it });
        let each = [u64::from(machine.gpus * GPU), machine.cpu, machine.memory];
        bound.set(*now, asked.iter().zip(each).map(|(sum, each)| sum.div_ceil(each.max(1))).max().unwrap_or(0) as f64);
    }

    let modes = policies.iter().flat_map(|it| [(*it, true), (*it, false)]).filter(|it| it.0 == Policy::Berth || !it.1);
    let (modes, mix) = (Vec::from_iter(modes), Vec::from_iter(lives.iter().map(|it| it.size.clone())));
    let (bar, all_time) = (progress(Some(modes.len() * events.len()), "events"), Time::ZERO..Time::MAX);
    let (mut outcomes, mut lines) = (Vec::new(), Vec::new());
    for (policy, consolidates) in modes {
        let (placer, (homes, loads, spare, unused)) =
            (policy.placer(std::slice::from_ref(machine), &mix, true), Default::default());
        let (mut pool, mut used, mut due, mut moved) =
            (Pool { placer, machine, homes, loads, spare, unused }, Timeline::default(), Time::ZERO, 0);
        for &(now, comes, pod, size) in bar.wrap_iter(events.iter()) {
            if !comes {
                pool.placer.release(pod);
            }
            let node = comes
                .then(|| pool.placer.place(pod, size, now).context("a pod did not fit an empty node"))
                .transpose()?;
            pool.put(pod, node.map(|it| it.node));
            if consolidates && now >= due {
                due = now + INTERVAL;
                for (pod, node) in pool.placer.consolidate(now) {
                    pool.put(pod, Some(node));
                    moved += 1;
                }
            }
            used.set(now, pool.loads.len() as f64);
        }
        let [over_bound, over_bound_throughout] = [&busy, &all_time].map(|it| used.hours(it) / bound.hours(it));
        let pods_moved = percent(moved, pods as u64);
        let outcome = Outcome {
            policy,
            consolidates,
            node_hours: used.hours(&busy),
            over_bound,
            over_bound_throughout,
            pods_moved,
        };
        lines.push((outcome.name(), used.by_day(&busy)));
        outcomes.push(outcome);
    }

    let rows = outcomes.iter().map(|it| {
        let [busy, throughout] = [it.over_bound, it.over_bound_throughout].map(|it| format!("{it:.4}"));
        vec![it.name(), format!("{:.0}", it.node_hours), busy, throughout, format!("{:.2}%", it.pods_moved)]
    });
    lines.push(("lower bound".into(), bound.by_day(&busy)));
    Ok(Report {
        title: format!("{pods} pods that come and go, on nodes like {} with {} GPUs", machine.name, machine.gpus),
        tables: vec![Table::new(&["Policy", "Node-hours", "Over the bound", "From first to last", "Pods moved"], rows)],
        charts: vec![
            Chart::lines("Nodes in use", "Days", lines),
            Chart::bars(
                "Node-hours beyond the bound, %",
                outcomes.iter().map(|it| (it.name(), 100.0 * (it.over_bound - 1.0))),
            ),
        ],
        notes: vec![
            "The bound is the nodes that the GPUs, the CPU or the memory in use would fill, whichever are the most."
                .into(),
            "Node-hours count from when 1% of the first copy's pods have come until its last has gone.".into(),
            format!(
                "{} of the list's pods are left out, as too large or as running for no time.",
                list.len() - lives.len()
            ),
        ],
        data: serde_json::json!({ "pods": pods, "boundNodeHours": bound.hours(&busy), "policies": outcomes }),
    })
}

impl Outcome {
    fn name(&self) -> String {
        format!("{}{}", self.policy.name(), if self.consolidates { ", consolidating" } else { "" })
    }
}
