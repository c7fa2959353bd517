//! Each pod is offered once, in the order of its file.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{LineWriter, Write},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use berth_planner::Time;
use serde::Serialize;

use super::{Faults, MOST_GPUS, Machine, NAME, Placer, Policy, Report, Sheet, Size, Spot, capacity, percent};
use crate::simulate::{
    progress,
    report::{Chart, Table},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outcome {
    policy: Policy,
    placed: usize,
    dropped: usize,
    /// In percent of all GPUs.
    offered: f64,
    allocated: f64,
    nodes_in_use: usize,
}

/// One policy's way through the list.
struct Run {
    placer: Box<dyn Placer>,
    placed: usize,
    allocated: u64,
    nodes: BTreeSet<usize>,
    curve: Vec<(f64, f64)>,
}

fn cell(text: &str) -> String {
    if text.contains([',', '"', '\n']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.into() }
}

pub fn run(
    nodes: &[Machine],
    mut sheet: Sheet,
    policies: &[Policy],
    out: Option<&Path>,
    faults: &Faults,
) -> Result<Report> {
    let writing = || format!("writing {}", out.unwrap_or(Path::new("")).display());
    let mut file = out.map(File::create).transpose().with_context(writing)?.map(LineWriter::new);
    let mut write = |line: &str| file.iter_mut().try_for_each(|it| writeln!(it, "{line}")).with_context(writing);
    write("name,node,gpus")?;
    let mut rows = std::iter::from_fn(|| {
        let row = sheet.next_row().transpose()?;
        Some(row.map(|row| {
            let size = row.whole().and_then(|it| Size::read(it, MOST_GPUS)).map_err(|it| faults.note(&it));
            (row.text(NAME).unwrap_or_default().to_owned(), size.ok())
        }))
    });
    // Only FGD must see them all first.
    let ahead =
        rows.by_ref().take(if policies.contains(&Policy::Fgd) { usize::MAX } else { 0 }).collect::<Result<Vec<_>>>()?;
    let mix = Vec::from_iter(ahead.iter().filter_map(|it| it.1.clone()));
    let start = |policy: &Policy| Run {
        placer: policy.placer(nodes, &mix, false),
        placed: 0,
        allocated: 0,
        nodes: BTreeSet::new(),
        curve: vec![(0.0, 0.0)],
    };
    let (mut runs, capacity, bar) =
        (Vec::from_iter(policies.iter().map(start)), capacity(nodes), progress(None, "pods"));
    let (mut pods, mut offered) = (0, 0);
    for row in bar.wrap_iter(ahead.into_iter().map(Ok).chain(rows)) {
        let ((name, size), mut place) = (row?, ",".to_owned());
        if let Some(size) = size {
            (pods, offered) = (pods + 1, offered + size.demand());
            for run in &mut runs {
                if let Some(Spot { node, gpus }) = run.placer.place(pods, &size, Time::ZERO) {
                    (run.placed, run.allocated) = (run.placed + 1, run.allocated + size.demand());
                    run.nodes.insert(node);
                    place = format!(
                        "{},{}",
                        cell(&nodes[node].name),
                        Vec::from_iter(gpus.iter().map(u32::to_string)).join("|")
                    );
                }
                let point = (percent(offered, capacity), percent(run.allocated, capacity));
                run.curve.extend(run.curve.last().is_some_and(|it| point.0 >= it.0 + 0.5).then_some(point));
            }
        }
        write(&format!("{},{place}", cell(&name)))?;
    }
    ensure!(pods > 0, "--pods: it has no row that can be used");

    let outcomes = Vec::from_iter(policies.iter().zip(&runs).map(|(policy, run)| Outcome {
        policy: *policy,
        placed: run.placed,
        dropped: pods - run.placed,
        offered: percent(offered, capacity),
        allocated: percent(run.allocated, capacity),
        nodes_in_use: run.nodes.len(),
    }));
    let rows = outcomes.iter().map(|it| {
        let [placed, dropped, nodes] = [it.placed, it.dropped, it.nodes_in_use].map(|it| it.to_string());
        vec![it.policy.name(), placed, dropped, format!("{:.2}%", it.offered), format!("{:.2}%", it.allocated), nodes]
    });
    let lines = policies.iter().zip(runs).map(|(policy, run)| (policy.name(), run.curve));
    Ok(Report {
        title: format!("{pods} pods in order, on {} nodes with {} GPUs", nodes.len(), capacity / 1000),
        tables: vec![Table::new(&["Policy", "Placed", "Dropped", "GPUs asked for", "Allocated", "Nodes in use"], rows)],
        charts: vec![Chart::lines("GPUs allocated, %", "GPUs asked for, %", lines)],
        notes: Vec::new(),
        data: serde_json::json!({ "pods": pods, "policies": outcomes }),
    })
}
