//! Flavors and queues.

use std::collections::BTreeSet;

use berth_api::kueue::{self, QueueingStrategy, StopPolicy};
use berth_planner::{ClusterQueue, Flavor, LocalQueue, ResourceGroup, Resources};

use super::{equals, requirement, saturating, toleration};

pub fn flavor(spec: &kueue::ResourceFlavorSpec) -> Flavor {
    Flavor {
        node_labels: spec.node_labels.clone(),
        taints: super::taints(&spec.node_taints),
        tolerations: spec.tolerations.iter().map(toleration).collect(),
    }
}

pub fn local_queue(spec: &kueue::LocalQueueSpec) -> LocalQueue {
    LocalQueue { cluster_queue: spec.cluster_queue.clone(), stopped: spec.stop_policy != StopPolicy::None }
}

pub fn cluster_queue(spec: &kueue::ClusterQueueSpec) -> ClusterQueue {
    let namespaces = spec.namespace_selector.as_ref().map(|selector| {
        let expressions = selector.match_expressions.iter().flatten();
        let expressions = expressions.map(|each| requirement(&each.key, &each.operator, each.values.as_ref()));
        selector.match_labels.iter().flatten().map(equals).chain(expressions).collect()
    });
    let groups = groups(&spec.resource_groups);
    let unchecked = "spec.admissionChecksStrategy is set, but Berth runs no admission checks; remove it";
    ClusterQueue {
        strict: spec.queueing_strategy == QueueingStrategy::StrictFifo,
        namespaces,
        stopped: spec.stop_policy != StopPolicy::None,
        fault: groups.clone().err().or_else(|| spec.admission_checks_strategy.as_ref().map(|_| unchecked.into())),
        groups: groups.unwrap_or_default(),
    }
}

fn groups(specs: &[kueue::ResourceGroup]) -> Result<Vec<ResourceGroup>, String> {
    let (mut groups, mut resources, mut flavors) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for (index, spec) in specs.iter().enumerate() {
        let field = format!("spec.resourceGroups[{index}]");
        if let Some(resource) = spec.covered_resources.iter().find(|resource| !resources.insert(*resource)) {
            return Err(format!("{field}.coveredResources: {resource} is covered twice; list it once, in one group"));
        }
        let mut group = ResourceGroup { resources: spec.covered_resources.clone(), flavors: Vec::new() };
        for (index, flavor) in spec.flavors.iter().enumerate() {
            let field = format!("{field}.flavors[{index}]");
            if !flavors.insert(&flavor.name) {
                return Err(format!("{field}.name: {} is in two groups; merge them", flavor.name));
            }
            group.flavors.push((flavor.name.clone(), quotas(flavor, &spec.covered_resources, &field)?));
        }
        groups.push(group);
    }
    Ok(groups)
}

fn quotas(flavor: &kueue::FlavorQuotas, covered: &[String], field: &str) -> Result<Resources, String> {
    let mut quotas = Resources::new();
    for (index, kueue::ResourceQuota { name, nominal_quota, .. }) in flavor.resources.iter().enumerate() {
        if !covered.contains(name) {
            return Err(format!("{field}.resources[{index}].name: add {name} to coveredResources, or remove it here"));
        }
        let text = nominal_quota.as_str();
        let quota =
            saturating(text).map_err(|error| format!("{field}.resources[{index}].nominalQuota: {text:?} {error}"))?;
        quotas.insert(name.clone(), quota);
    }
    match covered.iter().find(|resource| !quotas.contains_key(*resource)) {
        Some(resource) => Err(format!("{field}.resources: add a nominalQuota for {resource}, which the group covers")),
        None => Ok(quotas),
    }
}

#[cfg(test)]
mod tests {
    use berth_api::quantity::MAX_MILLIS;
    use serde_json::{Value, json};

    use super::*;

    fn group(covered: &[&str], flavor: &str, resource: &str, quota: &str) -> Value {
        let resources = json!([{ "name": resource, "nominalQuota": quota }]);
        json!({ "coveredResources": covered, "flavors": [{ "name": flavor, "resources": resources }] })
    }

    fn digest(groups: &[Value]) -> ClusterQueue {
        cluster_queue(&serde_json::from_value(json!({ "resourceGroups": groups })).unwrap())
    }

    #[test]
    fn a_huge_quota_saturates_and_no_selector_admits_nobody() {
        let queue = digest(&[group(&["cpu"], "a", "cpu", "1e99")]);
        assert_eq!((queue.groups[0].flavors[0].1["cpu"].0, queue.fault, queue.namespaces), (MAX_MILLIS, None, None));
    }

    #[test]
    fn each_inconsistency_names_its_field() {
        let cpu = || group(&["cpu"], "a", "cpu", "1");
        for (groups, expected) in [
            (vec![cpu(), group(&["cpu"], "b", "cpu", "1")], "[1].coveredResources: cpu is covered twice"),
            (vec![cpu(), group(&["pods"], "a", "pods", "1")], "[1].flavors[0].name: a is in two groups"),
            (vec![group(&["cpu"], "a", "pods", "1")], "[0].flavors[0].resources[0].name: add pods"),
            (vec![group(&["cpu", "pods"], "a", "cpu", "1")], "[0].flavors[0].resources: add a nominalQuota for pods"),
            (vec![group(&["cpu"], "a", "cpu", "-1")], "[0].flavors[0].resources[0].nominalQuota: \"-1\" is negative"),
        ] {
            let fault = digest(&groups).fault.unwrap();
            assert!(fault.starts_with(&format!("spec.resourceGroups{expected}")), "{fault}");
        }
    }
}
