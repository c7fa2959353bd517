//! Chooses layouts for idle accelerators, so that the pods which the scheduler cannot place will fit.
//!
//! Each pass goes through the waiting pods in order. A pod is promised devices where there are some, and
//! otherwise on the fullest node that can make some. Nothing that is promised or in use is changed for a later one. So a layout stays until its pod has
//! run. The scheduler may have reasons that are not known here; a pod that is left waiting beside what it was
//! promised gives that up, and tries elsewhere.

mod menu;
mod plan;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use berth_layout::{Freedom, Layout, Model, Offer, Part};
use menu::Menus;
pub use menu::possible;
use plan::Plan;

use crate::{Key, Labels, Requirement, Resources, Taint, Toleration};

/// A card that was in use this recently may be about to be again, by a pod or a claim that is not yet in sight.
const COOLING: Duration = Duration::from_secs(3);
/// A card that has been idle for this long goes back to its usual layout.
const RETURN: Duration = Duration::from_secs(120);
/// How long the scheduler is given to use room: where a layout was changed for the pod, and where none was.
const PATIENCE_AFTER_CHANGE: Duration = Duration::from_secs(40);
const PATIENCE: Duration = Duration::from_secs(12);
/// A node that did not take a pod is passed over for this long, and after several for up to four times as long.
const REST: Duration = Duration::from_secs(60);
/// One pod has layouts changed on no more than so many nodes at a time.
const MAX_TRIES: usize = 3;
/// Later pods wait for a later pass.
const MAX_PROMISES: usize = 256;

pub struct Node {
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// What its pods leave of all but accelerators.
    pub free: Resources,
    /// What its pods have by limit, whether or not the cards show it yet.
    pub limits: BTreeMap<String, u32>,
    /// The usual number of shares of a card, and whether shares can be of any size.
    pub slots: u32,
    pub pools: bool,
    pub cards: Vec<Card>,
}

#[derive(Clone)]
pub struct Card {
    pub name: String,
    pub model: Arc<Model>,
    pub in_force: Layout,
    /// What the agent has, or is on its way to.
    pub wanted: Layout,
    pub requested: Option<Layout>,
    /// Absent where its layout is not the planner's to choose.
    pub freedom: Option<Freedom>,
    pub healthy: bool,
    pub taken: Vec<Taken>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Taken {
    pub offer: Offer,
    /// Of a pool, in bytes.
    pub memory: u64,
}

#[derive(Clone, PartialEq)]
pub struct Pod {
    pub key: Key,
    /// It may run on a node that meets all of any one of these.
    pub node_terms: Vec<Vec<Requirement>>,
    pub tolerations: Vec<Toleration>,
    /// Where one of its claims is allocated already.
    pub node: Option<String>,
    /// All but accelerators.
    pub requests: Resources,
    pub needs: Vec<Need>,
}

#[derive(Clone, PartialEq)]
pub struct Need {
    /// The first that can be had will do.
    pub alternatives: Vec<Ask>,
    pub group: Option<Group>,
}

/// Needs in one group must all be on one card, or each device on its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Together(usize),
    Apart(usize),
}

/// With both a `limit` and a `selector`, it is a limit that DRA serves wherever no device plugin does.
#[derive(Clone, Default, PartialEq)]
pub struct Ask {
    /// Absent for all that match.
    pub count: Option<u32>,
    pub limit: Option<String>,
    /// Means something only to [`Selectors`].
    pub selector: Option<usize>,
    /// Of each device, in bytes.
    pub memory: Option<u64>,
}

pub trait Selectors {
    /// Whether a request would accept that part of the `card`th card of the `node`th node.
    fn accepts(&mut self, selector: usize, node: usize, card: usize, part: Part) -> bool;
}

/// By the card's name.
pub type Requests = BTreeMap<String, Layout>;

#[derive(Default)]
pub struct Layouts {
    menus: Menus,
    /// When each card was last in use or promised, by node and name.
    busy: BTreeMap<(String, String), Duration>,
    /// By pod, then by node.
    tries: BTreeMap<Key, BTreeMap<String, Try>>,
}

#[derive(Clone, Default)]
struct Try {
    /// Since when the pod has had room there, and whether in layouts that are in force.
    room: Option<(Duration, bool)>,
    changed: bool,
    refusals: usize,
    /// The cards on which it had room in vain.
    shunned: Vec<usize>,
    rest_until: Duration,
}

impl Layouts {
    /// `pods` are those that wait, most urgent first. Returns all the requests of each node where they change.
    pub fn decide(
        &mut self,
        nodes: &[Node],
        pods: &[Pod],
        selectors: &mut impl Selectors,
        now: Duration,
    ) -> Vec<(String, Requests)> {
        self.menus.retain(nodes);
        let is_cool = |node: &Node, card: &Card| {
            self.busy.get(&(node.name.clone(), card.name.clone())).is_none_or(|last| now >= *last + COOLING)
        };
        let mut plans = Vec::from_iter(
            nodes
                .iter()
                .enumerate()
                .map(|(index, node)| Plan::new(index, node, &mut self.menus, |card| is_cool(node, card))),
        );
        let (mut earlier, mut hopeless, mut promises) = (std::mem::take(&mut self.tries), Vec::<&Pod>::new(), 0);
        for pod in pods {
            let mut tries = earlier.remove(&pod.key).unwrap_or_default();
            // Most pods that wait are like many others.
            if promises < MAX_PROMISES && !hopeless.iter().any(|other| other.is_like(pod)) {
                if promise(&mut plans, pod, &mut tries, selectors, now) {
                    promises += 1;
                } else if tries.is_empty() {
                    hopeless.push(pod);
                }
            }
            if !tries.is_empty() {
                self.tries.insert(pod.key.clone(), tries);
            }
        }

        let (mut busy, mut changes) = (BTreeMap::new(), Vec::new());
        for (node, plan) in nodes.iter().zip(&plans) {
            let mut requests = Requests::new();
            for (card, (is_busy, request)) in node.cards.iter().zip(plan.outcome()) {
                let key = (node.name.clone(), card.name.clone());
                let known = self.busy.get(&key).copied().or(request.as_ref().map(|_| now));
                let Some(last) = Some(now).filter(|_| is_busy).or(known) else { continue };
                requests.extend(request.filter(|_| now < last + RETURN).map(|layout| (card.name.clone(), layout)));
                // A new request may never be stored, and the card is then as cool as it was.
                if !card.taken.is_empty()
                    || requests.get(&card.name).is_none_or(|it| card.requested.as_ref() == Some(it))
                {
                    busy.insert(key, last);
                }
            }
            if node.cards.iter().any(|card| card.requested.as_ref() != requests.get(&card.name)) {
                changes.push((node.name.clone(), requests));
            }
        }
        self.busy = busy;
        changes
    }
}

/// Returns whether a node was found.
fn promise<'a>(
    plans: &mut [Plan<'a>],
    pod: &Pod,
    tries: &mut BTreeMap<String, Try>,
    selectors: &mut impl Selectors,
    now: Duration,
) -> bool {
    let tried =
        |tries: &BTreeMap<String, Try>, plan: &Plan<'_>| tries.get(&plan.node.name).cloned().unwrap_or_default();
    // Those that have refused it least, and of those the fullest first, so that whole nodes stay free.
    let mut order = Vec::from_iter((0..plans.len()).filter(|index| now >= tried(tries, &plans[*index]).rest_until));
    order.sort_by_cached_key(|index| (tried(tries, &plans[*index]).refusals, plans[*index].idle_cards()));
    let refusals: usize = tries.values().filter(|it| it.changed).map(|it| it.refusals).sum();
    let rest = REST * (1 << (refusals / MAX_TRIES).min(2));

    // Every node that has room is timed at once, since the scheduler is refusing them all.
    let mut found = None;
    for index in &order {
        let (before, name) = (&plans[*index], &plans[*index].node.name);
        let Some(plan) = before.with(pod, selectors, false, &tried(tries, before).shunned) else {
            tries.get_mut(name).into_iter().for_each(|earlier| earlier.room = None);
            continue;
        };
        let this = tries.entry(name.clone()).or_default();
        if this.has_room(plan.is_in_force(), now) {
            found = found.or(Some((*index, plan)));
        } else {
            (this.room, this.refusals, this.rest_until) = (None, this.refusals + 1, now + rest);
            this.shunned.extend(plan.promised_since(before));
        }
    }
    if found.is_none() && tries.values().filter(|it| it.changed && now < it.rest_until).count() < MAX_TRIES {
        found = order.into_iter().find_map(|index| {
            let Try { rest_until, shunned, .. } = tried(tries, &plans[index]);
            let plan = plans[index].with(pod, selectors, true, &shunned).filter(|_| now >= rest_until);
            // With no other card left, those that it had are worth another try.
            let this = tries.get_mut(&plans[index].node.name).filter(|_| plan.is_none() && now >= rest_until);
            this.into_iter().for_each(|this| this.shunned.clear());
            Some((index, plan?))
        });
        found.iter().for_each(|(_, plan)| tries.entry(plan.node.name.clone()).or_default().changed = true);
    }
    found.map(|(index, plan)| plans[index] = plan).is_some()
}

impl Pod {
    fn is_like(&self, other: &Self) -> bool {
        let Self { key: _, node_terms, tolerations, node, requests, needs } = self;
        (needs, requests, node, node_terms, tolerations)
            == (&other.needs, &other.requests, &other.node, &other.node_terms, &other.tolerations)
    }
}

impl Try {
    /// Notes that the pod has room on the node. Returns `false` if it has had it for too long.
    fn has_room(&mut self, in_force: bool, now: Duration) -> bool {
        let (since, _) = *self.room.insert(self.room.filter(|(_, was)| *was == in_force).unwrap_or((now, in_force)));
        now < since + if self.changed || !in_force { PATIENCE_AFTER_CHANGE } else { PATIENCE }
    }
}
