//! The page of the chart's values: their order, defaults and comments from values.yaml, and their types from the schema.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// A key of values.yaml, with the comment above it.
struct Key<'a> {
    path: Vec<&'a str>,
    comment: Vec<&'a str>,
}

pub fn page(values: &str, schema: &str) -> Result<String> {
    let (defaults, schema): (Value, Value) = (serde_saphyr::from_str(values)?, serde_json::from_str(schema)?);
    let mut page = String::from("# The chart's values\n\nAn unknown or mistyped value fails the install.\n");
    for section in keys(values).chunk_by(|a, b| a.path[0] == b.path[0]) {
        let (mut opening, mut rows, mut examples) = (String::new(), String::new(), String::new());
        for Key { path, comment } in section {
            let name = path.join(".");
            let default = path.iter().fold(&defaults, |it, key| &it[key]);
            let Some(rule) = path.iter().try_fold(&schema, |it, key| it.get("properties")?.get(key)) else {
                ensure!(path.len() > 2, "values.schema.json lacks {name}");
                // It is part of a default, such as that of `resources`.
                continue;
            };
            let (example, prose): (Vec<&str>, Vec<&str>) = comment.iter().partition(|it| it.starts_with("  "));
            let prose = prose.join(" ").replace('|', "\\|");
            if rule.get("properties").is_some() && default.as_object().is_some_and(|it| !it.is_empty()) {
                opening.extend(Some(format!("{prose}\n\n")).filter(|_| !prose.is_empty()));
                continue;
            }
            let kind = kind(rule).with_context(|| format!("values.schema.json gives {name} no type"))?;
            let default = default.to_string().replace(',', ", ");
            if example.is_empty() {
                rows += &format!("| `{name}` | {kind} | `{default}` | {prose} |\n");
            } else {
                rows += &format!("| `{name}` | {kind} | `{default}` | {prose} see below. |\n");
                examples += &format!("\n```yaml\n{}:\n{}\n```\n", path[path.len() - 1], example.join("\n"));
            }
        }
        let table = "| Value | Type | Default | |\n|---|---|---|---|";
        page += &format!("\n## {}\n\n{opening}{table}\n{rows}{examples}", section[0].path[0]);
    }
    Ok(page)
}

/// Those of nested maps, which are indented by two.
fn keys(values: &str) -> Vec<Key<'_>> {
    let (mut all, mut path, mut comment) = (Vec::new(), Vec::new(), Vec::new());
    for line in values.lines() {
        let text = line.trim_start();
        if let Some(words) = text.strip_prefix("# ") {
            comment.push(words);
        } else if let Some((key, _)) = text.split_once(':').filter(|it| it.0.chars().all(char::is_alphanumeric)) {
            path.truncate((line.len() - text.len()) / 2);
            path.push(key);
            all.push(Key { path: path.clone(), comment: std::mem::take(&mut comment) });
        }
    }
    all
}

fn kind(rule: &Value) -> Option<String> {
    let words = match rule.get("enum").or(rule.get("type"))? {
        Value::Array(several) => several.iter().filter_map(Value::as_str).collect(),
        one => vec![one.as_str()?],
    };
    let quote = if rule.get("enum").is_some() { "`" } else { "" };
    Some(Vec::from_iter(words.iter().map(|it| format!("{quote}{it}{quote}"))).join(", "))
}
