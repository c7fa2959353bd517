//! A history of jobs.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use berth_layout::GPU_RESOURCE;
use berth_planner::{Amount, Key, PodSet, Request, Time, Toleration, Uncovered};

use super::queues::Queues;
use crate::simulate::{
    machines::{GPUS, Machine, Size, resources},
    sheet::{Column, Faults, Row, Sheet, refuse_serial_dates},
};

const SUBMITTED: Column = &["timestamp", "submitted", "submit", "submit_time", "creation_time"];
const DURATION: Column = &["duration", "run_time", "elapsed"];
const END: Column = &["deletion_time"];
const TEAM: Column = &["team", "queue", "cluster", "tenant", "account"];
const PRIORITY: Column = &["priority", "priority_class"];
const PODS: Column = &["pods"];
const TIME_LIMIT: Column = &["time_limit", "timelimit"];
const MOST_GPUS: i64 = 100_000;

pub struct Job {
    pub team: Arc<str>,
    pub queue: Key,
    pub submitted: Time,
    pub duration: Duration,
    pub time_limit: Option<Duration>,
    pub priority: i32,
    /// In thousandths.
    pub gpus: u64,
    pub sets: Arc<[PodSet]>,
}

/// In the order of their submission.
pub fn read(path: &Path, queues: &mut Queues, nodes: &[Machine], faults: &Faults) -> Result<Vec<Job>> {
    let sheet = Sheet::open(path, &[SUBMITTED, GPUS])?;
    ensure!(
        sheet.has(DURATION) || sheet.has(END),
        "{}: it has no column named duration or deletion_time",
        path.display()
    );
    let (mut teams, mut shapes, has_durations) = (BTreeMap::new(), BTreeMap::new(), sheet.has(DURATION));
    let mut jobs = sheet.read_all(faults, |row| {
        let submitted = row.given(SUBMITTED, row.time(SUBMITTED))?;
        let duration = match has_durations {
            true => row.given(DURATION, row.duration(DURATION))?,
            false => {
                let end = row.given(END, row.time(END))?;
                end.checked_sub(submitted)
                    .ok_or_else(|| row.fault(END, "write a time that is not before its creation"))?
            }
        };
        let (size, pods) = (Size::read(row, MOST_GPUS)?, row.integer(PODS, 1, MOST_GPUS)?);
        if pods.is_some_and(|pods| size.gpus % pods != 0) {
            return Err(row.fault(PODS, "write a number that the job's GPUs can be divided by"));
        }
        let team = Arc::<str>::from(row.text(TEAM).unwrap_or("default"));
        let queue = teams.entry(team.clone()).or_insert_with(|| queues.queue_of(&team)).clone();
        let time_limit = row.duration(TIME_LIMIT)?;
        Ok(Job {
            queue: queue.ok_or_else(|| {
                row.fault(TEAM, "add a LocalQueue or a ClusterQueue of that name, or one named default")
            })?,
            time_limit,
            priority: priority(row, queues)?,
            gpus: size.demand(),
            sets: Arc::clone(
                shapes.entry((size, pods)).or_insert_with_key(|(size, pods)| sets(size, *pods, nodes).into()),
            ),
            team,
            submitted,
            duration: time_limit.map_or(duration, |it| it.min(duration)),
        })
    })?;
    refuse_serial_dates(path, jobs.iter().map(|it| it.submitted))?;
    jobs.sort_by_key(|it| it.submitted);
    Ok(jobs)
}

fn priority(row: &Row<'_>, queues: &Queues) -> Result<i32, String> {
    let by_name = row.text(PRIORITY).and_then(|it| queues.priorities.get(it)).map(|it| Ok(Some(*it)));
    let number = by_name.unwrap_or_else(|| row.integer(PRIORITY, i32::MIN.into(), i32::MAX.into()));
    number
        .map(Option::unwrap_or_default)
        .map_err(|_| row.fault(PRIORITY, "write a whole number, or the name of a priority class in --queues"))
}

/// Unless it says how many pods it has, a job that is larger than every node takes whole nodes, and one more for the rest.
fn sets(size: &Size, pods: Option<u32>, nodes: &[Machine]) -> Vec<PodSet> {
    let suitable = nodes.iter().filter(|it| size.models.is_empty() || size.models.contains(&it.model));
    let most = suitable.map(|it| it.gpus).max().unwrap_or(0).max(1);
    let parts = match pods {
        Some(pods) => [(pods, size.gpus / pods), (0, 0)],
        None if size.gpus <= most => [(1, size.gpus), (0, 0)],
        None => [(size.gpus / most, most), (u32::from(!size.gpus.is_multiple_of(most)), size.gpus % most)],
    };
    let set = |(index, (count, gpus)): (usize, (u32, u32))| {
        let part = |all: u64| {
            if size.gpus == 0 { all / u64::from(count) } else { all * u64::from(gpus) / u64::from(size.gpus) }
        };
        let each = Size { cpu: part(size.cpu), memory: part(size.memory), gpus, ..size.clone() };
        let plain = resources(each.cpu, each.memory).into_iter().chain([("pods".into(), Amount::units(1))]);
        let of_gpus = Request::per_pod(GPU_RESOURCE, Amount(each.demand().into()), Uncovered::Refused);
        let requests = plain.map(|(name, it)| Request::per_pod(name, it, Uncovered::Free)).chain([of_gpus]);
        PodSet {
            name: index.to_string(),
            count,
            requests: requests.filter(|it| it.amount > Some(Amount::ZERO)).collect(),
            // A history does not say, and its jobs did run.
            tolerations: vec![Toleration { key: None, value: None, effect: None }],
            pod: Some(each.shape()),
            ..PodSet::default()
        }
    };
    parts.into_iter().enumerate().filter(|it| it.1.0 > 0).map(set).collect()
}
