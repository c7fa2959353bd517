//! The page of metrics.

use berth_api::metrics::{self, Kind, Metric};

pub fn page() -> String {
    let parts = [
        ("The agent's", "On each node's port 9476.", metrics::of_agent()),
        ("The controller's", "On port 8080 of the replica that leads.", metrics::of_controller()),
        ("Under Kueue's names", "Beside those. Each also has the label `replica_role`.", metrics::of_kueue()),
    ];
    let part = |(title, place, all): (_, _, Vec<Metric>)| {
        let rows = String::from_iter(all.iter().map(row));
        format!("\n## {title}\n\n{place}\n\n| Name | Type | Labels | Is |\n|---|---|---|---|\n{rows}")
    };
    let opening = "A counter or a histogram appears once it has something to count. See also [Health and metrics](../monitoring.md).";
    format!("# Metrics\n\n{opening}\n{}", parts.map(part).concat())
}

fn row(metric: &Metric) -> String {
    let (ending, kind) = match metric.kind {
        Kind::Counter => ("_total", "counter"),
        Kind::Gauge => ("", "gauge"),
        Kind::Histogram => ("", "histogram"),
    };
    let labels = Vec::from_iter(metric.labels.iter().filter(|it| **it != "replica_role").map(|it| format!("`{it}`")));
    format!("| `{}{ending}` | {kind} | {} | {} |\n", metric.name, labels.join(", "), metric.help)
}
