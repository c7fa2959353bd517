//! Quota: how much there is, who holds it, and what would get the job its share.

use std::cmp::Reverse;

use berth_api::kueue::PreemptionPolicy;
use berth_overview::{Amount, Branch, Clause, Kind, Quota, Workload, available, named};

use super::{Evidence, Explanation};
use crate::words::{count, span};

const MOST_HOLDERS: usize = 5;

/// One resource of one flavor, in the job's queue and the cohorts above it.
struct Slot<'a> {
    evidence: &'a Evidence,
    path: Vec<&'a Branch>,
    flavor: &'a str,
    resource: &'a str,
}

struct Holder<'a> {
    namespace: &'a str,
    workload: &'a Workload,
    amount: Amount,
    /// Its queue, if that is another, which borrows.
    borrower: Option<&'a str>,
}

pub fn explain(evidence: &Evidence, workload: &Workload, clauses: &[Clause<'_>], it: &mut Explanation) {
    let slot = |flavor, resource| Slot { evidence, path: evidence.path(), flavor, resource };
    let mut is_first = true;
    for clause in clauses {
        match *clause {
            Clause::InUse { flavor, resource } => {
                let slot = slot(flavor, resource);
                let needed = workload.requests.get(resource).copied().unwrap_or_default();
                // What seems free may be kept for a job that preempts.
                let free = available(&slot.path, flavor, resource).filter(|it| *it < needed);
                let gap = |free: Amount| {
                    format!(
                        "{flavor}: it can have {} now, so it is short of {}",
                        free.show(resource),
                        slot.amount(needed.less(free))
                    )
                };
                it.note("Quota", free.map(gap).into_iter().chain(slot.describe()));
                if std::mem::take(&mut is_first) {
                    let holders = slot.holders();
                    slot.name(&holders, it);
                    match free {
                        Some(free) => slot.advise(workload, &holders, needed.less(free), it),
                        None => ["Wait for running jobs to end.", "Ask for less, or have the quota raised."]
                            .into_iter()
                            .for_each(|remedy| it.suggest(remedy)),
                    }
                }
            }
            Clause::Over { flavor, resource, most } if it.state == berth_overview::State::Stuck => {
                let (slot, needed) =
                    (slot(flavor, resource), workload.requests.get(resource).copied().unwrap_or_default());
                it.note("Quota", slot.describe());
                if most.0 > 0 {
                    it.suggest(format!("Ask for at most {} in all.", slot.amount(most)));
                }
                it.suggest(slot.raise(needed.less(most)));
            }
            _ => {}
        }
    }
}

impl<'a> Slot<'a> {
    fn amount(&self, amount: Amount) -> String {
        amount.say(self.resource)
    }

    fn of(&self, branch: &'a Branch) -> Option<&'a Quota> {
        branch.quota(self.flavor, self.resource)
    }

    fn describe(&self) -> Vec<String> {
        if self.path.is_empty() {
            let near = || {
                self.evidence.queues.iter().filter(|it| it.namespace.as_ref() == Some(&self.evidence.subject.namespace))
            };
            let local = self.evidence.workload().and_then(|own| near().find(|it| it.name == own.local_queue));
            let used = local.and_then(|it| {
                Some(format!("{}: its LocalQueue uses {}. ", self.flavor, self.amount(self.of(it)?.used)))
            });
            return vec![used.unwrap_or_default() + "You may not see the ClusterQueue"];
        }
        let each = self.path.iter().rev().filter_map(|branch| {
            let (it, show) = (self.of(branch)?, |it: Amount| it.show(self.resource));
            let kind = if branch.kind == Kind::Cohort { "cohort" } else { "ClusterQueue" };
            let mut line = format!(
                "{}: {kind} {} uses {} of its {}",
                self.flavor,
                branch.name,
                show(it.used),
                self.amount(it.nominal?)
            );
            line.extend((it.borrowed.0 > 0).then(|| format!(", borrowing {}", show(it.borrowed))));
            line.extend(it.borrowing_limit.map(|it| format!("; it may borrow {}", show(it))));
            Some(line)
        });
        each.collect()
    }

    /// Those of its own queue, and those of the tree's queues that borrow. The largest are first.
    fn holders(&self) -> Vec<Holder<'a>> {
        let own = self.evidence.cluster_queue();
        let borrows = |name: &str| {
            let path = self.path.first().and_then(|root| root.path_to(Kind::ClusterQueue, name));
            path.and_then(|it| self.of(it.last()?)).is_some_and(|it| it.borrowed.0 > 0)
        };
        let mut all =
            Vec::from_iter(self.evidence.objects.workloads.iter().filter_map(|((namespace, _), workload)| {
                let queue = workload
                    .cluster_queue
                    .as_ref()
                    .filter(|_| workload.state.holds_quota() && workload.flavors.contains(self.flavor))?;
                let (amount, borrower) =
                    (*workload.requests.get(self.resource)?, Some(&**queue).filter(|_| Some(queue) != own));
                (amount.0 > 0 && borrower.is_none_or(borrows)).then_some(Holder {
                    namespace,
                    workload,
                    amount,
                    borrower,
                })
            }));
        all.sort_by_key(|it| (Reverse(it.amount), it.workload.since));
        all
    }

    fn name(&self, holders: &[Holder<'_>], it: &mut Explanation) {
        let now = self.evidence.now;
        let lines = holders.iter().take(MOST_HOLDERS).map(|Holder { namespace, workload, amount, borrower }| {
            let (job, priority, age) = (&workload.job, workload.priority, span(workload.since, now));
            let mut line = format!("{job} in {namespace}: {}, at priority {priority}, for {age}", self.amount(*amount));
            line.extend(workload.ends_by.map(|it| format!(", and at most {} more", span(now, it))));
            line.extend(borrower.map(|it| format!("; its ClusterQueue {it} borrows")));
            line
        });
        it.note("Held by", lines);
        let rest = holders.get(MOST_HOLDERS..).filter(|it| !it.is_empty());
        it.note(
            "Held by",
            rest.map(|all| {
                format!("{}, with {}", count(all.len(), "other job"), self.amount(all.iter().map(|it| it.amount).sum()))
            }),
        );
        it.note(
            "Held by",
            self.evidence.hides(Kind::Workload).then(|| "You may not see the jobs of other namespaces".into()),
        );
    }

    fn raise(&self, more: Amount) -> String {
        let nominal = self.path.last().and_then(|it| self.of(it)?.nominal);
        let change = match nominal {
            Some(old) => format!("from {} to {}", old.show(self.resource), Amount(old.0 + more.0).show(self.resource)),
            None => format!("by {}", more.show(self.resource)),
        };
        let queue = self.evidence.cluster_queue().map(|it| format!(" of ClusterQueue {it}")).unwrap_or_default();
        format!("An administrator can raise the nominalQuota{queue} for {} in {} {change}.", self.resource, self.flavor)
    }

    fn advise(&self, workload: &Workload, holders: &[Holder<'a>], missing: Amount, it: &mut Explanation) {
        let (own, others): (Vec<_>, Vec<_>) = holders.iter().partition(|it| it.borrower.is_none());
        let ends = enough(own.iter().filter_map(|it| Some((it.workload.ends_by?, it.amount))), missing);
        let bound =
            ends.map(|it| format!(" By their time limits, that takes at most {}.", span(self.evidence.now, it)));
        it.suggest(format!(
            "Wait for running jobs to give back {}.{}",
            self.amount(missing),
            bound.unwrap_or_default()
        ));
        let needed = workload.requests.get(self.resource).copied().unwrap_or_default();
        if needed > missing {
            it.suggest(format!(
                "Ask for at most {} in all, which its quota has free.",
                self.amount(needed.less(missing))
            ));
        }
        if let Some((branch, queue)) =
            self.path.last().and_then(|it| Some((it, named(&self.evidence.objects.cluster_queues, &it.name)?)))
        {
            let (policy, name) = (&queue.spec.preemption, &branch.name);
            match enough(own.iter().map(|it| (it.workload.priority, it.amount)), missing) {
                Some(highest)
                    if policy.within_cluster_queue != PreemptionPolicy::Never && workload.priority <= highest =>
                {
                    it.suggest(format!("With a priority above {highest} it would preempt jobs of its own queue."));
                }
                Some(highest)
                    if policy.within_cluster_queue == PreemptionPolicy::Never && workload.priority > highest =>
                {
                    it.suggest(format!("It outranks the holders, but ClusterQueue {name} does not preempt: set spec.preemption.withinClusterQueue to LowerPriority."));
                }
                _ => {}
            }
            let is_owed = self.of(branch).is_some_and(|it| it.nominal >= Some(Amount(it.used.0 + needed.0)));
            if is_owed && !others.is_empty() && policy.reclaim_within_cohort != PreemptionPolicy::Any {
                return it.suggest(format!("Others borrow the quota of ClusterQueue {name}. To take it back, set its spec.preemption.reclaimWithinCohort to Any."));
            }
        }
        it.suggest(self.raise(missing));
    }
}

/// The least key up to which the amounts come to what is missing.
fn enough<K: Ord>(all: impl Iterator<Item = (K, Amount)>, missing: Amount) -> Option<K> {
    let (mut all, mut sum) = (Vec::from_iter(all), Amount::default());
    all.sort();
    all.into_iter().find_map(|(key, amount)| {
        sum += amount;
        (sum >= missing).then_some(key)
    })
}
