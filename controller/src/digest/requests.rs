//! What one pod asks for, as kube-scheduler will count it.

use std::collections::BTreeMap;

use berth_api::quantity;
use berth_planner::{Amount, Resources};
use k8s_openapi::{
    api::core::v1::{Container, PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};

/// An error starts with the field's path within the pod's spec.
pub fn of_pod(spec: &PodSpec) -> Result<Resources, String> {
    let of = |list: &str, container: &Container| {
        requests(container.resources.as_ref(), &format!("{list}[{}].resources", container.name))
    };
    // Sidecars start in order among the init containers, and go on running.
    let (mut running, mut peak) = (Resources::new(), Resources::new());
    for container in spec.init_containers.iter().flatten() {
        let mut during = running.clone();
        add(&mut during, &of("initContainers", container)?);
        raise(&mut peak, &during);
        if container.restart_policy.as_deref() == Some("Always") {
            running = during;
        }
    }
    for container in &spec.containers {
        add(&mut running, &of("containers", container)?);
    }
    raise(&mut peak, &running);

    // The pod's own request replaces its containers'; its limit stands in only where they ask for nothing.
    let own = spec.resources.clone().unwrap_or_default();
    for (resource, limit) in amounts(own.limits.as_ref(), "resources.limits")? {
        peak.entry(resource).or_insert(limit);
    }
    peak.extend(amounts(own.requests.as_ref(), "resources.requests")?);
    add(&mut peak, &amounts(spec.overhead.as_ref(), "overhead")?);
    Ok(peak)
}

pub fn add(sum: &mut Resources, more: &Resources) {
    more.iter().for_each(|(resource, amount)| *sum.entry(resource.clone()).or_default() += *amount);
}

fn raise(peak: &mut Resources, other: &Resources) {
    for (resource, amount) in other {
        let known = peak.entry(resource.clone()).or_default();
        *known = (*known).max(*amount);
    }
}

/// A limit is a request too, unless one is given.
fn requests(resources: Option<&ResourceRequirements>, field: &str) -> Result<Resources, String> {
    let mut requests = amounts(resources.and_then(|all| all.limits.as_ref()), &format!("{field}.limits"))?;
    requests.extend(amounts(resources.and_then(|all| all.requests.as_ref()), &format!("{field}.requests"))?);
    Ok(requests)
}

fn amounts(list: Option<&BTreeMap<String, Quantity>>, field: &str) -> Result<Resources, String> {
    let amount = |(resource, Quantity(text)): (&String, &Quantity)| match quantity::parse(text) {
        Ok(millis) => Ok((resource.clone(), Amount(millis))),
        Err(error) => Err(format!("{field}[{resource}]: {text:.64} {error}")),
    };
    list.into_iter().flatten().map(amount).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn cpu(spec: Value) -> Result<u128, String> {
        of_pod(&serde_json::from_value(spec).unwrap()).map(|requests| requests["cpu"].0 / 1000)
    }

    fn limit(cpu: &str) -> Value {
        json!({ "name": "c", "resources": { "limits": { "cpu": cpu } } })
    }

    #[test]
    fn a_request_wins_over_its_limit() {
        let both = json!({ "name": "c", "resources": { "limits": { "cpu": "9" }, "requests": { "cpu": "1" } } });
        assert_eq!(cpu(json!({ "containers": [both, limit("2")], "overhead": { "cpu": "4" } })), Ok(7));
    }

    #[test]
    fn a_sidecar_counts_beside_what_starts_after_it() {
        let mut sidecar = limit("2");
        sidecar["restartPolicy"] = json!("Always");
        assert_eq!(cpu(json!({ "initContainers": [limit("6"), sidecar], "containers": [limit("1")] })), Ok(6));
        assert_eq!(cpu(json!({ "initContainers": [sidecar, limit("6")], "containers": [limit("1")] })), Ok(8));
        assert_eq!(cpu(json!({ "initContainers": [sidecar, limit("1")], "containers": [limit("7")] })), Ok(9));
    }

    #[test]
    fn the_pods_own_request_replaces_its_containers() {
        assert_eq!(cpu(json!({ "containers": [limit("1")], "resources": { "requests": { "cpu": "5" } } })), Ok(5));
        assert_eq!(cpu(json!({ "containers": [limit("1")], "resources": { "limits": { "cpu": "5" } } })), Ok(1));
    }

    #[test]
    fn a_request_too_large_to_hold_names_its_field() {
        let error = cpu(json!({ "containers": [limit("1e30")] })).unwrap_err();
        assert_eq!(error, "containers[c].resources.limits[cpu]: 1e30 is too large; the limit is 2^63 - 1");
    }
}
