//! Kueue's metrics, under its names, and Berth's own, which are given whole. Counts are kept with the queue that they are of, and go with it.

use std::{collections::BTreeMap, fmt, iter};

use berth_planner::Key;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge, histogram::Histogram},
    registry::Registry,
};

pub const ATTEMPT_DURATION: &str = "admission_attempt_duration_seconds";

pub const RUN_TIME: &str = "berth_job_run_time_seconds";
const OWN_PREFIX: &str = "berth_";

pub type Labels = Vec<(&'static str, String)>;

/// It decides the start of a metric's name, and its first labels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Nobody,
    ClusterQueue(String),
    /// A ClusterQueue whose workload has preempted.
    Preemptor(String),
    LocalQueue(Key),
    Cohort(String),
}

#[derive(Clone, Debug)]
enum Value {
    Count(u64),
    Gauge(f64),
    Times(Histogram),
}

#[derive(Clone, Debug, Default)]
pub struct Metrics(BTreeMap<Owner, BTreeMap<(&'static str, Labels), Value>>);

/// Made for each scrape.
#[derive(Default)]
pub struct Gauges(Metrics);

impl Gauges {
    pub fn set(&mut self, owner: &Owner, name: &'static str, labels: Labels, value: f64) {
        *self.0.entry(owner, name, labels, || Value::Count(0)) = Value::Gauge(value);
    }

    pub fn add(&mut self, owner: &Owner, name: &'static str, labels: Labels, more: f64) {
        if let Value::Gauge(value) = self.0.entry(owner, name, labels, || Value::Gauge(0.0)) {
            *value += more;
        }
    }
}

impl Metrics {
    pub fn count(&mut self, owners: &[Owner], name: &'static str, labels: &Labels) {
        for owner in owners {
            if let Value::Count(count) = self.entry(owner, name, labels.clone(), || Value::Count(0)) {
                *count += 1;
            }
        }
    }

    pub fn observe(&mut self, owners: &[Owner], name: &'static str, labels: &Labels, seconds: Option<f64>) {
        let buckets = || match name {
            ATTEMPT_DURATION => vec![0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0],
            RUN_TIME => iter::successors(Some(15.0), |bound| Some(bound * 2.0)).take(18).collect(),
            _ => iter::once(1.0).chain(iter::successors(Some(2.5), |bound| Some(bound * 2.0))).take(16).collect(),
        };
        for (owner, seconds) in owners.iter().filter_map(|owner| Some((owner, seconds?))) {
            if let Value::Times(times) =
                self.entry(owner, name, labels.clone(), || Value::Times(Histogram::new(buckets())))
            {
                times.observe(seconds);
            }
        }
    }

    pub fn forget(&mut self, owner: &Owner) {
        self.0.remove(owner);
        if let Owner::ClusterQueue(name) = owner {
            self.0.remove(&Owner::Preemptor(name.clone()));
        }
    }

    pub fn encode(&self, Gauges(gauges): Gauges) -> String {
        let mut families = Families::default();
        for (owner, all) in self.0.clone().into_iter().chain(gauges.0) {
            let (prefix, own) = match owner {
                Owner::Nobody => ("", vec![]),
                Owner::ClusterQueue(name) => ("", vec![("cluster_queue", name)]),
                Owner::Preemptor(name) => ("", vec![("preempting_cluster_queue", name)]),
                Owner::LocalQueue(key) => ("local_queue_", vec![("name", key.name), ("namespace", key.namespace)]),
                Owner::Cohort(name) => ("cohort_subtree_", vec![("cohort", name)]),
            };
            for ((name, labels), value) in all {
                let is_own = name.starts_with(OWN_PREFIX);
                let labels =
                    own.iter().cloned().chain(labels).chain((!is_own).then(|| ("replica_role", "leader".into())));
                // The library writes a value as it is, and a resource's name is a user's text.
                let labels = labels.map(|(name, it)| (name, it.replace(['\\', '"', '\n'], "_"))).collect();
                families
                    .0
                    .entry(if is_own { name.into() } else { format!("kueue_{prefix}{name}") })
                    .or_default()
                    .push((labels, value));
            }
        }
        let (mut registry, mut all) = (Registry::default(), String::new());
        registry.register_collector(Box::new(families));
        text::encode(&mut all, &registry).expect("a string takes any text");
        all
    }

    fn entry(&mut self, owner: &Owner, name: &'static str, labels: Labels, new: impl FnOnce() -> Value) -> &mut Value {
        self.0.entry(owner.clone()).or_default().entry((name, labels)).or_insert_with(new)
    }
}

#[derive(Debug, Default)]
struct Families(BTreeMap<String, Vec<(Labels, Value)>>);

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let described = berth_api::metrics::all();
        for (name, series) in &self.0 {
            let kind = match series[0].1 {
                Value::Count(_) => MetricType::Counter,
                Value::Gauge(_) => MetricType::Gauge,
                Value::Times(_) => MetricType::Histogram,
            };
            let help = described.iter().find(|it| it.name == *name).map_or("", |it| it.help);
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in series {
                let encoder = family.encode_family(labels)?;
                match value {
                    Value::Count(count) => ConstCounter::new(*count).encode(encoder),
                    Value::Gauge(value) => ConstGauge::new(*value).encode(encoder),
                    Value::Times(times) => times.encode(encoder),
                }?;
            }
        }
        Ok(())
    }
}
