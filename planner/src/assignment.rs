//! Chooses flavors for a workload within a queue's quota.

use std::collections::BTreeMap;

use crate::{
    Admission, Amount, Assignment, ClusterQueue, Flavor, Labels, Obstacle, PodSet, Reason, ResourceGroup, Resources,
    Slot, Usage,
};

/// A ClusterQueue at one moment. All its flavors exist.
pub(crate) struct Quota<'a> {
    pub name: &'a str,
    pub queue: &'a ClusterQueue,
    pub flavors: &'a BTreeMap<String, Flavor>,
    pub used: &'a Usage,
}

impl Quota<'_> {
    /// Gives each pod set, in each resource group, the first flavor that suits it and has room.
    pub fn assign(&self, pod_sets: &[PodSet]) -> Result<Admission, Reason> {
        let mut taken = Usage::new();
        let mut assignments = Vec::new();
        for pod_set in pod_sets {
            let needs = self.needs(pod_set)?;
            let (mut usage, mut node_labels) = (Vec::new(), Labels::new());
            for group in &self.queue.groups {
                let needs: Vec<_> = needs.iter().filter(|(resource, _)| group.resources.contains(resource)).collect();
                if needs.is_empty() {
                    continue;
                }
                let flavor = self.choose(group, pod_set, &needs, &taken, &mut node_labels)?;
                for (resource, amount) in needs {
                    let slot = Slot { flavor: flavor.to_owned(), resource: resource.clone() };
                    *taken.entry(slot.clone()).or_default() += *amount;
                    usage.push((slot, *amount));
                }
            }
            assignments.push(Assignment { pod_set: pod_set.name.clone(), count: pod_set.count, usage });
        }
        Ok(Admission { cluster_queue: self.name.to_owned(), pod_sets: assignments })
    }

    fn needs(&self, pod_set: &PodSet) -> Result<Resources, Reason> {
        let covered = |resource: &String| self.queue.groups.iter().any(|group| group.resources.contains(resource));
        let cluster_queue = || self.name.to_owned();
        let mut needs = pod_set.requests.clone();
        needs.retain(|_, amount| *amount > Amount::ZERO);
        if let Some(resource) = needs.keys().find(|resource| !covered(resource)) {
            return Err(Reason::NotCovered { cluster_queue: cluster_queue(), resource: resource.clone() });
        }
        for (resource, amount) in pod_set.if_covered.iter().filter(|(resource, _)| covered(resource)) {
            let unknown = || Reason::UnknownAmount { cluster_queue: cluster_queue(), resource: resource.clone() };
            *needs.entry(resource.clone()).or_default() += amount.ok_or_else(unknown)?;
        }
        Ok(needs)
    }

    /// `node_labels` are those of the pod set's flavors in other groups, and gain those of the chosen one.
    fn choose<'g>(
        &self,
        group: &'g ResourceGroup,
        pod_set: &PodSet,
        needs: &[(&String, &Amount)],
        taken: &Usage,
        node_labels: &mut Labels,
    ) -> Result<&'g str, Reason> {
        let mut obstacles = Vec::new();
        for (name, quotas) in &group.flavors {
            let flavor = &self.flavors[name];
            match unsuitable(flavor, pod_set, node_labels).or_else(|| self.shortage(name, quotas, needs, taken)) {
                Some(obstacle) => obstacles.push((name.clone(), obstacle)),
                None => {
                    node_labels.extend(flavor.node_labels.clone());
                    return Ok(name);
                }
            }
        }
        Err(Reason::NoFlavor { pod_set: pod_set.name.clone(), obstacles })
    }

    /// Reports a shortage that waiting cannot end before one that it can.
    fn shortage(
        &self,
        flavor: &str,
        quotas: &Resources,
        needs: &[(&String, &Amount)],
        taken: &Usage,
    ) -> Option<Obstacle> {
        let mut in_use = None;
        for (resource, amount) in needs {
            let slot = Slot { flavor: flavor.to_owned(), resource: (*resource).clone() };
            let of = |usage: &Usage| usage.get(&slot).copied().unwrap_or_default();
            let (needed, quota) = (**amount + of(taken), quotas.get(*resource).copied().unwrap_or_default());
            if needed > quota {
                return Some(Obstacle::OverQuota { resource: slot.resource, needed, quota });
            }
            if needed + of(self.used) > quota {
                in_use.get_or_insert(Obstacle::QuotaInUse { resource: slot.resource, needed, quota });
            }
        }
        in_use
    }
}

fn unsuitable(flavor: &Flavor, pod_set: &PodSet, other_labels: &Labels) -> Option<Obstacle> {
    let tolerations = || pod_set.tolerations.iter().chain(&flavor.tolerations);
    if let Some(taint) = flavor.taints.iter().find(|taint| !tolerations().any(|toleration| toleration.tolerates(taint)))
    {
        return Some(Obstacle::Taint(taint.key.clone()));
    }
    let agrees = flavor.node_labels.iter().all(|(key, value)| other_labels.get(key).is_none_or(|other| other == value));
    let met = |term: &Vec<_>| {
        term.iter().all(|need: &crate::Requirement| need.allows(&flavor.node_labels) && need.allows(other_labels))
    };
    let selected = pod_set.node_terms.is_empty() || pod_set.node_terms.iter().any(met);
    (!agrees || !selected).then_some(Obstacle::NodeSelector)
}
