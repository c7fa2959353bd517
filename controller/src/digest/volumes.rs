//! Which nodes can reach the volumes that claims are bound to.

use std::collections::BTreeMap;

use berth_planner::{Key, Requirement, Terms, Test};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PodSpec};
use kube::ResourceExt;

use super::nodes::selector_terms;

/// Older volumes say where they are by these. Several values are joined by `__`.
const PLACE_LABELS: [&str; 2] = ["topology.kubernetes.io/zone", "topology.kubernetes.io/region"];

#[derive(Default)]
pub struct Volumes {
    bound: BTreeMap<Key, String>,
    places: BTreeMap<String, Vec<Terms>>,
}

pub fn claims_of(namespace: &str, pod: &PodSpec) -> Vec<Key> {
    let claims = pod.volumes.iter().flatten().filter_map(|it| it.persistent_volume_claim.as_ref());
    claims.map(|it| Key::new(namespace, &it.claim_name)).collect()
}

impl Volumes {
    /// Like the other setter, returns whether anything changed.
    pub fn set_claim(&mut self, key: Key, claim: Option<PersistentVolumeClaim>) -> bool {
        let new = claim.and_then(|it| it.spec?.volume_name);
        let has_changed = self.bound.remove(&key) != new;
        self.bound.extend(new.map(|it| (key, it)));
        has_changed
    }

    pub fn set_volume(&mut self, name: String, volume: Option<PersistentVolume>) -> bool {
        let places = |volume: PersistentVolume| {
            let by_label = PLACE_LABELS.iter().filter_map(|key| {
                let values = volume.labels().get(*key)?.split("__").map(Into::into).collect();
                Some(
                    [Test::In(values), Test::DoesNotExist]
                        .map(|test| vec![Requirement { key: (*key).into(), test }])
                        .into(),
                )
            });
            let affinity = volume.spec.as_ref().and_then(|it| it.node_affinity.as_ref()?.required.as_ref());
            Vec::from_iter(by_label.chain(affinity.map(selector_terms)))
        };
        let new = volume.map(places).filter(|it| !it.is_empty());
        let has_changed = self.places.remove(&name) != new;
        self.places.extend(new.map(|it| (name, it)));
        has_changed
    }

    pub fn terms<'a>(&'a self, claims: &'a [Key]) -> impl Iterator<Item = Terms> {
        claims.iter().filter_map(|it| self.places.get(self.bound.get(it)?)).flatten().cloned()
    }
}
