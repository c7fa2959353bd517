//! What one viewer is shown: a function of the snapshot, their rights and their wish. `page/types.d.ts` has its shape.
//!
//! A figure that they cannot know is absent, never 0.

use std::collections::BTreeSet;

use berth_overview::{self as overview, Amount, Job, Kind, Node, Objects, Worker};
use berth_planner::Key;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    access::{Right, Rights},
    feed::{KINDS, Snapshot},
    filter::Filter,
    history::{Series, Span},
    lists::{self, Page, Queue, Stage},
    map::{self, Map},
};

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Tab {
    #[default]
    Map,
    Queues,
    Jobs,
    History,
    Fleet,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Wish {
    /// The viewer's own, which is asked about however many there are.
    pub namespace: String,
    tab: Tab,
    filter: Filter,
    /// The one to give in full.
    node: String,
    stage: Stage,
    offset: usize,
    span: Span,
}

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    user: String,
    /// The kinds of which they may not see all, and the namespaces whose jobs they see if Workload is one.
    hidden: BTreeSet<Kind>,
    namespaces: Vec<String>,
    is_cut_short: bool,
    trouble: Option<String>,
    hardware: Option<Hardware>,
    work: Option<Work>,
    workers: usize,
    history: Series,
    map: Option<Map>,
    node: Option<Node>,
    queues: Option<Page<Queue>>,
    jobs: Option<Page<Job>>,
    fleet: Option<Vec<Worker>>,
}

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Hardware {
    nodes: usize,
    ailing_nodes: usize,
    nodes_in_use: Option<usize>,
    cards: usize,
    unhealthy: usize,
    allocated: Option<Amount>,
    /// The cards that could be given out whole.
    free: Option<usize>,
    /// The mean in percent, over the cards that are measured.
    load: Option<f64>,
    measured: usize,
}

#[derive(Serialize)]
struct Work {
    waiting: usize,
    stuck: usize,
    running: usize,
    ended: usize,
}

fn hardware(nodes: &[Node], objects: &Objects) -> Hardware {
    let (nodes, sees_use) =
        (|| nodes.iter().filter(|it| it.is_notable()), !objects.hidden.contains(&Kind::ResourceClaim));
    let cards = || nodes().flat_map(|it| &it.accelerators);
    let loads = Vec::from_iter(cards().filter_map(|it| it.load).map(f64::from));
    Hardware {
        nodes: nodes().count(),
        ailing_nodes: nodes().filter_map(map::ailment).count(),
        nodes_in_use: sees_use
            .then(|| nodes().filter(|it| it.accelerators.iter().any(|it| it.allocated.0 > 0)).count()),
        cards: cards().count(),
        unhealthy: cards().filter(|it| !it.healthy).count(),
        allocated: sees_use.then(|| cards().map(|it| it.allocated).sum()),
        free: sees_use.then(|| nodes().filter(|it| it.takes_pods()).map(Node::free).sum()),
        load: (!loads.is_empty()).then(|| (loads.iter().sum::<f64>() / loads.len() as f64).round()),
        measured: loads.len(),
    }
}

fn work(jobs: &[Job]) -> Work {
    let [waiting, stuck, running, ended] = [Stage::Waiting, Stage::Stuck, Stage::Running, Stage::Ended]
        .map(|stage| jobs.iter().filter(|it| stage.has(it)).count());
    Work { waiting, stuck, running, ended }
}

pub fn build(snapshot: &Snapshot, user: &str, rights: &Rights, wish: &Wish) -> State {
    let objects = &snapshot.objects.narrowed(|kind, namespace| rights.has(Right::List(kind), namespace));
    let sees = |kind| !objects.hidden.contains(&kind);
    let (nodes, mut jobs) = (overview::nodes(objects), overview::jobs(objects));
    for job in &mut jobs {
        if rights.has(Right::LocalLines, &job.namespace) || rights.has(Right::ClusterLines, "") {
            job.position = snapshot.places.get(&Key::new(&job.namespace, &job.workload)).map(|it| it + 1);
        }
    }
    let namespaces = rights.namespaces(Right::List(Kind::Workload));
    // The map has the queues and the heads of their lines beside it, and its filter is not for those.
    let (is_map, anything) = (wish.tab == Tab::Map, Filter::default());
    let (filter, stage, offset) =
        if is_map { (&anything, Stage::Waiting, 0) } else { (&wish.filter, wish.stage, wish.offset) };
    State {
        user: user.into(),
        hidden: KINDS.into_iter().filter(|it| !sees(*it)).collect(),
        is_cut_short: rights.is_cut_short,
        trouble: snapshot.trouble.clone(),
        hardware: sees(Kind::Node).then(|| hardware(&nodes, objects)),
        work: (sees(Kind::Workload) || !namespaces.is_empty()).then(|| work(&jobs)),
        namespaces,
        workers: objects.workers.len(),
        history: snapshot.history.series(wish.span, sees),
        map: is_map.then(|| map::map(&nodes, &wish.filter)),
        node: nodes.into_iter().find(|it| is_map && it.name == wish.node),
        queues: (is_map || wish.tab == Tab::Queues).then(|| lists::queues(overview::queues(objects), filter)),
        jobs: (is_map || wish.tab == Tab::Jobs).then(|| lists::jobs(jobs, stage, filter, offset)),
        fleet: (wish.tab == Tab::Fleet).then(|| overview::fleet(objects)),
    }
}

#[cfg(test)]
mod tests;
