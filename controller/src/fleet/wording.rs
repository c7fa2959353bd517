//! What a job's owner is told of the fleet.

use berth_planner::{Time, fleet::Excuse};

use crate::clock;

/// Of one worker's words.
const MOST_BYTES: usize = 600;

fn excuse(excuse: &Excuse) -> &str {
    match excuse {
        Excuse::Said(words) | Excuse::Reclaimed(words) => &words[..words.floor_char_boundary(MOST_BYTES)],
        Excuse::CutOff => "it does not answer",
        Excuse::Silent => "it has not answered yet",
        Excuse::NoRoom => "it has no room",
        Excuse::NotNominated => "the dispatcher has not nominated it",
        Excuse::TooSmall => "its nodes are too few or too small, and none can be added",
        Excuse::Unsuitable => "its queue has no flavor that the job may use; see the annotation berth.dev/spot",
        Excuse::NoQuota => "this cluster's queue has no quota left for its flavors",
        Excuse::Avoided => "it has lately failed to get nodes",
        Excuse::NodesOverdue => "its new nodes did not come in time",
        Excuse::Outrun => "another worker is sooner",
    }
}

pub fn excuses(all: &[(String, Excuse)]) -> String {
    if all.is_empty() {
        return "None of its queue's workers is among those in berth.dev/clusters".into();
    }
    Vec::from_iter(all.iter().map(|(worker, it)| format!("{worker}: {}", excuse(it).trim_end_matches('.')))).join(". ")
}

pub fn left(worker: &str, why: Option<&Excuse>) -> String {
    format!("It has left worker {worker}{}", why.map(|it| format!(": {}", excuse(it))).unwrap_or_default())
}

pub fn cut_off(worker: &str, end: Option<Time>) -> String {
    let until = end.map(|it| format!(" until {}, and then starts elsewhere", clock::stamp(it).0));
    format!("Worker {worker} does not answer, and may still run it. It is waited for{}", until.unwrap_or_default())
}

/// `cost` is for an hour, and `most_seconds` is its time limit.
pub fn place(worker: &str, flavors: &[String], cost: Option<f64>, most_seconds: Option<i32>) -> String {
    let flavors = if flavors.is_empty() { String::new() } else { format!(", on flavor {}", flavors.join(" and ")) };
    let total =
        cost.zip(most_seconds).map(|(cost, it)| format!(", and at most {:.2} in all", cost * f64::from(it) / 3600.0));
    let cost = cost.map(|it| format!(", for about {it:.2} an hour{}", total.unwrap_or_default()));
    format!("worker {worker}{flavors}{}", cost.unwrap_or_default())
}
