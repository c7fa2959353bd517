//! Jobs and queues, as many as a page can hold.

use berth_layout::is_accelerator;
use berth_overview::{Branch, Job, Kind, State};
use serde::{Deserialize, Serialize};

use super::filter::Filter;

const JOBS_PER_PAGE: usize = 50;
const MAX_QUEUES: usize = 500;
/// Of one queue.
const MAX_QUOTAS: usize = 32;
/// In bytes. A condition may have 32 KiB.
const MAX_MESSAGE: usize = 1000;
const MAX_CAUSES: usize = 16;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// For whatever reason.
    #[default]
    Waiting,
    Stuck,
    Running,
    Ended,
}

impl Stage {
    pub fn has(self, job: &Job) -> bool {
        match job.state {
            State::Stuck => matches!(self, Self::Waiting | Self::Stuck),
            State::Reserved | State::Waiting | State::Stopped => self == Self::Waiting,
            State::Running | State::Starting | State::Leaving => self == Self::Running,
            State::Succeeded | State::Failed => self == Self::Ended,
        }
    }
}

#[derive(Serialize)]
pub struct Page<T> {
    rows: Vec<T>,
    /// How many come before those, and how many there are in all.
    offset: usize,
    matches: usize,
}

/// The heads of the lines come first. An offset beyond the end gives the last page, as jobs leave while they are read.
pub fn jobs(mut all: Vec<Job>, stage: Stage, filter: &Filter, offset: usize) -> Page<Job> {
    all.retain(|it| {
        let texts = [
            Some(&it.namespace),
            Some(&it.name),
            Some(&it.local_queue),
            it.cluster_queue.as_ref(),
            it.cluster.as_ref(),
        ];
        let why = it.why.iter().flat_map(|it| [&it.reason, &it.message]);
        stage.has(it) && filter.accepts(texts.into_iter().flatten().chain(why).chain(&it.causes).map(String::as_str))
    });
    all.sort_by_key(|it| (it.state, it.position.unwrap_or(usize::MAX)));
    let matches = all.len();
    let offset = offset.min(matches.saturating_sub(1)) / JOBS_PER_PAGE * JOBS_PER_PAGE;
    let mut rows = Vec::from_iter(all.into_iter().skip(offset).take(JOBS_PER_PAGE));
    for Job { why, causes, .. } in &mut rows {
        causes.truncate(MAX_CAUSES);
        for text in why.iter_mut().map(|it| &mut it.message).chain(causes).filter(|it| it.len() > MAX_MESSAGE) {
            text.replace_range(text.floor_char_boundary(MAX_MESSAGE).., "…");
        }
    }
    Page { rows, offset, matches }
}

/// Its members are the rows that follow and are deeper.
#[derive(Serialize)]
pub struct Queue {
    depth: usize,
    /// How many of its quotas, which come first, are of accelerators.
    accelerators: usize,
    #[serde(flatten)]
    branch: Branch,
}

/// Those that match, with all above and below them. Of too many, LocalQueues are the first to be left out.
pub fn queues(roots: Vec<Branch>, filter: &Filter) -> Page<Queue> {
    let mut rows = Vec::new();
    roots.into_iter().for_each(|it| flatten(it, 0, filter, &mut rows));
    let (matches, is_local) = (rows.len(), |it: &Queue| it.branch.kind == Kind::LocalQueue);
    let mut room = MAX_QUEUES.saturating_sub(rows.iter().filter(|it| !is_local(it)).count());
    rows.retain(|it| !is_local(it) || room.checked_sub(1).map(|left| room = left).is_some());
    rows.truncate(MAX_QUEUES);
    Page { rows, offset: 0, matches }
}

fn flatten(mut branch: Branch, depth: usize, filter: &Filter, rows: &mut Vec<Queue>) {
    let is_match = filter.accepts(branch.namespace.as_deref().into_iter().chain([&*branch.name]));
    let (members, anything, at) = (std::mem::take(&mut branch.members), Filter::default(), rows.len());
    branch.quotas.sort_by_key(|it| !is_accelerator(&it.resource));
    branch.quotas.truncate(MAX_QUOTAS);
    rows.push(Queue { depth, accelerators: branch.quotas.partition_point(|it| is_accelerator(&it.resource)), branch });
    members.into_iter().for_each(|it| flatten(it, depth + 1, if is_match { &anything } else { filter }, rows));
    if !is_match && rows.len() == at + 1 {
        rows.pop();
    }
}
