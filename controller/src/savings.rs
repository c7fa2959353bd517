//! The flags for consolidation and right-sizing.

use std::time::Duration;

use berth_planner::Consolidation;
use clap::{Args, FromArgMatches};

use crate::config::Span;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Savings")]
pub struct Savings {
    /// Moves the work that allows it, to empty nodes and to make room. Without this, the moves are only reported.
    #[arg(long)]
    pub consolidate: bool,
    /// Between passes of consolidation, and between reports.
    #[arg(long = "consolidation-interval", default_value = "1m", value_parser = |it: &str| span(it).map(|it| it.max(Duration::from_secs(1))))]
    pub interval: Duration,
    /// A workload moves only when it has run so long where it is.
    #[arg(long = "consolidation-min-age", default_value = "45m", value_parser = span)]
    min_age: Duration,
    /// The most pods that are moved to empty one node.
    #[arg(long = "consolidation-pods-per-node", default_value_t = Consolidation::default().pods_per_node)]
    pods_per_node: usize,
    /// The most pods that are moved in an hour.
    #[arg(long = "consolidation-pods-per-hour", default_value_t = Consolidation::default().pods_per_hour)]
    pods_per_hour: usize,
    /// A GPU that is held and has done nothing for so long is reported.
    #[arg(long, default_value = "30m", value_parser = span)]
    pub idle_after: Duration,
}

fn span(text: &str) -> Result<Duration, String> {
    Span::try_from(text.to_owned()).map(|it| it.0)
}

impl Default for Savings {
    fn default() -> Self {
        let none = Self::augment_args(clap::Command::new("")).get_matches_from([""]);
        Self::from_arg_matches(&none).expect("each flag has a default")
    }
}

impl Savings {
    pub fn rules(&self) -> Consolidation {
        Consolidation { min_age: self.min_age, pods_per_node: self.pods_per_node, pods_per_hour: self.pods_per_hour }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_flags_the_chart_and_the_simulator_have_the_same_defaults() {
        let (values, rules): (Value, _) =
            (serde_saphyr::from_str(include_str!("../../deploy/chart/values.yaml")).unwrap(), Consolidation::default());
        let chart = &values["consolidation"];
        assert_eq!(Savings::default().rules(), rules);
        assert_eq!(span(chart["minAge"].as_str().unwrap()), Ok(rules.min_age));
        assert_eq!(
            [&chart["podsPerNode"], &chart["podsPerHour"]],
            [&json!(rules.pods_per_node), &json!(rules.pods_per_hour)]
        );
    }
}
