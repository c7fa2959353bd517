//! What a pod set asks of the topology, and the domains that it is given. The Workload stores both whole.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::{Opaque, v1beta1};

const REQUIRED: &str = "kueue.x-k8s.io/podset-required-topology";
const PREFERRED: &str = "kueue.x-k8s.io/podset-preferred-topology";
const UNCONSTRAINED: &str = "kueue.x-k8s.io/podset-unconstrained-topology";
const SLICE_LEVEL: &str = "kueue.x-k8s.io/podset-slice-required-topology";
const SLICE_SIZE: &str = "kueue.x-k8s.io/podset-slice-size";
const LAYERS: &str = "kueue.x-k8s.io/podset-slice-required-topology-constraints";
const GROUP: &str = "kueue.x-k8s.io/podset-group-name";
pub const TOPOLOGY_ANNOTATIONS: [&str; 7] =
    [REQUIRED, PREFERRED, UNCONSTRAINED, SLICE_LEVEL, SLICE_SIZE, LAYERS, GROUP];
const MAX_LAYERS: usize = 3;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TopologyRequest {
    pub required: Option<String>,
    pub preferred: Option<String>,
    pub unconstrained: Option<bool>,
    pub pod_set_group_name: Option<String>,
    pub pod_set_slice_required_topology: Option<String>,
    pub pod_set_slice_size: Option<u32>,
    pub podset_slice_required_topology_constraints: Option<Vec<Layer>>,
    #[serde(flatten)]
    pub ranks: Ranks,
}

/// The labels that number a set's pods: within their group, and among so many groups.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ranks {
    pub pod_index_label: Option<String>,
    pub sub_group_index_label: Option<String>,
    pub sub_group_count: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layer {
    pub topology: String,
    pub size: u32,
}

impl TopologyRequest {
    /// From a pod template's annotations.
    pub fn annotated(all: &BTreeMap<String, String>) -> Result<Self, String> {
        fn parsed<T>(
            text: Option<&String>,
            key: &str,
            fix: &str,
            parse: fn(&str) -> Option<T>,
        ) -> Result<Option<T>, String> {
            text.map(|it| parse(it).ok_or_else(|| format!("the annotation {key} is {it:.64?}; write {fix}")))
                .transpose()
        }
        let example = r#"a list like [{"topology": "berth.dev/rack", "size": 4}]"#;
        let request = Self {
            required: all.get(REQUIRED).cloned(),
            preferred: all.get(PREFERRED).cloned(),
            unconstrained: parsed(all.get(UNCONSTRAINED), UNCONSTRAINED, "true or false", |it| {
                it.to_lowercase().parse().ok()
            })?,
            pod_set_group_name: all.get(GROUP).cloned(),
            pod_set_slice_required_topology: all.get(SLICE_LEVEL).cloned(),
            pod_set_slice_size: parsed(all.get(SLICE_SIZE), SLICE_SIZE, "a whole number", |it| it.parse().ok())?,
            podset_slice_required_topology_constraints: parsed(all.get(LAYERS), LAYERS, example, |it| {
                serde_json::from_str(it).ok()
            })?,
            ranks: Ranks::default(),
        };
        request.layers().map(|_| request)
    }

    pub fn stored(request: Option<&Opaque>) -> Result<Self, String> {
        request.map_or(Ok(Self::default()), |it| crate::report::decode(&json!(it)))
    }

    /// `None` if it says nothing.
    pub fn store(&self) -> Option<Opaque> {
        json!(self).as_object().filter(|it| !it.is_empty()).cloned().map(Opaque)
    }

    /// Its slices, the widest first, if it makes sense as a whole.
    pub fn layers(&self) -> Result<Vec<Layer>, String> {
        let levels = [&self.required, &self.preferred].into_iter().flatten().count();
        let single = (&self.pod_set_slice_required_topology, self.pod_set_slice_size);
        let layers = match (single, &self.podset_slice_required_topology_constraints) {
            ((None, None), all) => all.clone().unwrap_or_default(),
            ((Some(topology), Some(size)), None) => vec![Layer { topology: topology.clone(), size }],
            _ => return Err(format!("give {SLICE_LEVEL} with {SLICE_SIZE}, or else {LAYERS}")),
        };
        let nests = |(at, it): (usize, &Layer)| {
            it.size > 0 && layers[..at].iter().all(|outer| outer.size % it.size == 0 && outer.topology != it.topology)
        };
        if levels + usize::from(self.unconstrained.is_some()) > 1 {
            Err(format!("give only one of {REQUIRED}, {PREFERRED} and {UNCONSTRAINED}"))
        } else if self.pod_set_group_name.is_some() && (levels == 0 || !layers.is_empty()) {
            Err(format!("{GROUP} needs a required or preferred topology, and no slices"))
        } else if layers.len() > MAX_LAYERS || !layers.iter().enumerate().all(nests) {
            Err(format!(
                "give up to {MAX_LAYERS} slices, each of its own level, and of a size above 0 that divides the one before"
            ))
        } else {
            Ok(layers)
        }
    }
}

/// A `topologyAssignment`: for each run of pods, in the order of their ranks, its value at each level and its length.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Domains {
    pub levels: Vec<String>,
    pub domains: Vec<Domain>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Domain {
    pub values: Vec<String>,
    pub count: u32,
}

impl Domains {
    /// With the value of one level for each pod.
    pub fn of(level: &str, pods: &[&str]) -> Self {
        let run = |it: &[&str]| Domain { values: vec![it[0].into()], count: it.len().try_into().unwrap_or(u32::MAX) };
        Self { levels: vec![level.into()], domains: pods.chunk_by(|one, other| one == other).map(run).collect() }
    }

    /// One that cannot be read has none.
    pub fn stored(assignment: &Opaque) -> Self {
        let mut fields = assignment.0.clone();
        v1beta1::unslice(&mut fields);
        serde_json::from_value(Value::Object(fields)).unwrap_or_default()
    }

    pub fn store(&self) -> Opaque {
        let mut fields = json!(self).as_object().cloned().unwrap_or_default();
        v1beta1::slice(&mut fields);
        Opaque(fields)
    }

    /// The values of each pod.
    pub fn pods(&self) -> impl Iterator<Item = &[String]> {
        self.domains.iter().flat_map(|it| std::iter::repeat_n(&it.values[..], it.count as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn annotations_that_make_no_sense_together_are_refused_with_the_fix() {
        let read = |all: &[(&str, &str)]| {
            TopologyRequest::annotated(&all.iter().map(|it| (it.0.into(), it.1.into())).collect())
        };
        let two = |inner| format!(r#"[{{"topology": "a", "size": 4}}, {{"topology": "b", "size": {inner}}}]"#);
        assert_eq!(read(&[(REQUIRED, "z"), (LAYERS, &two(2))]).unwrap().layers().unwrap().len(), 2);
        for (all, words) in [
            (&[(REQUIRED, "a"), (PREFERRED, "a")][..], "only one of"),
            (&[(SLICE_LEVEL, "a")], "with kueue.x-k8s.io/podset-slice-size"),
            (&[(SLICE_LEVEL, "a"), (SLICE_SIZE, "0")], "above 0"),
            (&[(SLICE_LEVEL, "a"), (SLICE_SIZE, "-1")], "a whole number"),
            (&[(LAYERS, &two(3))], "divides"),
            (&[(LAYERS, "rack")], "a list like"),
            (&[(GROUP, "g")], "needs a required or preferred"),
            (&[(UNCONSTRAINED, "yes")], "true or false"),
        ] {
            let error = read(all).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn an_assignment_keeps_the_order_of_its_pods() {
        let stored = Domains::of("host", &["b", "b", "a", "b"]).store();
        assert_eq!(stored.0["slices"][0]["podCounts"]["individual"], json!([2, 1, 1]));
        assert_eq!(Vec::from_iter(Domains::stored(&stored).pods().map(|it| it.concat())), ["b", "b", "a", "b"]);
    }
}
