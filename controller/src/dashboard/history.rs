//! The cluster's totals over time.
//!
//! Only the leader knows them. It adds each sample to a ConfigMap, so every replica shows the same, also after a restart.

use std::{collections::BTreeMap, time::Duration};

use berth_api::report::describe;
use berth_overview::Kind;
use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use kube::{Api, Client, api::PostParams};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
use tokio::time::sleep;

use crate::queueing::{Census, Desk};

const NAME: &str = "berth-history";
const KEY: &str = "history.json";
const INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Span {
    #[default]
    Hours,
    Day,
    Week,
}

impl Span {
    /// The seconds of a step, and the number of steps.
    fn steps(self) -> (i64, i64) {
        match self {
            Self::Hours => (60, 120),
            Self::Day => (600, 144),
            Self::Week => (3600, 168),
        }
    }
}

/// The number of samples in a step, and the sums of their figures.
#[derive(Default, Serialize, Deserialize)]
struct Sums(u32, [f64; 7]);

/// By the span, and the Unix second at which a step starts. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub struct History(BTreeMap<Span, BTreeMap<i64, Sums>>);

#[derive(Serialize)]
pub struct Series {
    step: i64,
    points: Vec<Point>,
}

/// The means of one step, apart from those that the viewer could not have worked out by watching.
#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Point {
    at: i64,
    cards: Option<f64>,
    allocated: Option<f64>,
    /// In percent, of the cards that were measured.
    load: Option<f64>,
    nodes: Option<f64>,
    nodes_in_use: Option<f64>,
    waiting: Option<f64>,
}

fn rounded(number: f64) -> f64 {
    (number * 100.0).round() / 100.0
}

impl History {
    /// One that cannot be read is begun again.
    fn of(object: &ConfigMap) -> Self {
        object.data.as_ref().and_then(|it| serde_json::from_str(it.get(KEY)?).ok()).unwrap_or_default()
    }

    pub fn add(&mut self, now: i64, Census { fill, measured, busy, waiting }: &Census) {
        let [measured, nodes, in_use, waiting] =
            [*measured, fill.nodes, fill.nodes_in_use, *waiting].map(|it| it as f64);
        let figures = [fill.cards, fill.allocated, measured, *busy, nodes, in_use, waiting];
        for span in [Span::Hours, Span::Day, Span::Week] {
            let ((step, count), steps) = (span.steps(), self.0.entry(span).or_default());
            let Sums(samples, sums) = steps.entry(now - now % step).or_default();
            *samples = samples.saturating_add(1);
            sums.iter_mut().zip(figures).for_each(|(sum, it)| *sum = rounded(*sum + it));
            // The last leader's clock may have been a little ahead.
            steps.retain(|at, _| (now - step * count + 1..now + step).contains(at));
        }
    }

    /// `sees` says whether the viewer may list all of a kind.
    pub fn series(&self, span: Span, sees: impl Fn(Kind) -> bool) -> Series {
        let sees_use = [Kind::Node, Kind::Pod, Kind::ResourceClaim].into_iter().all(&sees);
        let point = |(at, Sums(samples, sums)): (&i64, &Sums)| {
            let [cards, allocated, measured, busy, nodes, in_use, waiting] = *sums;
            let mean = |sum: f64, is_seen: bool| is_seen.then(|| rounded(sum / f64::from(*samples)));
            Point {
                at: *at,
                cards: mean(cards, sees(Kind::Node)),
                allocated: mean(allocated, sees_use),
                load: (sees(Kind::GpuUsage) && measured > 0.0).then(|| rounded(100.0 * busy / measured)),
                nodes: mean(nodes, sees(Kind::Node)),
                nodes_in_use: mean(in_use, sees_use),
                waiting: mean(waiting, sees(Kind::ClusterQueue)),
            }
        };
        Series { step: span.steps().0, points: self.0.get(&span).into_iter().flatten().map(point).collect() }
    }
}

/// The chart makes the ConfigMap, so that it goes with the release.
pub struct Store(Api<ConfigMap>);

impl Store {
    pub fn new(client: &Client, namespace: &str) -> Self {
        Self(Api::namespaced(client.clone(), namespace))
    }

    pub async fn read(&self) -> kube::Result<History> {
        Ok(History::of(&self.0.get(NAME).await?))
    }

    async fn add(&self, census: &Census) -> kube::Result<()> {
        let mut object = self.0.get(NAME).await?;
        let mut history = History::of(&object);
        history.add(Timestamp::now().as_second(), census);
        object.data = Some([(KEY.into(), serde_json::json!(history).to_string())].into());
        self.0.replace(NAME, &PostParams::default(), &object).await.map(drop)
    }
}

/// For the leader.
pub async fn record(client: &Client, namespace: &str, desk: &Desk) {
    let store = Store::new(client, namespace);
    loop {
        if let Some(census) = desk.ask(|model| model.census()).await
            && let Err(error) = store.add(&census).await
        {
            tracing::warn!(error = describe(&error), "cannot add to the dashboard's history");
        }
        sleep(INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use berth_planner::Fill;
    use serde_json::json;

    use super::*;

    fn census(allocated: f64, measured: usize, busy: f64) -> Census {
        let fill = Fill { cards: 16.0, allocated, nodes: 2, nodes_in_use: 1, ..Fill::default() };
        Census { fill, measured, busy, waiting: 3 }
    }

    #[test]
    fn a_step_has_the_means_that_its_viewer_may_know() {
        let mut history = History::default();
        history.add(600, &census(2.0, 0, 0.0));
        history.add(630, &census(4.0, 4, 3.0));
        history.add(660, &census(0.0, 0, 0.0));
        let points = |span, sees: fn(Kind) -> bool| json!(history.series(span, sees).points);
        let first = json!({ "at": 600, "cards": 16.0, "allocated": 3.0, "load": 75.0, "nodes": 2.0, "nodesInUse": 1.0, "waiting": 3.0 });
        assert_eq!(points(Span::Hours, |_| true)[0], first);
        assert_eq!(points(Span::Hours, |_| true)[1].get("load"), None);
        assert_eq!(points(Span::Day, |_| true)[0]["allocated"], 2.0);
        assert_eq!(points(Span::Day, |it| it == Kind::Node), json!([{ "at": 600, "cards": 16.0, "nodes": 2.0 }]));
        assert_eq!(points(Span::Day, |_| false), json!([{ "at": 600 }]));
    }

    #[test]
    fn a_month_is_stored_in_bounded_room_and_read_back() {
        let mut history = History::default();
        (0..30 * 1440).for_each(|minute| history.add(1_800_000_000 + minute * 60, &census(7777.125, 8000, 6543.21)));
        let text = json!(history).to_string();
        assert!(text.len() < 40_000, "{}", text.len());
        let read = History::of(&ConfigMap { data: Some([(KEY.into(), text)].into()), ..ConfigMap::default() });
        assert_eq!(Vec::from_iter(read.0.values().map(BTreeMap::len)), [120, 144, 168]);
    }
}
