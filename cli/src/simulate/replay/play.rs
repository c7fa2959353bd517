//! Plays the API server and the jobs for the planner. Pods start and stop in no time.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use berth_planner::{
    Admission, Decision, Demand, Event, Holding, Key, Name, Placement, Planner, Reason, State, Time, Version, Workload,
};

use super::history::Job;
use crate::simulate::{progress, report::Timeline};

/// With nothing running and nothing to come, only the end of a budget's period can admit what waits.
const PATIENCE: Duration = Duration::from_hours(32 * 24);

/// What became of one job.
#[derive(Clone, Default)]
pub struct Fate {
    /// In all, also after preemptions.
    pub waited: Duration,
    pub ran: Duration,
    pub preemptions: u32,
    pub has_ended: bool,
    /// The last that it was given.
    pub reason: Option<Reason>,
    /// When it last began to wait or to run.
    since: Time,
    /// While it runs: until when, and where.
    stay: Option<(Time, Vec<Name>)>,
}

#[derive(Default)]
pub struct Record {
    pub fates: Vec<Fate>,
    pub gpus: Timeline,
    pub nodes: Timeline,
    pub waiting: Timeline,
    /// When the last job ended, or was submitted.
    pub end: Time,
}

struct Play<'a> {
    planner: Planner,
    jobs: &'a [Job],
    restarts: bool,
    fates: Vec<Fate>,
    now: Time,
    ends: BTreeSet<(Time, usize)>,
    /// The pods on each node that has any.
    loads: BTreeMap<Name, usize>,
    gpus: u64,
    waiting: usize,
    versions: u64,
}

pub fn play(planner: Planner, jobs: &[Job], restarts: bool) -> Record {
    let (now, ends, loads, gpus, waiting, versions) = Default::default();
    let mut play = Play {
        planner,
        jobs,
        restarts,
        fates: vec![Fate::default(); jobs.len()],
        now,
        ends,
        loads,
        gpus,
        waiting,
        versions,
    };
    let (mut record, mut next, bar) = (Record::default(), 0, progress(Some(jobs.len()), "jobs"));
    loop {
        let event = jobs.get(next).map(|it| it.submitted).into_iter().chain(play.ends.first().map(|it| it.0)).min();
        let deadline = play
            .planner
            .deadline()
            .filter(|it| next > 0 && (event.is_some() || play.waiting > 0 && *it < record.end + PATIENCE));
        let Some(now) = event.into_iter().chain(deadline).min() else { break };
        play.now = play.now.max(now);
        while let Some(&(_, index)) = play.ends.first().filter(|it| it.0 <= now) {
            play.stop(index);
            play.fates[index].has_ended = true;
            play.tell(index, None);
            bar.inc(1);
        }
        while jobs.get(next).is_some_and(|it| it.submitted <= now) {
            play.queue(next);
            next += 1;
        }
        play.decide();
        record.end = if event == Some(now) { now } else { record.end };
        record.gpus.set(play.now, play.gpus as f64 / 1000.0);
        record.nodes.set(play.now, play.loads.len() as f64);
        record.waiting.set(play.now, play.waiting as f64);
    }
    record.waiting.set(play.now, 0.0);
    Record { fates: play.fates, ..record }
}

impl Play<'_> {
    fn tell(&mut self, index: usize, state: Option<State>) {
        let job = &self.jobs[index];
        self.versions += 1;
        let workload = state.map(|state| Workload {
            version: Version(self.versions.to_string()),
            queue: job.queue.name.clone(),
            priority: job.priority,
            submitted: (job.submitted.as_secs().cast_signed(), index.try_into().unwrap_or(i64::MAX)),
            run_time: job.time_limit,
            replaces: None,
            gang: None,
            state,
        });
        self.planner.apply(Event::Workload(Key::new(&job.queue.namespace, index.to_string()), workload));
    }

    fn queue(&mut self, index: usize) {
        (self.fates[index].since, self.waiting) = (self.now, self.waiting + 1);
        let demand = Demand::Pods { sets: self.jobs[index].sets.to_vec(), may_preempt: true, given_up: Vec::new() };
        self.tell(index, Some(State::Pending(demand)));
    }

    fn start(&mut self, index: usize, admission: Admission) {
        let (job, fate, now) = (&self.jobs[index], &mut self.fates[index], self.now);
        let nodes = if let Placement::Nodes(nodes) = &admission.placement { nodes.concat() } else { Vec::new() };
        nodes.iter().for_each(|it| *self.loads.entry(it.clone()).or_default() += 1);
        let end = now + job.duration.saturating_sub(if self.restarts { Duration::ZERO } else { fate.ran });
        (fate.waited, fate.since, fate.stay) = (fate.waited + (now - fate.since), now, Some((end, nodes)));
        (self.gpus, self.waiting) = (self.gpus + job.gpus, self.waiting - 1);
        self.ends.insert((end, index));
        let holding = Holding {
            admission,
            pod_sets: job.sets.to_vec(),
            since: now,
            admitted: Some(now),
            pods_ready: true,
            leaving: false,
            is_moving: false,
            is_cut_off: false,
        };
        self.tell(index, Some(State::Holding(holding)));
    }

    fn stop(&mut self, index: usize) {
        let fate = &mut self.fates[index];
        let Some((end, nodes)) = fate.stay.take() else { return };
        (fate.ran, self.gpus) = (fate.ran + (self.now - fate.since), self.gpus - self.jobs[index].gpus);
        self.ends.remove(&(end, index));
        for node in nodes {
            let load = self.loads.remove(&node).filter(|it| *it > 1);
            self.loads.extend(load.map(|it| (node, it - 1)));
        }
    }

    /// Until nothing more is preempted.
    fn decide(&mut self) {
        let mut has_evicted = true;
        while std::mem::take(&mut has_evicted) {
            for (key, decision) in self.planner.decide(self.now) {
                let index = key.name.parse().expect("a job is named by its number");
                match decision {
                    Decision::Admit(admission) => self.start(index, admission),
                    Decision::Wait(reason) => self.fates[index].reason = Some(reason),
                    Decision::Preempt(_) => {
                        self.stop(index);
                        self.fates[index].preemptions += 1;
                        self.queue(index);
                        has_evicted = true;
                    }
                }
            }
        }
    }
}
