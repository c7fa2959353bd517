//! Turns Kubernetes objects into the little that the planner needs to know of them.

mod catalog;
mod claims;
mod devices;
mod machines;
mod nodes;
mod pods;
mod queues;
mod requests;
mod tpus;
mod transform;
mod volumes;
mod wants;
mod workloads;

use berth_api::quantity;
use berth_planner::{Amount, Requirement, Test, Toleration};
pub use claims::Devices;
pub use devices::{amount, id as device_id};
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::LabelSelector};
pub use machines::Machines;
pub use nodes::{allocatable, named_node, node_terms, taints};
pub use pods::{company, ports};
pub use queues::{SPENT_ANNOTATION, cluster_queue, cohort, flavor, local_queue, patience, spent, spent_text};
pub use requests::{Bounds, of_pod as requests_of};
pub use tpus::{shared_slice as shared_tpu_slice, slice_of as tpu_slice};
pub use volumes::{Volumes, claims_of as volume_claims};
pub use workloads::{Prices, Sets, admission};

/// For what is given, not asked for: an amount too large to hold is as good as the largest.
fn saturating(text: &str) -> Result<Amount, quantity::Error> {
    match quantity::parse(text) {
        Err(quantity::Error::TooLarge) => Ok(Amount(quantity::MAX_MILLIS)),
        millis => millis.map(Amount),
    }
}

/// An operator or bound that Kubernetes would refuse matches nothing.
fn requirement(key: &str, operator: &str, values: Option<&Vec<String>>) -> Requirement {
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

fn label_selector(selector: &LabelSelector) -> Vec<Requirement> {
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
