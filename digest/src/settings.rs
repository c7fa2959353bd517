//! The parts of Kueue's Configuration that the planner acts on.

use std::{collections::BTreeMap, time::Duration};

use berth_planner::{FairRule, PastUsage, Settings};
use k8s_openapi::jiff::SignedDuration;
use serde::Deserialize;

/// As Go writes one, such as `1h30m`.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Span(pub Duration);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse() };
        let span = parsed.ok().and_then(|it| Duration::try_from(it).ok());
        span.map(Self).ok_or_else(|| format!("{text:.64?} is no length of time; write one like 90s or 1h30m"))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct FairSharing {
    preemption_strategies: Vec<Strategy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum Strategy {
    LessThanOrEqualToFinalShare,
    LessThanInitialShare,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct AdmissionFairSharing {
    usage_half_life_time: Span,
    usage_sampling_interval: Span,
    pub resource_weights: BTreeMap<String, f64>,
}

pub fn settings(fair_sharing: Option<&FairSharing>, at_admission: Option<&AdmissionFairSharing>) -> Settings {
    let rules = [
        (Strategy::LessThanOrEqualToFinalShare, FairRule::AtMostFinalShare),
        (Strategy::LessThanInitialShare, FairRule::BelowInitialShare),
    ];
    let chosen = |FairSharing { preemption_strategies: all }: &FairSharing| {
        rules.into_iter().filter(|it| all.is_empty() || all.contains(&it.0)).map(|it| it.1).collect()
    };
    let past_usage = at_admission.map(|it| PastUsage {
        half_life: it.usage_half_life_time.0,
        interval: Some(it.usage_sampling_interval.0).filter(|it| !it.is_zero()).unwrap_or(Duration::from_mins(5)),
        weights: it.resource_weights.clone(),
    });
    Settings { fair_sharing: fair_sharing.map(chosen), past_usage, ..Settings::default() }
}
