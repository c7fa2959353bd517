//! The older version of the API, as a list of its differences. Its schemas and its conversion both follow from that list.

use serde_json::{Map, Value, json};

use super::{GROUP, crds::field};

/// A kind, where a field is in v1beta1, and where it is in v1beta2.
const MOVED: [(&str, &str, &str); 5] = [
    ("ClusterQueue", "spec.cohort", "spec.cohortName"),
    ("LocalQueue", "status.flavorUsage", "status.flavorsUsage"),
    ("Workload", "status.accumulatedPastExexcutionTimeSeconds", "status.accumulatedPastExecutionTimeSeconds"),
    ("MultiKueueCluster", "spec.kubeConfig", "spec.clusterSource.kubeConfig"),
    ("MultiKueueCluster", "spec.clusterProfileRef", "spec.clusterSource.clusterProfileRef"),
];
/// The older words for `MayStopSearch`.
const STOPS: [(&str, &str); 2] = [("whenCanBorrow", "Borrow"), ("whenCanPreempt", "Preempt")];
/// The sources of a priority in v1beta1, with their groups and kinds.
const SOURCES: [(&str, &str, &str); 2] = [
    ("kueue.x-k8s.io/workloadpriorityclass", GROUP, "WorkloadPriorityClass"),
    ("scheduling.k8s.io/priorityclass", "scheduling.k8s.io", "PriorityClass"),
];

pub(super) fn differs(kind: &str) -> bool {
    MOVED.iter().any(|it| it.0 == kind)
}

/// Of a CRD, from the stored one.
pub(super) fn version(kind: &str, stored: &Value) -> Value {
    let moved = || MOVED.iter().filter(|it| it.0 == kind);
    let mut version = stored.clone();
    (version["name"], version["storage"], version["deprecated"]) = (json!("v1beta1"), json!(false), json!(true));
    version.as_object_mut().map(|all| all.remove("selectableFields"));
    for column in version["additionalPrinterColumns"].as_array_mut().into_iter().flatten() {
        if let Some((_, old, _)) = moved().find(|it| column["jsonPath"] == format!(".{}", it.2)) {
            column["jsonPath"] = json!(format!(".{old}"));
        }
    }
    let schema = &mut version["schema"]["openAPIV3Schema"];
    let cut = |schema: &mut Value, path: &str| {
        let (parent, name) = path.rsplit_once('.').unwrap_or_default();
        field(schema, parent)["properties"].as_object_mut().and_then(|all| all.remove(name))
    };
    for (_, old, new) in moved() {
        *field(schema, old) = cut(schema, new).unwrap_or_default();
    }
    let text = json!({ "type": "string" });
    match kind {
        "ClusterQueue" => {
            *field(schema, "spec.admissionChecks") = json!({ "type": "array", "items": text });
            for (name, word) in STOPS {
                field(schema, "spec.flavorFungibility")["properties"][name]["enum"] =
                    json!(["MayStopSearch", "TryNextFlavor", word]);
            }
            for rule in field(schema, "spec")["x-kubernetes-validations"].as_array_mut().into_iter().flatten() {
                rule["rule"] = rule["rule"].as_str().map(|it| it.replace("cohortName", "cohort")).into();
            }
        }
        "Workload" => {
            cut(schema, "spec.priorityClassRef");
            *field(schema, "spec.priorityClassName") = text;
            *field(schema, "spec.priorityClassSource") =
                json!({ "type": "string", "enum": [SOURCES[0].0, SOURCES[1].0, ""] });
            for path in ["", "spec"] {
                let rules = field(schema, path)["x-kubernetes-validations"].as_array_mut();
                rules.into_iter().for_each(|all| all.retain(|it| !it["rule"].to_string().contains("priorityClassRef")));
            }
        }
        "MultiKueueCluster" => {
            cut(schema, "spec.clusterSource");
            field(schema, "spec")["required"] = json!([]);
        }
        // Kueue takes this, and has never acted on it.
        "AdmissionCheck" => *field(schema, "spec.retryDelayMinutes") = json!({ "type": "integer" }),
        _ => {}
    }
    version
}

/// `version` has its group in front. What is not as it should be is passed on, for the API server to judge.
pub fn convert(object: &mut Value, version: &str) {
    if !object.is_object() || object["apiVersion"] == version {
        return;
    }
    let (kind, is_up) = (object["kind"].as_str().unwrap_or_default().to_owned(), version.ends_with("v1beta2"));
    object["apiVersion"] = version.into();
    for (_, old, new) in MOVED.iter().filter(|it| it.0 == kind) {
        let (from, to) = if is_up { (old, new) } else { (new, old) };
        let value = take(object, from);
        put(object, to, value);
    }
    match (&*kind, is_up) {
        ("ClusterQueue", true) => {
            let names = take(object, "spec.admissionChecks")
                .and_then(|it| it.as_array().filter(|all| !all.is_empty()).cloned());
            let rules = names.map(|all| all.into_iter().map(|name| json!({ "name": name })).collect());
            put(object, "spec.admissionChecksStrategy.admissionChecks", rules);
            for (name, word) in STOPS {
                let value = object.pointer_mut(&format!("/spec/flavorFungibility/{name}"));
                value.filter(|it| *it == word).into_iter().for_each(|it| *it = json!("MayStopSearch"));
            }
        }
        ("Workload", true) => {
            let (name, source) = (take(object, "spec.priorityClassName"), take(object, "spec.priorityClassSource"));
            let source = SOURCES.iter().find(|it| source.as_ref().is_some_and(|source| source == it.0));
            let reference =
                name.zip(source).map(|(name, (_, group, kind))| json!({ "group": group, "kind": kind, "name": name }));
            put(object, "spec.priorityClassRef", reference);
        }
        ("Workload", false) => {
            let reference = take(object, "spec.priorityClassRef").unwrap_or_default();
            put(object, "spec.priorityClassName", reference.get("name").cloned());
            put(
                object,
                "spec.priorityClassSource",
                SOURCES.iter().find(|it| reference["kind"] == it.2).map(|it| json!(it.0)),
            );
        }
        ("MultiKueueCluster", false) => drop(take(object, "spec.clusterSource")),
        _ => {}
    }
    let sets = object.pointer_mut("/status/admission/podSetAssignments").and_then(Value::as_array_mut);
    for places in sets.into_iter().flatten().filter_map(|set| set.get_mut("topologyAssignment")?.as_object_mut()) {
        if is_up { slice(places) } else { unslice(places) }
    }
}

fn take(object: &mut Value, path: &str) -> Option<Value> {
    let (parent, name) = path.rsplit_once('.')?;
    parent.split('.').try_fold(object, |it, step| it.get_mut(step))?.as_object_mut()?.remove(name)
}

fn put<'a>(object: &'a mut Value, path: &str, value: Option<Value>) -> Option<()> {
    let step = |it: &'a mut Value, step| Some(it.as_object_mut()?.entry(step).or_insert(json!({})));
    let value = value?;
    path.split('.').try_fold(object, step).map(|place| *place = value)
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// v1beta1 lists a topology's domains one by one. v1beta2 lists slices of them, by level.
pub(super) fn slice(places: &mut Map<String, Value>) {
    let Some(domains) = places.remove("domains") else { return };
    let column = |pick: &dyn Fn(&Value) -> &Value| Value::from_iter(each(&domains).map(pick).cloned());
    let levels = places.get("levels").map_or(0, |levels| each(levels).count());
    let values = Value::from_iter(
        (0..levels).map(|level| json!({ "individual": { "roots": column(&|it| &it["values"][level]) } })),
    );
    let (count, pods) = (each(&domains).count(), json!({ "individual": column(&|it| &it["count"]) }));
    let slice = (count > 0).then(|| json!({ "domainCount": count, "valuesPerLevel": values, "podCounts": pods }));
    places.insert("slices".into(), slice.into_iter().collect());
}

pub(super) fn unslice(places: &mut Map<String, Value>) {
    let Some(slices) = places.remove("slices") else { return };
    let domains = each(&slices).flat_map(|slice| {
        // A count that no list bears out is not believed.
        let listed = each(&slice["valuesPerLevel"]).map(|it| each(&it["individual"]["roots"]).count()).max();
        (0..listed.unwrap_or(0).max(1)).map(move |index| {
            let value = |level: &Value| {
                let it = &level["individual"];
                let parts = [&it["prefix"], &it["roots"][index], &it["suffix"], &level["universal"]];
                String::from_iter(parts.into_iter().filter_map(Value::as_str))
            };
            let count = slice["podCounts"].get("universal").unwrap_or(&slice["podCounts"]["individual"][index]);
            json!({ "values": Value::from_iter(each(&slice["valuesPerLevel"]).map(value)), "count": count })
        })
    });
    places.insert("domains".into(), domains.collect());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converted(mut object: Value, version: &str) -> Value {
        convert(&mut object, &format!("{GROUP}/{version}"));
        object.as_object_mut().map(|all| all.remove("apiVersion"));
        object
    }

    #[test]
    fn a_cluster_queues_older_words_are_understood() {
        let spec =
            json!({ "cohort": "c", "admissionChecks": ["a"], "flavorFungibility": { "whenCanPreempt": "Preempt" } });
        let expected = json!({
            "cohortName": "c",
            "admissionChecksStrategy": { "admissionChecks": [{ "name": "a" }] },
            "flavorFungibility": { "whenCanPreempt": "MayStopSearch" },
        });
        assert_eq!(converted(json!({ "kind": "ClusterQueue", "spec": spec }), "v1beta2")["spec"], expected);
    }

    #[test]
    fn a_workload_goes_there_and_back() {
        let with = |spec, seconds, places| {
            let admission = json!({ "podSetAssignments": [{ "topologyAssignment": places }] });
            json!({ "kind": "Workload", "spec": spec, "status": { String::from(seconds): 7, "admission": admission } })
        };
        let values = json!([{ "universal": "r" }, { "individual": { "prefix": "n-", "roots": ["1", "2"] } }]);
        let new = with(
            json!({ "priorityClassRef": { "group": "scheduling.k8s.io", "kind": "PriorityClass", "name": "p" } }),
            "accumulatedPastExecutionTimeSeconds",
            json!({ "levels": ["a", "b"], "slices": [{ "domainCount": 2, "valuesPerLevel": values, "podCounts": { "universal": 4 } }] }),
        );
        let old = with(
            json!({ "priorityClassName": "p", "priorityClassSource": "scheduling.k8s.io/priorityclass" }),
            "accumulatedPastExexcutionTimeSeconds",
            json!({ "levels": ["a", "b"], "domains": [{ "values": ["r", "n-1"], "count": 4 }, { "values": ["r", "n-2"], "count": 4 }] }),
        );
        assert_eq!(converted(new.clone(), "v1beta1"), old);
        assert_eq!(converted(old.clone(), "v1beta2")["spec"], new["spec"]);
        assert_eq!(converted(converted(old.clone(), "v1beta2"), "v1beta1"), old);
    }

    #[test]
    fn what_is_malformed_is_passed_on() {
        let object = json!({ "kind": "MultiKueueCluster", "spec": { "kubeConfig": {}, "clusterSource": 7 } });
        assert_eq!(converted(object, "v1beta2")["spec"], json!({ "clusterSource": 7 }));
        assert_eq!(converted(json!([]), "v1beta2"), json!([]));
    }
}
