//! The pods of a job that has started, or that no queue manages.

use std::collections::{BTreeMap, BTreeSet};

use berth_overview::{Blocker, Kind, Said, State};

use super::{Evidence, Explanation, room};
use crate::words::{self, count};

const MOST_KINDS: usize = 4;

pub fn explain(evidence: &Evidence, it: &mut Explanation) {
    let (workload, pods) = (evidence.workload(), Vec::from_iter(evidence.pods()));
    let with = |phase| pods.iter().filter(|it| it.1.phase == phase && it.1.hindrance.is_none()).count();
    let (running, succeeded) = (with("Running"), with("Succeeded"));
    let nodes = BTreeSet::from_iter(pods.iter().filter(|it| !it.1.has_ended()).filter_map(|it| it.1.node.as_ref()));
    let places = if nodes.is_empty() { String::new() } else { format!(", on {}", words::some(&nodes)) };
    let done = if succeeded == 0 { String::new() } else { format!("; {succeeded} succeeded") };
    let is_live = pods.iter().any(|it| !it.1.has_ended());
    it.note("Pods", is_live.then(|| format!("{running} of {} running{places}{done}", pods.len() - succeeded)));

    let mut hindered = BTreeMap::<&str, (&Said, Vec<&String>)>::new();
    // Pods that failed and were replaced are no hindrance to those that run.
    for (name, pod) in pods.iter().filter(|it| !(it.1.has_ended() && is_live)) {
        pod.hindrance.iter().for_each(|said| hindered.entry(&said.reason).or_insert((said, Vec::new())).1.push(name));
    }
    let is_admitted = matches!(it.state, State::Running | State::Starting) || workload.is_none();
    if is_admitted {
        it.state = match () {
            () if pods.is_empty() && workload.is_some() && evidence.hides(Kind::Pod) => it.state,
            () if pods.is_empty() => evidence.subject.end.filter(|_| workload.is_none()).unwrap_or(State::Starting),
            () if !is_live && workload.is_none() && hindered.is_empty() => State::Succeeded,
            () if !is_live && workload.is_none() => State::Failed,
            () if is_live && hindered.is_empty() && with("Pending") == 0 => State::Running,
            () => State::Starting,
        };
        if workload.is_some() && !(pods.is_empty() && evidence.hides(Kind::Pod)) {
            it.summary = if it.state == State::Running {
                "It is admitted, and runs."
            } else {
                "It is admitted, and its pods are starting."
            }
            .into();
        }
        it.note(
            "Pods",
            (pods.is_empty() && workload.is_some() && !evidence.hides(Kind::Pod))
                .then(|| "None has been made yet".into()),
        );
    }
    for (Said { reason, message }, names) in hindered.into_values().take(MOST_KINDS) {
        let who = if let [only] = &names[..] {
            (*only).clone()
        } else {
            format!("{} and {}", names[0], count(names.len() - 1, "other"))
        };
        it.note("Pods", [format!("{who}: {reason}{}{message}", if message.is_empty() { "" } else { ": " })]);
        advise(evidence, reason, names[0], it);
    }
    faults(evidence, it);
}

fn advise(evidence: &Evidence, reason: &str, pod: &str, it: &mut Explanation) {
    let (summary, remedy) = match (Blocker::of(reason), reason) {
        (Some(Blocker::Image), _) => {
            ("its image cannot be pulled", "Correct the image's name, or its imagePullSecrets.".into())
        }
        (Some(Blocker::Config), _) => {
            ("its containers lack something", "Create the Secret or ConfigMap that is named.".into())
        }
        (Some(Blocker::Program), _) => (
            "its program keeps failing",
            format!("Read its last words: {}", evidence.command(&format!("kubectl logs --previous {pod}"))),
        ),
        (_, "OOMKilled") => return it.suggest("Raise its memory limit."),
        (_, "Error") => {
            return it.suggest(format!("Read its last words: {}", evidence.command(&format!("kubectl logs {pod}"))));
        }
        (_, "Unschedulable") => {
            let flavor = evidence.workload().and_then(|it| it.flavors.first()).map(|it| &**it);
            room::survey(evidence, flavor, &room::nodes_of(evidence, flavor), it);
            if it.state == State::Starting && evidence.workload().is_none() {
                it.state = State::Waiting;
                it.suggest("Wait for room, or ask for less. In a queue it would have a place in line, and its room would be kept.");
            }
            return;
        }
        _ => return,
    };
    if it.state == State::Starting {
        let start = if evidence.workload().is_some() { "It holds its quota and its devices" } else { "It has a node" };
        (it.state, it.reason, it.summary) = (State::Stuck, reason.into(), format!("{start}, but {summary}."));
    }
    it.suggest(remedy);
}

/// Of the accelerators that its pods hold, and of their nodes.
fn faults(evidence: &Evidence, it: &mut Explanation) {
    for node in evidence
        .nodes
        .iter()
        .filter(|node| evidence.pods().any(|it| !it.1.has_ended() && it.1.node.as_ref() == Some(&node.name)))
    {
        let is_own =
            |holder: &berth_overview::Holder| holder.namespace == it.namespace && evidence.pods.contains(&holder.pod);
        let own =
            node.accelerators.iter().filter(|it| it.holders.iter().any(is_own)).filter_map(|it| it.fault.as_ref());
        let all = own.chain(&node.troubles).cloned().chain((!node.ready).then(|| "it is not ready".into()));
        let lines = Vec::from_iter(all.map(|fault| format!("{}: {fault}", node.name)));
        if !lines.is_empty() {
            it.suggest(format!("An administrator can mend {0}: berth nodes {0}", node.name));
        }
        it.note("Faults", lines);
    }
}
