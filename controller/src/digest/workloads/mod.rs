//! A Workload's pod sets, and what they cost.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::{kueue, names::GPU_RESOURCE, quantity::MAX_MILLIS};
use berth_planner::{Admission, Amount, Assignment, Key, PodSet, Request, Resources, Slot, Uncovered};
use k8s_openapi::api::node::v1::RuntimeClass;

use super::{
    Bounds, Devices,
    claims::Source,
    node_terms,
    requests::{Pod, amounts},
    saturating, toleration, transform,
};
use crate::config::{self, Undeclared};

/// Still to be priced: what that depends on can change while they wait.
pub struct Sets(Result<Vec<Set>, String>);

struct Set {
    /// With no requests.
    plain: PodSet,
    pod: Pod,
    claims: Vec<Source>,
}

/// All but the workload itself that its cost depends on.
#[derive(Default)]
pub struct Prices {
    pub devices: Devices,
    /// By the LimitRange.
    pub bounds: BTreeMap<Key, Vec<Bounds>>,
    overheads: BTreeMap<String, Resources>,
}

impl Sets {
    pub fn new(specs: &[kueue::PodSet], namespace: &str) -> Self {
        Self(specs.iter().map(|spec| set(spec, namespace)).collect())
    }

    /// Why they can never be priced, if so.
    pub fn check(&self) -> Result<(), String> {
        self.0.as_ref().map(drop).map_err(String::clone)
    }

    pub fn has_claims(&self) -> bool {
        self.0.iter().flatten().any(|set| !set.claims.is_empty())
    }

    pub fn shares_a_claim(&self) -> bool {
        self.0.iter().flatten().flat_map(|set| &set.claims).any(|it| matches!(it, Source::Claim(_)))
    }
}

impl Prices {
    /// Returns whether any cost may have changed.
    pub fn set_runtime_class(&mut self, name: String, class: Option<RuntimeClass>) -> bool {
        let new = class.and_then(|it| amounts(it.overhead?.pod_fixed.as_ref(), "").ok());
        let has_changed = self.overheads.remove(&name) != new;
        self.overheads.extend(new.map(|overhead| (name, overhead)));
        has_changed
    }

    /// `pods` says how many of each set are still to run.
    pub fn of(
        &mut self,
        sets: &Sets,
        namespace: &str,
        pods: impl Fn(&str) -> u32,
        rules: &config::Resources,
    ) -> Result<Vec<PodSet>, String> {
        let strict = if rules.quota_check_strategy == Undeclared::IgnoreUndeclared {
            Uncovered::Free
        } else {
            Uncovered::Refused
        };
        let ranges = self.bounds.range(Key::new(namespace, "")..).take_while(|(key, _)| key.namespace == namespace);
        let (bounds, mut shared, mut priced) =
            (Vec::from_iter(ranges.flat_map(|(_, all)| all)), BTreeSet::new(), Vec::new());
        for Set { plain, pod, claims } in sets.0.as_ref()? {
            let (field, count) = (format!("spec.podSets[{}].template.spec", plain.name), pods(&plain.name));
            let overhead = pod.runtime_class.as_ref().and_then(|name| self.overheads.get(name));
            let limit = |(resource, amount): (String, Amount)| {
                let part = self.devices.catalog.part_by_name(&resource);
                let gpus = part.map(|part| {
                    Request::per_pod(GPU_RESOURCE, Amount(amount.0.saturating_mul(part.0) / 1000), strict.clone())
                });
                Request::per_pod(resource, amount, gpus.map_or(strict.clone(), |it| Uncovered::CountsAs(it.into())))
            };
            let mut requests = Vec::from_iter(
                transform::apply(pod.requests(&field, &bounds, overhead)?, rules).into_iter().map(limit),
            );
            for source in
                claims.iter().filter(|it| matches!(it, Source::Template(_)) || count > 0 && shared.insert(*it))
            {
                requests.extend(self.devices.cost(source, &rules.device_class_mappings, &strict)?);
            }
            if let Some(Request { resource, .. }) =
                requests.iter().find(|it| it.total(count) > Some(Amount(MAX_MILLIS)))
            {
                return Err(format!(
                    "{field}: the pods together ask for more than 2^63 - 1 of {resource}; ask for less"
                ));
            }
            requests.push(Request::per_pod("pods", Amount::units(1), Uncovered::Free));
            priced.push(PodSet { count, requests, ..plain.clone() });
        }
        Ok(priced)
    }
}

/// `pods` says how many a set has, and for how many of them quota is still held.
pub fn admission(admission: &kueue::Admission, pods: impl Fn(&str) -> (u32, u32)) -> Admission {
    let assignment = |set: &kueue::PodSetAssignment| {
        let (asked, left) = pods(&set.name);
        let given = set.count.map_or(asked, i32::unsigned_abs);
        let usage = set.flavors.iter().filter_map(|(resource, flavor)| {
            let mut amount = saturating(set.resource_usage.get(resource)?.as_str()).ok()?;
            if left < given {
                amount.0 = (amount.0 * u128::from(left)).div_ceil(given.into());
            }
            Some((Slot { flavor: flavor.clone(), resource: resource.clone() }, amount))
        });
        Assignment { pod_set: set.name.clone(), count: given.min(left), usage: usage.collect() }
    };
    let pod_sets = admission.pod_set_assignments.iter().map(assignment).collect();
    Admission { cluster_queue: admission.cluster_queue.clone(), pod_sets }
}

fn set(spec: &kueue::PodSet, namespace: &str) -> Result<Set, String> {
    let field = format!("spec.podSets[{}].template", spec.name);
    let template =
        spec.pod_template().map_err(|error| format!("{field} is not a pod template: {:.200}", error.to_string()))?;
    let pod = template.spec.unwrap_or_default();
    let claims = pod.resource_claims.iter().flatten().filter_map(|claim| {
        let template =
            claim.resource_claim_template_name.as_ref().map(|name| Source::Template(Key::new(namespace, name)));
        template.or_else(|| Some(Source::Claim(Key::new(namespace, claim.resource_claim_name.as_ref()?))))
    });
    let plain = PodSet {
        name: spec.name.clone(),
        min_count: spec.min_count.map(i32::unsigned_abs),
        node_terms: node_terms(&pod),
        tolerations: pod.tolerations.iter().flatten().map(toleration).collect(),
        ..PodSet::default()
    };
    Ok(Set { plain, claims: claims.collect(), pod: Pod::new(&pod).map_err(|error| format!("{field}.spec.{error}"))? })
}

#[cfg(test)]
mod tests;
