//! The live model of queues and workloads, and the pass that admits.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use crate::{
    Admission, Amount, ClusterQueue, Decision, Event, Flavor, Inactive, Key, Labels, LocalQueue, QueueStatus, Reason,
    Slot, State, Usage, Version, Workload,
    assignment::Quota,
    backlog::{Backlog, Rank, Shape},
};

#[derive(Default)]
pub struct Planner {
    namespaces: BTreeMap<String, Labels>,
    flavors: BTreeMap<String, Flavor>,
    cluster_queues: BTreeMap<String, Pool>,
    local_queues: BTreeMap<Key, Local>,
    workloads: BTreeMap<Key, Entry>,
    arrivals: u64,
    /// The ClusterQueues to look at, and whether a shape that did not fit might now.
    to_visit: BTreeMap<String, bool>,
    to_report: BTreeSet<Key>,
    /// Decisions that need no look at any queue. A later event about the workload withdraws its own.
    verdicts: BTreeMap<Key, Decision>,
}

/// A ClusterQueue's name. It outlives the object, so that deleting a queue and making it again frees no quota.
#[derive(Default)]
struct Pool {
    spec: Option<ClusterQueue>,
    local_queues: BTreeSet<Key>,
    backlog: Backlog,
    held: Held,
}

/// A LocalQueue's name, whether or not the object exists.
#[derive(Default)]
struct Local {
    spec: Option<LocalQueue>,
    waiting: BTreeSet<Key>,
    held: Held,
}

#[derive(Default)]
struct Held {
    workloads: usize,
    usage: Usage,
}

struct Entry {
    version: Version,
    local_queue: Key,
    rank: Rank,
    standing: Standing,
}

enum Standing {
    Waiting(Arc<Shape>),
    Holding(Admission),
    /// Inactive or invalid.
    Aside,
}

impl Planner {
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Namespace(name, labels) => {
                let local = self.local_queues.range(Key::new(&name, "")..).take_while(|(key, _)| key.namespace == name);
                let queues = local.filter_map(|(_, local)| Some(local.spec.as_ref()?.cluster_queue.clone()));
                self.to_visit.extend(queues.map(|queue| (queue, true)));
                put(&mut self.namespaces, name, labels);
            }
            Event::Flavor(name, flavor) => {
                let uses = |pool: &Pool| pool.spec.iter().flat_map(flavors_of).any(|flavor| *flavor == name);
                for queue in
                    Vec::from_iter(self.cluster_queues.iter().filter(|(_, pool)| uses(pool)).map(|(q, _)| q.clone()))
                {
                    self.reconsider(queue);
                }
                put(&mut self.flavors, name, flavor);
            }
            Event::ClusterQueue(name, spec) => {
                self.cluster_queues.entry(name.clone()).or_default().spec = spec;
                self.reconsider(name);
            }
            Event::LocalQueue(key, spec) => self.set_local_queue(key, spec),
            Event::Workload(key, workload) => self.set_workload(key, workload),
        }
    }

    /// Admits all that can be admitted. Decide only once every object that exists has been applied.
    pub fn decide(&mut self) -> Vec<Decision> {
        let mut decisions: Vec<_> = mem::take(&mut self.verdicts).into_values().collect();
        for (name, all) in mem::take(&mut self.to_visit) {
            self.visit(&name, all, &mut decisions);
            let pool = &self.cluster_queues[&name];
            if pool.spec.is_some() {
                let status = self.status(&name, self.inactive(&name), pool.backlog.len(), &pool.held);
                decisions.push(Decision::ClusterQueueStatus(name, status));
            } else if pool.local_queues.is_empty() && pool.held.workloads == 0 {
                self.cluster_queues.remove(&name);
            }
        }
        // What is left there is the echo of the admissions just made.
        self.to_visit.clear();
        for key in mem::take(&mut self.to_report) {
            let local = &self.local_queues[&key];
            if let Some(spec) = &local.spec {
                let status = self.status(&spec.cluster_queue, self.closed(spec), local.waiting.len(), &local.held);
                decisions.push(Decision::LocalQueueStatus(key, status));
            } else if local.waiting.is_empty() && local.held.workloads == 0 {
                self.local_queues.remove(&key);
            }
        }
        decisions
    }

    fn reconsider(&mut self, cluster_queue: String) {
        self.to_report.extend(self.cluster_queues[&cluster_queue].local_queues.iter().cloned());
        self.to_visit.insert(cluster_queue, true);
    }

    fn set_local_queue(&mut self, key: Key, spec: Option<LocalQueue>) {
        let local = self.local_queues.entry(key.clone()).or_default();
        if local.spec != spec {
            let waiting = local.waiting.clone();
            let entries: Vec<_> = waiting.iter().filter_map(|workload| self.take(workload)).collect();
            let old = mem::replace(&mut self.local_queues.entry(key.clone()).or_default().spec, spec.clone());
            if let Some(old) = old {
                self.pool(&old.cluster_queue, false).local_queues.remove(&key);
            }
            if let Some(new) = spec {
                self.pool(&new.cluster_queue, false).local_queues.insert(key.clone());
            }
            entries.into_iter().for_each(|entry| self.insert(entry));
        }
        self.to_report.insert(key);
    }

    fn set_workload(&mut self, key: Key, workload: Option<Workload>) {
        let known = self.workloads.get(&key);
        // An admission's write may still land on this version.
        if let (Some(Entry { version, standing: Standing::Holding(_), .. }), Some(workload)) = (known, &workload)
            && *version == workload.version
        {
            return;
        }
        self.arrivals += 1;
        let arrival = known.map_or(self.arrivals, |entry| entry.rank.arrival);
        self.take(&key);
        let Some(Workload { version, queue, priority, submitted, active, state }) = workload else { return };

        let local_queue = Key::new(&key.namespace, queue);
        let (standing, decision) = match (state, active) {
            (State::Admitted(admission), true) => (Standing::Holding(admission), None),
            (State::Admitted(admission), false) => {
                (Standing::Holding(admission), Some(Decision::Deactivate(key.clone())))
            }
            (_, false) => (Standing::Aside, Some(Decision::Wait(key.clone(), Reason::Inactive))),
            (State::Invalid(why), true) => (Standing::Aside, Some(Decision::Wait(key.clone(), Reason::Invalid(why)))),
            (State::Pending(pod_sets), true) => {
                (Standing::Waiting(Arc::new(Shape { local_queue: local_queue.clone(), pod_sets })), None)
            }
        };
        self.verdicts.extend(decision.map(|decision| (key.clone(), decision)));
        let rank = Rank { priority: Reverse(priority), submitted, arrival, key };
        self.insert(Entry { version, local_queue, rank, standing });
    }

    /// The pool of that name, marked to be visited.
    fn pool(&mut self, name: &str, all: bool) -> &mut Pool {
        *self.to_visit.entry(name.to_owned()).or_default() |= all;
        self.cluster_queues.entry(name.to_owned()).or_default()
    }

    /// The LocalQueue of that name, marked to be reported.
    fn local(&mut self, key: &Key) -> &mut Local {
        self.to_report.insert(key.clone());
        self.local_queues.entry(key.clone()).or_default()
    }

    fn insert(&mut self, mut entry: Entry) {
        let key = entry.rank.key.clone();
        match &mut entry.standing {
            Standing::Waiting(shape) => {
                let local = self.local(&entry.local_queue);
                local.waiting.insert(key.clone());
                match local.spec.clone() {
                    Some(spec) => {
                        *shape = self.pool(&spec.cluster_queue, false).backlog.insert(shape.clone(), entry.rank.clone())
                    }
                    None => {
                        let reason = Reason::NoLocalQueue(entry.local_queue.name.clone());
                        self.verdicts.insert(key.clone(), Decision::Wait(key.clone(), reason));
                    }
                }
            }
            Standing::Holding(admission) => {
                self.local(&entry.local_queue).held.add(admission);
                self.pool(&admission.cluster_queue, false).held.add(admission);
            }
            Standing::Aside => {}
        }
        self.workloads.insert(key, entry);
    }

    /// Undoes [`Self::insert`].
    fn take(&mut self, key: &Key) -> Option<Entry> {
        self.verdicts.remove(key);
        let entry = self.workloads.remove(key)?;
        match &entry.standing {
            Standing::Waiting(shape) => {
                let local = self.local(&entry.local_queue);
                local.waiting.remove(key);
                if let Some(spec) = local.spec.clone() {
                    self.pool(&spec.cluster_queue, false).backlog.remove(shape, &entry.rank);
                }
            }
            Standing::Holding(admission) => {
                self.local(&entry.local_queue).held.remove(admission);
                self.pool(&admission.cluster_queue, true).held.remove(admission);
            }
            Standing::Aside => {}
        }
        Some(entry)
    }

    fn visit(&mut self, name: &str, all: bool, decisions: &mut Vec<Decision>) {
        let pool = self.pool(name, false);
        let strict = pool.spec.as_ref().is_some_and(|spec| spec.strict);
        let mut heads = pool.backlog.heads(all || strict);
        let mut blocked = false;
        while let Some((rank, shape)) = heads.pop_first() {
            let verdict = self.quota_for(name, &shape.local_queue).and_then(|quota| {
                if blocked {
                    return Err(Reason::Behind { cluster_queue: name.to_owned() });
                }
                quota.assign(&shape.pod_sets).inspect_err(|_| blocked = strict)
            });
            match verdict {
                Ok(admission) => {
                    let entry = self.take(&rank.key).expect("the backlog holds only known workloads");
                    self.insert(Entry { standing: Standing::Holding(admission.clone()), ..entry });
                    decisions.push(Decision::Admit(rank.key, admission));
                    heads.extend(self.pool(name, false).backlog.first(&shape).map(|next| (next, shape)));
                }
                Err(reason) => {
                    let untold = self.pool(name, false).backlog.explain(&shape, &reason);
                    decisions.extend(untold.into_iter().map(|key| Decision::Wait(key, reason.clone())));
                }
            }
        }
    }

    /// The ClusterQueue's quota, if workloads of this LocalQueue may ask for it now.
    fn quota_for<'a>(&'a self, name: &'a str, local_queue: &Key) -> Result<Quota<'a>, Reason> {
        let local = self.local_queues[local_queue].spec.as_ref().expect("a backlog is fed by LocalQueues that exist");
        self.closed(local).map_or(Ok(()), |inactive| Err(Reason::QueueInactive(inactive)))?;
        let pool = &self.cluster_queues[name];
        let queue = pool.spec.as_ref().expect("a ClusterQueue that does not exist is inactive");
        let selector = queue.namespaces.as_ref().zip(self.namespaces.get(&local_queue.namespace));
        if !selector.is_some_and(|(selector, labels)| selector.iter().all(|requirement| requirement.matches(labels))) {
            return Err(Reason::NamespaceNotSelected { cluster_queue: name.to_owned() });
        }
        Ok(Quota { name, queue, flavors: &self.flavors, used: &pool.held.usage })
    }

    fn closed(&self, local: &LocalQueue) -> Option<Inactive> {
        local.stopped.then_some(Inactive::LocalQueueStopped).or_else(|| self.inactive(&local.cluster_queue))
    }

    fn inactive(&self, name: &str) -> Option<Inactive> {
        let cluster_queue = || name.to_owned();
        let Some(spec) = &self.cluster_queues[name].spec else {
            return Some(Inactive::NoClusterQueue(cluster_queue()));
        };
        if spec.stopped {
            return Some(Inactive::ClusterQueueStopped(cluster_queue()));
        }
        if let Some(fault) = spec.fault.clone() {
            return Some(Inactive::Faulty { cluster_queue: cluster_queue(), fault });
        }
        let missing = flavors_of(spec).find(|flavor| !self.flavors.contains_key(*flavor))?;
        Some(Inactive::NoFlavor { cluster_queue: cluster_queue(), flavor: missing.clone() })
    }

    fn status(&self, cluster_queue: &str, inactive: Option<Inactive>, pending: usize, held: &Held) -> QueueStatus {
        let mut usage = held.usage.clone();
        for (flavor, quotas) in
            self.cluster_queues[cluster_queue].spec.iter().flat_map(|q| &q.groups).flat_map(|g| &g.flavors)
        {
            for resource in quotas.keys() {
                usage.entry(Slot { flavor: flavor.clone(), resource: resource.clone() }).or_default();
            }
        }
        QueueStatus { inactive, pending, admitted: held.workloads, usage }
    }
}

impl Held {
    fn add(&mut self, admission: &Admission) {
        self.workloads += 1;
        admission.usage().for_each(|(slot, amount)| *self.usage.entry(slot.clone()).or_default() += *amount);
    }

    fn remove(&mut self, admission: &Admission) {
        self.workloads -= 1;
        admission.usage().for_each(|(slot, amount)| *self.usage.entry(slot.clone()).or_default() -= *amount);
        self.usage.retain(|_, amount| *amount > Amount::ZERO);
    }
}

fn flavors_of(queue: &ClusterQueue) -> impl Iterator<Item = &String> {
    queue.groups.iter().flat_map(|group| &group.flavors).map(|(name, _)| name)
}

fn put<V>(map: &mut BTreeMap<String, V>, name: String, value: Option<V>) {
    match value {
        Some(value) => map.insert(name, value),
        None => map.remove(&name),
    };
}
