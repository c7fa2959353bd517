//! Judges decisions from the stored objects alone, with the slowest and plainest arithmetic.

use std::collections::BTreeMap;

use berth_planner::*;

use crate::{
    machines::RACK,
    rig::{Job, Rig},
};

/// A queue, a flavor and thousandths of a GPU.
type Use = (String, String, u128);

fn uses(admission: &Admission) -> Vec<Use> {
    admission.usage().map(|(slot, amount)| (admission.cluster_queue.clone(), slot.flavor.clone(), amount.0)).collect()
}

fn held(rig: &Rig, counts: impl Fn(&str, &Job) -> bool) -> Vec<Use> {
    let jobs = rig.jobs.iter().filter(|(name, job)| counts(name, job));
    jobs.filter_map(|(_, job)| job.holding.as_ref()).flat_map(|it| uses(&it.admission)).collect()
}

fn members(rig: &Rig) -> impl Iterator<Item = (&String, &Cohort)> {
    rig.queues.iter().map(|(name, it)| (name, &it.member)).chain(&rig.cohorts)
}

/// A member's quota with what its children lend, what it uses of that, and its limits.
fn balance(rig: &Rig, name: &str, flavor: &str, all: &[Use]) -> (u128, u128, Quota) {
    let own = members(rig).filter(|it| it.0 == name).flat_map(|it| it.1.quotas()).find(|it| it.0 == flavor);
    let own = own.map(|it| *it.2).unwrap_or_default();
    let (mut quota, mut used) =
        (own.nominal.0, all.iter().filter(|it| it.0 == name && it.1 == flavor).map(|it| it.2).sum());
    for (child, _) in members(rig).filter(|it| it.1.parent.as_deref() == Some(name)) {
        let (its_quota, its_use, limits) = balance(rig, child, flavor, all);
        let lent = limits.lending_limit.map_or(its_quota, |limit| limit.0.min(its_quota));
        quota += lent;
        used += its_use.saturating_sub(its_quota - lent);
    }
    (quota, used, own)
}

/// Whether `more` adds to any excess over a limit.
fn overdraws(rig: &Rig, held: &[Use], more: &[Use]) -> bool {
    let after = [held, more].concat();
    members(rig).flat_map(|member| more.iter().map(move |it| (member, &it.1))).any(|((name, spec), flavor)| {
        let (quota, used, limits) = balance(rig, name, flavor, &after);
        let most = if spec.parent.is_some() { limits.borrowing_limit.map(|it| quota + it.0) } else { Some(quota) };
        most.is_some_and(|most| used > most) && used > balance(rig, name, flavor, held).1
    })
}

fn borrows(rig: &Rig, (queue, flavor, _): &Use, all: &[Use]) -> bool {
    let (quota, used, _) = balance(rig, queue, flavor, all);
    used > quota
}

/// What a job would use in each flavor of its queue.
fn options(rig: &Rig, job: &Job) -> Vec<Use> {
    let gpus = job.sets[0].requests[0].total(job.sets[0].count).unwrap().0;
    rig.queues[&job.queue].member.flavors().map(|flavor| (job.queue.clone(), flavor.clone(), gpus)).collect()
}

/// Before the decisions are written. `unwritten` are earlier admissions whose writes may yet land.
pub fn no_limit_is_exceeded(rig: &Rig, unwritten: &[&Admission], decisions: &[(Key, Decision)]) {
    let held = [held(rig, |_, _| true), unwritten.iter().flat_map(|it| uses(it)).collect()].concat();
    let more = decisions.iter().flat_map(|it| if let Decision::Admit(it) = &it.1 { uses(it) } else { Vec::new() });
    assert!(!overdraws(rig, &held, &Vec::from_iter(more)), "a limit is exceeded by {decisions:#?}");
}

/// For decisions that were made with no eviction under way. Returns how many victims could be judged.
pub fn no_victim_is_needless(rig: &Rig, decisions: &[(Key, Decision)]) -> usize {
    let evictions = Vec::from_iter(decisions.iter().filter_map(|(key, it)| match it {
        Decision::Preempt(by) => Some((key.name.as_str(), by)),
        _ => None,
    }));
    for (victim, by) in &evictions {
        let (victim, preemptor) = (&rig.jobs[*victim], &rig.jobs[&by.workload.name]);
        let rules = rig.queues[&preemptor.queue].preemption;
        let is_allowed = match if victim.queue == preemptor.queue { rules.within_queue } else { rules.in_cohort } {
            Victims::None => false,
            Victims::LowerPriority => victim.priority < preemptor.priority,
            Victims::LowerOrNewer => (victim.priority, -victim.submitted) < (preemptor.priority, -preemptor.submitted),
            Victims::Any => true,
        };
        assert!(is_allowed, "{preemptor:?} may not preempt {victim:?}");
    }
    // Where several start at once, what each was to get is not told.
    let starts = |it: &&(Key, Decision)| matches!(it.1, Decision::Admit(_) | Decision::Wait(Reason::Promised { .. }));
    let (Some((_, by)), 1) = (evictions.first(), decisions.iter().filter(starts).count()) else { return 0 };
    let preemptor = &rig.jobs[&by.workload.name];
    if evictions.iter().any(|it| it.1.workload != by.workload)
        || rig.queues.values().any(|it| it.order == Order::Strict)
    {
        return 0;
    }
    let without_all = held(rig, |name, _| evictions.iter().all(|it| it.0 != name));
    // In a hurry one may be admitted, and then lose to a search that was put off. Its queue borrowed meanwhile.
    let displaced = decisions.iter().filter(|it| rig.settings.effort.is_some() && matches!(it.1, Decision::Wait(_)));
    let displaced = displaced.filter(|it| it.0 != by.workload).flat_map(|it| options(rig, &rig.jobs[&it.0.name]));
    let at_most = [held(rig, |_, _| true), displaced.collect()].concat();
    for (name, by) in &evictions {
        let its = held(rig, |other, _| other == *name).remove(0);
        let wanted = [options(rig, preemptor).into_iter().find(|it| it.1 == its.1).unwrap()];
        assert!(!overdraws(rig, &without_all, &wanted), "the evictions do not let {preemptor:?} run");
        assert!(by.right == Right::WithinQueue || borrows(rig, &its, &at_most), "{name} borrows nothing");
        let spared = [without_all.clone(), vec![its]].concat();
        let would_borrow = |held: &[Use]| borrows(rig, &wanted[0], &[held, &wanted].concat());
        let is_needed = overdraws(rig, &spared, &wanted) || would_borrow(&spared) && !would_borrow(&without_all);
        assert!(is_needed, "{name} could have been spared: {evictions:?}");
    }
    evictions.len()
}

/// Once all has settled.
pub fn nothing_admissible_waits(rig: &Rig) {
    let waiting = || rig.jobs.iter().filter(|it| it.1.holding.is_none());
    let is_strict = |job: &Job| rig.queues[&job.queue].order == Order::Strict;
    // The head of a strict queue may keep others from quota, and holds up its own.
    let keeps = |job: &Job| is_strict(job) && rig.queues[&job.queue].preemption.in_cohort != Victims::Any;
    for (name, job) in waiting() {
        let is_ahead = |it: &Job| (-it.priority, it.submitted) < (-job.priority, job.submitted);
        if waiting().any(|(_, it)| if it.queue == job.queue { is_strict(it) && is_ahead(it) } else { keeps(it) }) {
            continue;
        }
        let preempts = rig.queues[&job.queue].preemption.within_queue != Victims::None;
        let above = held(rig, |_, it| !preempts || it.queue != job.queue || it.priority >= job.priority);
        for option in options(rig, job) {
            let (option, is_own) =
                ([option.clone()], !borrows(rig, &option, &[&above[..], std::slice::from_ref(&option)].concat()));
            assert!(overdraws(rig, &held(rig, |_, _| true), &option), "{name} fits in {option:?}");
            assert!(!is_own || overdraws(rig, &above, &option), "{name} could preempt in {option:?}");
        }
    }
}

/// The same on nodes, of which each has so many GPUs `taken`.
pub fn no_gang_waits_for_nothing(rig: &Rig, taken: &BTreeMap<&str, u128>) {
    let waiting = || rig.jobs.iter().filter(|it| it.1.holding.is_none());
    if waiting().any(|it| rig.queues[&it.1.queue].order == Order::Strict) {
        return;
    }
    for (name, job) in waiting() {
        let (set, gpus) = (&job.sets[0], job.sets[0].requests[0].amount.unwrap().0 / 1000);
        for option in options(rig, job)
            .into_iter()
            .filter(|it| !overdraws(rig, &held(rig, |_, _| true), std::slice::from_ref(it)))
        {
            let mut room = BTreeMap::<_, u128>::new();
            for (node, Node { labels, .. }) in rig.nodes.iter().filter(|it| it.1.labels["pool"] == option.1) {
                let rack = set.pod.as_ref().unwrap().topology.is_stated().then(|| &labels[RACK]);
                *room.entry(rack).or_default() += (8 - taken.get(&**node).unwrap_or(&0)) / gpus;
            }
            assert!(room.values().all(|it| *it < set.count.into()), "{name} fits in {option:?}: {:?}", job.reason);
        }
    }
}
