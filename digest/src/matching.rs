//! Selectors, taints and tolerations.

use berth_planner::{Requirement, Taint, Test, Toleration};
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::LabelSelector};

/// An operator or bound that Kubernetes would refuse matches nothing.
pub fn requirement(key: &str, operator: &str, values: Option<&Vec<String>>) -> Requirement {
    let values = values.cloned().unwrap_or_default();
    let test = match (operator, values.first().and_then(|bound| bound.parse().ok())) {
        ("In", _) => Test::In(values),
        ("NotIn", _) => Test::NotIn(values),
        ("Exists", _) => Test::Exists,
        ("DoesNotExist", _) => Test::DoesNotExist,
        ("Gt", Some(bound)) => Test::GreaterThan(bound),
        ("Lt", Some(bound)) => Test::LessThan(bound),
        _ => Test::In(Vec::new()),
    };
    Requirement { key: key.to_owned(), test }
}

pub fn label_selector(selector: &LabelSelector) -> Vec<Requirement> {
    let expressions = selector.match_expressions.iter().flatten();
    let expressions = expressions.map(|each| requirement(&each.key, &each.operator, each.values.as_ref()));
    selector.match_labels.iter().flatten().map(equals).chain(expressions).collect()
}

pub fn equals((key, value): (&String, &String)) -> Requirement {
    Requirement { key: key.clone(), test: Test::In(vec![value.clone()]) }
}

pub fn toleration(toleration: &core::Toleration) -> Toleration {
    let given = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
    let any_value = toleration.operator.as_deref() == Some("Exists");
    Toleration {
        key: given(&toleration.key),
        value: (!any_value).then(|| toleration.value.clone().unwrap_or_default()),
        effect: given(&toleration.effect),
    }
}

/// Those that keep a pod away.
pub fn taints<'a>(taints: impl IntoIterator<Item = &'a core::Taint>) -> Vec<Taint> {
    let digest = |it: &core::Taint| Taint {
        key: it.key.clone(),
        value: it.value.clone().unwrap_or_default(),
        effect: it.effect.clone(),
    };
    taints.into_iter().filter(|taint| taint.effect != "PreferNoSchedule").map(digest).collect()
}
