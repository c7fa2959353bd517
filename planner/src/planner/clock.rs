//! What changes with time alone: past usage, budgets, and who may be preempted.

use std::{collections::BTreeSet, mem, time::Duration};

use super::Planner;
use crate::{
    Amount, Budget, ClusterQueue, Key, Period, PodSet, Reason, Request, Spent, Time, Uncovered,
    pool::Tenant,
    quota::{Load, Name},
};

/// How often what budgets have spent is reported.
const METER_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Clock {
    /// When a workload of each queue will have had its minimum run time.
    maturities: BTreeSet<(Time, Name)>,
    next_sample: Option<Time>,
    next_reading: Option<Time>,
    /// The queues whose budgets may run at another rate from now on.
    pub to_meter: BTreeSet<Key>,
}

impl Clock {
    pub fn expect_maturity(&mut self, tenant: &Tenant, queue: Option<&ClusterQueue>, now: Time) {
        let time = queue.map(|queue| queue.min_run_time).filter(|time| !time.is_zero());
        let maturity = tenant.since.zip(time).map(|(since, time)| since.saturating_add(time));
        self.maturities.extend(maturity.filter(|it| *it > now).map(|it| (it, tenant.pool.clone())));
    }
}

impl Planner {
    /// When there is something to decide even if no event comes.
    pub fn deadline(&self) -> Option<Time> {
        let Clock { maturities, next_sample, next_reading, .. } = &self.clock;
        let all = [maturities.first().map(|it| it.0), *next_sample, *next_reading, self.next_earmark];
        all.into_iter().chain([self.review.deadline()]).flatten().min()
    }

    pub(super) fn follow_clock(&mut self) {
        let now = self.now;
        while let Some((_, name)) = self.clock.maturities.first().filter(|it| it.0 <= now) {
            self.marks.wake_tree(name);
            self.clock.maturities.pop_first();
        }
        if self.clock.next_reading.take_if(|due| *due <= now).is_some() {
            let pools = self.pools.iter().filter(|it| it.1.spec.iter().any(|spec| spec.budget.is_some()));
            let locals = self
                .locals
                .iter()
                .filter_map(|(key, it)| Some((key, it.spec.as_ref().filter(|it| it.budget.is_some())?)));
            let locals = locals.map(|(key, spec)| (key.clone(), Name::from(&*spec.cluster_queue)));
            for (key, pool) in
                Vec::from_iter(pools.map(|(name, _)| (Key::new("", &**name), name.clone())).chain(locals))
            {
                self.marks.visit(&pool, true);
                self.clock.to_meter.insert(key);
            }
        }
        let is_due = self.clock.next_sample.is_none_or(|due| due <= now);
        let Some(rules) = self.settings.past_usage.as_ref().filter(|_| is_due) else { return };
        self.clock.next_sample = Some(now.saturating_add(rules.interval));
        for (key, local) in self.locals.iter_mut().filter(|(_, local)| local.spec.is_some()) {
            let turnover = rules.turnover(now - local.sampled.replace(now).unwrap_or(now));
            local
                .past_usage
                .values_mut()
                .for_each(|it| *it *= if rules.half_life.is_zero() { 0.0 } else { 1.0 - turnover });
            local.remember(&local.account.used.clone(), turnover, &self.slots);
            self.changes.local_queues.insert(key.clone());
        }
        let ordered = self.pools.iter().filter(|(_, pool)| pool.spec.iter().any(|spec| spec.by_past_usage));
        ordered.for_each(|(name, _)| self.marks.visit(name, false));
    }

    /// An admission counts at once as one interval's use, or a LocalQueue could fill the quota between two samples.
    pub(super) fn charge_entry(&mut self, pool: &Name, local_queue: &Key, load: &Load) {
        let rules =
            self.settings.past_usage.as_ref().filter(|_| self.pools[pool].spec.iter().any(|it| it.by_past_usage));
        if let Some((rules, local)) = rules.zip(self.locals.get_mut(local_queue)) {
            local.remember(load, rules.turnover(rules.interval), &self.slots);
        }
    }

    pub(super) fn read_meters(&mut self) {
        for key in mem::take(&mut self.clock.to_meter) {
            if self.read_meter(&key).is_some() {
                let next = (self.now + METER_INTERVAL).min(Period::Day.around(self.now).1);
                self.clock.next_reading.get_or_insert(next);
                if key.namespace.is_empty() {
                    self.pool(&key.name);
                } else {
                    self.local(&key);
                }
            }
        }
    }

    pub(super) fn read_meter(&mut self, queue: &Key) -> Option<(&Budget, Spent)> {
        let (budget, account) = if queue.namespace.is_empty() {
            self.pools.get_mut(&*queue.name).and_then(|it| Some((it.spec.as_ref()?.budget.as_ref()?, &mut it.account)))
        } else {
            self.locals.get_mut(queue).and_then(|it| Some((it.spec.as_ref()?.budget.as_ref()?, &mut it.account)))
        }?;
        account.meter.advance(budget.period, self.now, account.used_of(&budget.resource, &self.slots));
        Some((budget, account.meter.spent()?))
    }

    /// What runs goes on, and so does what needs none of the resource.
    pub(super) fn over_budget(&mut self, pool: &Name, local_queue: &Key, sets: &[PodSet]) -> Option<Reason> {
        let own = self.pools[pool].spec.iter().any(|spec| spec.budget.is_some()).then(|| Key::new("", &**pool));
        let now = self.now;
        own.iter().chain([local_queue]).find_map(|queue| {
            let (budget, spent) = self.read_meter(queue)?;
            let draws = |mut request: &Request| {
                while let (true, Uncovered::CountsAs(other)) = (request.resource != budget.resource, &request.uncovered)
                {
                    request = other;
                }
                request.resource == budget.resource && request.amount != Some(Amount::ZERO)
            };
            let is_over = spent.hours >= budget.hours && sets.iter().flat_map(|set| &set.requests).any(draws);
            is_over.then(|| Reason::BudgetSpent { queue: queue.clone(), until: budget.period.around(now).1 })
        })
    }
}
