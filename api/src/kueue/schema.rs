//! Schemas of the built-in types that the queue kinds embed.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// The pattern of an object's name.
pub(super) const NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

pub(super) const LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
pub(super) const LABEL_KEY: &str = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?$";

/// To the second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timestamp(pub Time);

impl Default for Timestamp {
    fn default() -> Self {
        Self(Time(Default::default()))
    }
}

impl JsonSchema for Timestamp {
    fn schema_name() -> Cow<'static, str> {
        "Timestamp".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "format": "date-time" })
    }
}

/// Makes a list one that is merged by its items' names.
pub(super) fn by_name(schema: &mut Schema) {
    schema.insert("x-kubernetes-list-type".into(), json!("map"));
    schema.insert("x-kubernetes-list-map-keys".into(), json!(["name"]));
}

/// An object that is stored whole and not interpreted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Opaque(pub Map<String, Value>);

impl JsonSchema for Opaque {
    fn schema_name() -> Cow<'static, str> {
        "Opaque".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
    }
}

fn text() -> Value {
    json!({ "type": "string" })
}

fn one_of(values: &[&str]) -> Value {
    json!({ "type": "string", "enum": values })
}

fn timestamp() -> Value {
    json!({ "type": "string", "format": "date-time" })
}

fn list(most: usize, required: &[&str], properties: Value) -> Schema {
    json_schema!({
        "type": "array",
        "maxItems": most,
        "items": { "type": "object", "required": required, "properties": properties },
    })
}

pub(super) fn conditions(_: &mut SchemaGenerator) -> Schema {
    let properties = json!({
        "type": { "type": "string", "maxLength": 316 },
        "status": one_of(&["True", "False", "Unknown"]),
        "reason": text(),
        "message": text(),
        "lastTransitionTime": timestamp(),
        "observedGeneration": { "type": "integer", "format": "int64" },
    });
    let mut schema = list(16, &["type", "status", "reason", "message", "lastTransitionTime"], properties);
    schema.insert("x-kubernetes-list-type".into(), json!("map"));
    schema.insert("x-kubernetes-list-map-keys".into(), json!(["type"]));
    schema
}

pub(super) fn label_selector(_: &mut SchemaGenerator) -> Schema {
    let expression = json!({
        "key": text(),
        "operator": one_of(&["In", "NotIn", "Exists", "DoesNotExist"]),
        "values": { "type": "array", "items": text() },
    });
    json_schema!({
        "type": "object",
        "x-kubernetes-map-type": "atomic",
        "properties": {
            "matchLabels": { "type": "object", "additionalProperties": text() },
            "matchExpressions": list(64, &["key", "operator"], expression),
        },
    })
}

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

pub(super) fn taints(_: &mut SchemaGenerator) -> Schema {
    let properties = json!({ "key": text(), "value": text(), "effect": one_of(&EFFECTS), "timeAdded": timestamp() });
    list(8, &["key", "effect"], properties)
}

pub(super) fn tolerations(_: &mut SchemaGenerator) -> Schema {
    let properties = json!({
        "key": text(),
        "operator": one_of(&["Equal", "Exists"]),
        "value": text(),
        "effect": one_of(&EFFECTS),
        "tolerationSeconds": { "type": "integer", "format": "int64" },
    });
    list(8, &[], properties)
}
