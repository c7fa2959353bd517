//! One node within a pass: the layouts that its cards are to have, and what has been promised of them.

use std::{collections::BTreeMap, sync::Arc};

use berth_layout::{
    Cut, Layout, Offer, Part,
    mig::{self, Partitions, Profile},
};

use super::{
    Ask, Card, Group, Need, Node, Pod, Selectors, Taken,
    menu::{Choice, Menu, Menus, filled},
};
use crate::Resources;

/// The costs of a device: from what a card has free, from its free MIG slices, and from an idle card.
const AS_IT_IS: u32 = 0;
const REARRANGED: u32 = 1;
const LAID_OUT: u32 = 8;

#[derive(Clone)]
pub struct Plan<'a> {
    pub node: &'a Node,
    index: usize,
    free: Resources,
    may_change: bool,
    cards: Vec<Draft<'a>>,
}

#[derive(Clone)]
struct Draft<'a> {
    card: &'a Card,
    menu: Arc<Menu>,
    /// What it is to have, and whether that is by the controller's request.
    choice: Arc<Choice>,
    is_requested: bool,
    promised: Vec<Taken>,
    is_cool: bool,
}

/// Whether an ask would take a device.
type Accepts<'f> = dyn FnMut(&Offer) -> bool + 'f;

impl<'a> Plan<'a> {
    pub fn new(index: usize, node: &'a Node, menus: &mut Menus, is_cool: impl Fn(&Card) -> bool) -> Self {
        let draft = |card: &'a Card| {
            let has_all = |layout: &Layout| {
                let offers = layout.offers(&card.model);
                card.taken.iter().all(|taken| offers.contains(&taken.offer))
            };
            // Someone got in before the change, which would now wait for them.
            let request = card.requested.as_ref().map(|layout| if has_all(layout) { layout } else { &card.in_force });
            let has_many = matches!(card.in_force.cut, Cut::Slots(_) | Cut::Pool { .. } | Cut::OnClaim(_));
            let request = request.or(Some(&card.in_force).filter(|_| has_many && !has_all(&card.wanted)));
            let request = request.filter(|_| card.freedom.is_some());
            let (menu, choice) =
                (menus.of(node, card), Choice::new(request.unwrap_or(&card.wanted).clone(), &card.model));
            Draft { card, menu, choice, is_requested: request.is_some(), promised: Vec::new(), is_cool: is_cool(card) }
        };
        let mut cards = Vec::from_iter(node.cards.iter().map(draft));
        for (resource, count) in &node.limits {
            let mut is_it = |offer: &Offer| offer.resource.as_ref() == Some(resource);
            let shown = node.cards.iter().flat_map(|card| &card.taken).filter(|taken| is_it(&taken.offer)).count();
            let mut unseen = (*count as usize).saturating_sub(shown);
            for draft in &mut cards {
                while unseen > 0 && draft.take_free(None, &mut is_it) {
                    unseen -= 1;
                }
            }
        }
        Self { node, index, free: node.free.clone(), may_change: false, cards }
    }

    /// For each card: whether it is in use or promised, and what to ask for.
    pub fn outcome(&self) -> impl Iterator<Item = (bool, Option<Layout>)> {
        self.cards.iter().map(|draft| (!draft.is_idle(), draft.is_requested.then(|| draft.layout().clone())))
    }

    pub fn idle_cards(&self) -> usize {
        self.cards.iter().filter(|draft| draft.is_idle()).count()
    }

    pub fn is_in_force(&self) -> bool {
        self.cards.iter().all(|draft| draft.promised.is_empty() || *draft.layout() == draft.card.in_force)
    }

    /// The cards of which more is promised than in an earlier plan.
    pub fn promised_since(&self, earlier: &Self) -> impl Iterator<Item = usize> {
        (0..self.cards.len()).filter(|card| self.cards[*card].promised.len() > earlier.cards[*card].promised.len())
    }

    /// The plan with all that the pod needs promised.
    pub fn with(&self, pod: &Pod, selectors: &mut impl Selectors, may_change: bool, shunned: &[usize]) -> Option<Self> {
        let Node { name, labels, taints, .. } = self.node;
        let may_run = pod.node.as_ref().is_none_or(|node| node == name)
            && pod.node_terms.iter().any(|term| term.iter().all(|requirement| requirement.matches(labels)))
            && taints.iter().all(|taint| pod.tolerations.iter().any(|toleration| toleration.tolerates(taint)))
            && pod
                .requests
                .iter()
                .all(|(resource, amount)| *amount <= self.free.get(resource).copied().unwrap_or_default());
        let mut plan = may_run.then(|| Self { may_change, ..self.clone() })?;
        pod.requests.iter().for_each(|(resource, amount)| *plan.free.entry(resource.clone()).or_default() -= *amount);

        let mut groups = BTreeMap::<_, Vec<&Need>>::new();
        pod.needs.iter().for_each(|need| groups.entry(need.group).or_default().push(need));
        // Those without a group come last, as they can go anywhere.
        for (group, needs) in groups.into_iter().rev() {
            let all = Vec::from_iter((0..plan.cards.len()).filter(|card| !shunned.contains(card)));
            let scopes = if let Some(Group::Together(_)) = group {
                Vec::from_iter(all.iter().rev().map(|card| vec![*card]))
            } else {
                vec![all]
            };
            let within = |mut scope: Vec<usize>| {
                needs.iter().try_fold((0, plan.clone()), |(cost, plan), need| {
                    let (more, plan) =
                        need.alternatives.iter().find_map(|ask| plan.with_ask(ask, &mut scope, group, selectors))?;
                    Some((cost + more, plan))
                })
            };
            (_, plan) = scopes.into_iter().filter_map(within).min_by_key(|(cost, _)| *cost)?;
        }
        Some(plan)
    }

    /// Takes its devices from the cards in `scope`, which loses those that the rest of the group must avoid.
    fn with_ask(
        &self,
        ask: &Ask,
        scope: &mut Vec<usize>,
        group: Option<Group>,
        selectors: &mut impl Selectors,
    ) -> Option<(u32, Self)> {
        let is_limit = |offer: &Offer| offer.resource.is_some() && offer.resource == ask.limit;
        let has_plugin = || self.cards.iter().any(|draft| draft.choice.offers.iter().any(is_limit));
        let selector = ask.selector.filter(|_| ask.limit.is_none() || !has_plugin());
        let mut accepts = |card: usize, offer: &Offer| match selector {
            Some(selector) => offer.resource.is_none() && selectors.accepts(selector, self.index, card, offer.part),
            None => is_limit(offer),
        };
        let all = |accepts: &mut dyn FnMut(usize, &Offer) -> bool| {
            scope
                .iter()
                .filter(|card| self.cards[**card].card.healthy && accepts(**card, &Offer::by_dra(Part::Whole)))
                .count()
                .max(1)
        };
        let count = ask.count.map_or_else(|| all(&mut accepts), |count| count as usize);
        let (mut cost, mut plan, mut open, mut rest) = (0, self.clone(), scope.clone(), scope.clone());
        for _ in 0..count {
            let option = |card: &usize| {
                let (cost, draft) =
                    plan.cards[*card].with_one(self.may_change, ask.memory, &mut |offer| accepts(*card, offer))?;
                Some((cost, *card, draft))
            };
            // Changes start from the far end, and from cards that are out of their usual layout already.
            let rank = |(cost, card, _): &(u32, usize, Draft<'_>)| match *cost {
                AS_IT_IS => (AS_IT_IS, false, *card),
                cost => (cost, !plan.cards[*card].is_requested, usize::MAX - card),
            };
            let (more, card, draft) = open.iter().filter_map(option).min_by_key(rank)?;
            // One request never gets the same device twice.
            let is_pool = draft.promised.last().is_some_and(|taken| matches!(taken.offer.part, Part::Pool { .. }));
            let is_apart = matches!(group, Some(Group::Apart(_)));
            open.retain(|other| *other != card || !is_pool && !is_apart);
            rest.retain(|other| *other != card || !is_apart);
            (cost, plan.cards[card]) = (cost + more, draft);
        }
        *scope = rest;
        Some((cost, plan))
    }
}

impl Draft<'_> {
    fn layout(&self) -> &Layout {
        &self.choice.layout
    }

    fn held(&self) -> impl Iterator<Item = &Taken> {
        self.card.taken.iter().chain(&self.promised)
    }

    fn is_idle(&self) -> bool {
        self.held().next().is_none()
    }

    /// Promises the first free device that is accepted.
    fn take_free(&mut self, memory: Option<u64>, accepts: &mut Accepts<'_>) -> bool {
        let model = &self.card.model;
        let free = |offer: &Offer| {
            let is_clear = || self.held().all(|taken| !taken.offer.part.excludes(offer.part));
            let (is_free, memory) = match offer.part {
                _ if offer.resource.is_some() => (self.held().all(|taken| taken.offer != *offer), 0),
                Part::Pool { slots } => {
                    let memory = memory.or(model.slot_memory(slots))?;
                    let total = self.held().map(|taken| taken.memory).fold(memory, u64::saturating_add);
                    (is_clear() && total <= model.shareable?, memory)
                }
                Part::Mig(partition) if matches!(self.layout().cut, Cut::Any { .. }) => {
                    let held = self.held().filter_map(|taken| taken.offer.part.partition());
                    (is_clear() && mig::fit(&model.profiles, held.chain([partition])), 0)
                }
                _ => (is_clear(), 0),
            };
            (is_free && accepts(offer)).then(|| Taken { offer: offer.clone(), memory })
        };
        let found = self.choice.offers.iter().find_map(free);
        found.map(|taken| self.promised.push(taken)).is_some()
    }

    fn with_one(&self, may_change: bool, memory: Option<u64>, accepts: &mut Accepts<'_>) -> Option<(u32, Self)> {
        let mut draft = self.card.healthy.then(|| self.clone())?;
        if draft.take_free(memory, accepts) {
            return Some((AS_IT_IS, draft));
        }
        let freedom = self.card.freedom.filter(|_| may_change)?;
        if !self.is_idle() {
            let mut profiles = self.menu.profiles.iter().filter(|_| freedom.mig);
            return profiles.find_map(|profile| self.rearranged(profile, accepts)).map(|draft| (REARRANGED, draft));
        }
        self.menu.choices(self.card).filter(|_| self.is_cool).find_map(|choice| {
            (draft.choice, draft.is_requested) = (choice, true);
            draft.take_free(memory, accepts).then(|| (LAID_OUT, draft.clone()))
        })
    }

    /// Makes room for one more partition around those in use. Those that are only promised may move.
    fn rearranged(&self, profile: &Profile, accepts: &mut Accepts<'_>) -> Option<Self> {
        let (Layout { cut: Cut::OnClaim(listed) | Cut::Static(listed), plugin }, model) =
            (self.layout(), &self.card.model)
        else {
            return None;
        };
        let layout = |all| Layout {
            cut: if plugin.is_some() { Cut::Static(all) } else { Cut::OnClaim(all) },
            plugin: plugin.clone(),
        };
        accepts(layout(profile.placements().take(1).collect()).offers(model).first()?).then_some(())?;

        let fixed = Partitions::from_iter(self.card.taken.iter().filter_map(|taken| taken.offer.part.partition()));
        let promised = self.promised.iter().filter_map(|taken| Some(taken.offer.part.partition()?.profile));
        let new = mig::arrange(&model.profiles, &fixed, &Vec::from_iter(promised.chain([profile.id])))?;
        let mut all = &fixed | &new;
        mig::fill(&model.profiles, &mut all, listed.iter().copied());
        let promised = layout(new).offers(model).into_iter().map(|offer| Taken { offer, memory: 0 }).collect();
        let choice = Choice::new(layout(filled(model, all, profile)), model);
        Some(Self { choice, is_requested: true, promised, ..self.clone() })
    }
}
