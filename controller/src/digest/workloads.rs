//! Workloads.

use std::collections::BTreeSet;

use berth_api::{
    kueue::{self, conditions},
    quantity::MAX_MILLIS,
};
use berth_planner::{Admission, Amount, Assignment, Key, PodSet, Slot, State, Version, Workload};
use kube::ResourceExt;

use super::{Devices, claims::Source, node_terms, requests, saturating, toleration};

/// In Unix microseconds. Kubernetes' own timestamps cannot order what is made within one second.
pub const SUBMITTED_ANNOTATION: &str = "berth.dev/submitted";

/// A workload, with its claims still to be priced: their templates can change while it waits.
pub struct WorkloadDigest {
    workload: Workload,
    /// For each pod set of a pending workload.
    claims: Vec<Vec<Source>>,
}

impl WorkloadDigest {
    /// `None` for a workload that holds no quota and will want none.
    pub fn new(object: &kueue::Workload) -> Option<Self> {
        let status = object.status.clone().unwrap_or_default();
        let deleted = object.metadata.deletion_timestamp.is_some();
        if conditions::is_true(&status.conditions, conditions::FINISHED) || deleted && status.admission.is_none() {
            return None;
        }
        let namespace = object.namespace().unwrap_or_default();
        let pod_sets = || object.spec.pod_sets.iter().map(|spec| pod_set(spec, &namespace)).collect::<Result<_, _>>();
        let (state, claims) = match status.admission.as_ref().map(admission).ok_or_else(pod_sets) {
            Ok(admission) => (State::Admitted(admission), Vec::new()),
            Err(Ok((pod_sets, claims))) => (State::Pending(pod_sets), claims),
            Err(Err(why)) => (State::Invalid(why), Vec::new()),
        };
        let created = object.creation_timestamp().map_or(0, |time| time.0.as_second());
        let finer = object.annotations().get(SUBMITTED_ANNOTATION).and_then(|micros| micros.parse().ok());
        let workload = Workload {
            version: Version(object.resource_version().unwrap_or_default()),
            queue: object.spec.queue_name.clone(),
            priority: object.spec.priority.unwrap_or(0),
            submitted: (created, finer.unwrap_or(i64::MAX)),
            active: object.spec.active,
            state,
        };
        Some(Self { workload, claims })
    }

    pub fn has_claims(&self) -> bool {
        self.claims.iter().any(|claims| !claims.is_empty())
    }

    pub fn priced(&self, devices: &Devices) -> Workload {
        let mut workload = self.workload.clone();
        if let State::Pending(pod_sets) = &mut workload.state {
            let mut shared = BTreeSet::new();
            let priced = pod_sets.iter_mut().zip(&self.claims).try_for_each(|(pod_set, claims)| {
                claims.iter().try_for_each(|source| {
                    let copies = match source {
                        Source::Template(_) => pod_set.count,
                        Source::Claim(_) => u32::from(pod_set.count > 0 && shared.insert(source)),
                    };
                    devices.charge(pod_set, source, copies)
                })?;
                let amounts = pod_set.requests.iter().map(|(resource, amount)| (resource, *amount));
                let optional = pod_set.if_covered.iter().filter_map(|(resource, amount)| Some((resource, (*amount)?)));
                match amounts.chain(optional).find(|(_, amount)| amount.0 > MAX_MILLIS) {
                    Some((resource, _)) => Err(format!("the pods together ask for more than 2^63 - 1 of {resource}")),
                    None => Ok(()),
                }
            });
            if let Err(why) = priced {
                workload.state = State::Invalid(why);
            }
        }
        workload
    }
}

fn admission(admission: &kueue::Admission) -> Admission {
    let assignment = |set: &kueue::PodSetAssignment| {
        let usage = set.flavors.iter().filter_map(|(resource, flavor)| {
            let amount = saturating(set.resource_usage.get(resource)?.as_str()).ok()?;
            Some((Slot { flavor: flavor.clone(), resource: resource.clone() }, amount))
        });
        Assignment { pod_set: set.name.clone(), count: set.count.unwrap_or(0).unsigned_abs(), usage: usage.collect() }
    };
    Admission {
        cluster_queue: admission.cluster_queue.clone(),
        pod_sets: admission.pod_set_assignments.iter().map(assignment).collect(),
    }
}

fn pod_set(spec: &kueue::PodSet, namespace: &str) -> Result<(PodSet, Vec<Source>), String> {
    let field = format!("spec.podSets[{}].template", spec.name);
    let template =
        spec.pod_template().map_err(|error| format!("{field} is not a pod template: {:.200}", error.to_string()))?;
    let (pod, count) = (template.spec.unwrap_or_default(), spec.count.unsigned_abs());
    let each = requests::of_pod(&pod).map_err(|error| format!("{field}.spec.{error}"))?;
    let claims = pod.resource_claims.iter().flatten().filter_map(|claim| {
        let template =
            claim.resource_claim_template_name.as_ref().map(|name| Source::Template(Key::new(namespace, name)));
        template.or_else(|| Some(Source::Claim(Key::new(namespace, claim.resource_claim_name.as_ref()?))))
    });
    let pod_set = PodSet {
        name: spec.name.clone(),
        count,
        requests: each.into_iter().map(|(resource, amount)| (resource, amount.times(count))).collect(),
        if_covered: [("pods".to_owned(), Some(Amount::units(count.into())))].into(),
        node_terms: node_terms(&pod),
        tolerations: pod.tolerations.iter().flatten().map(toleration).collect(),
    };
    Ok((pod_set, claims.collect()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn digest(pod: Value, status: Value) -> Option<WorkloadDigest> {
        let spec = json!({ "podSets": [{ "count": 3, "template": { "spec": pod } }] });
        let object = json!({ "metadata": { "namespace": "team" }, "spec": spec, "status": status });
        WorkloadDigest::new(&from_value(object).unwrap())
    }

    /// The cost of three pods that each have a GPU limit, and a claim with this request.
    fn price(reference: &str, request: Value) -> Result<PodSet, String> {
        let mut devices = Devices::default();
        let spec = from_value(json!({ "devices": { "requests": [request] } })).unwrap();
        devices.set_template(Key::new("team", "c"), Some(&spec));
        devices.set_claim(Key::new("team", "c"), Some(&spec));
        for (name, pool, gpus) in [("a", "big", 0..5), ("b", "big", 4..8), ("c", "small", 0..6)] {
            let parts = Vec::from_iter(
                gpus.flat_map(|gpu| ["", "-shared"].map(|part| json!({ "name": format!("gpu-{gpu}{part}") }))),
            );
            let spec = json!({ "driver": "gpu.nvidia.com", "pool": { "name": pool }, "devices": parts });
            devices.set_slice(name.into(), Some(&from_value(json!({ "spec": spec })).unwrap()));
        }
        let containers = json!([{ "resources": { "limits": { "nvidia.com/gpu": 1 } } }]);
        let pod = json!({ "containers": containers, "resourceClaims": [{ reference: "c" }] });
        match digest(pod, Value::Null).unwrap().priced(&devices).state {
            State::Pending(mut pod_sets) => Ok(pod_sets.remove(0)),
            other => Err(format!("{other:?}")),
        }
    }

    const TEMPLATE: &str = "resourceClaimTemplateName";

    #[test]
    fn limits_and_claims_share_one_gpu_quota() {
        let gpus = |reference, request| price(reference, request).unwrap().requests["nvidia.com/gpu"].0 / 1000 - 3;
        let count = |count: u8| json!({ "deviceClassName": "gpu.nvidia.com", "count": count });
        assert_eq!(gpus(TEMPLATE, json!({ "exactly": count(2) })), 6);
        assert_eq!(gpus("resourceClaimName", json!({ "exactly": count(2) })), 2);
        assert_eq!(gpus(TEMPLATE, json!({ "firstAvailable": [count(1), count(4), count(2)] })), 12);
        assert_eq!(
            gpus(TEMPLATE, json!({ "exactly": { "deviceClassName": "gpu.nvidia.com", "allocationMode": "All" } })),
            24
        );
        assert_eq!(
            gpus(TEMPLATE, json!({ "exactly": { "deviceClassName": "gpu.nvidia.com", "adminAccess": true } })),
            0
        );
    }

    #[test]
    fn other_classes_count_under_their_own_names_where_covered() {
        let nics =
            |mode| price(TEMPLATE, json!({ "exactly": { "deviceClassName": "nic", "allocationMode": mode } })).unwrap();
        assert_eq!(nics("ExactCount").if_covered["nic"], Some(Amount::units(3)));
        assert_eq!(nics("All").if_covered["nic"], None);
    }

    #[test]
    fn a_total_too_large_to_hold_is_never_admitted() {
        let error = price(TEMPLATE, json!({ "exactly": { "deviceClassName": "gpu.nvidia.com", "count": i64::MAX } }));
        assert!(error.unwrap_err().contains("more than 2^63 - 1 of nvidia.com/gpu"));
    }

    #[test]
    fn a_broken_template_does_not_hide_the_quota_held() {
        let state = |status| digest(json!({ "containers": 7 }), status).map(|it| it.priced(&Devices::default()).state);
        assert!(
            matches!(state(Value::Null), Some(State::Invalid(why)) if why.starts_with("spec.podSets[main].template"))
        );
        let assignment = json!({ "flavors": { "cpu": "a" }, "resourceUsage": { "cpu": 3 } });
        let admitted = json!({ "admission": { "clusterQueue": "cq", "podSetAssignments": [assignment] } });
        assert!(
            matches!(state(admitted), Some(State::Admitted(it)) if it.usage().all(|(_, n)| n.0 == 3000) && it.usage().count() == 1)
        );
    }
}
