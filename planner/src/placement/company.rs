//! What other pods mean for where one may go: affinity, anti-affinity, spread, and claims that pods have in common.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Ask, Book, Cluster, NodeId,
    room::{is_selected, is_tolerated},
};
use crate::{Company, Labels, PodTerm, Spread};

/// By the value of a label: how many pods are on the nodes that have it.
type Tally<'a> = BTreeMap<&'a str, u32>;

#[derive(Clone)]
pub struct Neighbours<'a> {
    cluster: &'a Cluster,
    company: &'a Company,
    /// The labels and values of the nodes that it may not go to.
    banned: BTreeSet<(&'a str, &'a str)>,
    /// For each of its affinity terms. A pod counts only if it meets them all.
    friends: Vec<Tally<'a>>,
    spreads: Vec<Tally<'a>>,
    /// Where a claim that it uses is. With none yet, its first pod decides.
    pinned: Option<NodeId>,
    pins: bool,
}

impl Cluster {
    fn selects(&self, term: &PodTerm, pod: &Company) -> bool {
        let meets = |all: &Vec<crate::Requirement>, labels| all.iter().all(|it| it.matches(labels));
        let namespace = || term.namespace_selector.as_ref().zip(self.namespaces.get(&pod.namespace));
        term.pods.as_ref().is_some_and(|it| meets(it, &pod.labels))
            && (term.namespaces.contains(&pod.namespace) || namespace().is_some_and(|(it, labels)| meets(it, labels)))
    }

    /// Whether a node can answer for such a pod by itself.
    pub(super) fn is_loner(&self, Ask { company, shared, .. }: &Ask) -> bool {
        shared.is_empty() && company.is_alone() && !self.repellent.keys().any(|term| self.selects(term, company))
    }

    pub(super) fn neighbours<'a>(&'a self, ask: &'a Ask, book: Book) -> Neighbours<'a> {
        let company = &*ask.company;
        let local = ask.shared.iter().filter(|it| self.allocated.get(&it.0) != Some(&None));
        let mut found = Neighbours {
            cluster: self,
            company,
            banned: BTreeSet::new(),
            friends: vec![Tally::new(); company.attracts.len()],
            spreads: vec![Tally::new(); company.spreads.len()],
            pinned: None,
            pins: local.count() > 0,
        };
        for (id, site) in self.sites.iter().enumerate() {
            let Some(node) = &site.node else { continue };
            let has_keys = company.spreads.iter().all(|it| node.labels.contains_key(&it.term.key));
            for (spread, tally) in company.spreads.iter().zip(&mut found.spreads).filter(|_| has_keys) {
                let counts = (!spread.honours_selector || is_selected(node, &ask.needs.node_terms))
                    && (!spread.honours_taints || node.taints.iter().all(|it| is_tolerated(&ask.needs, it)));
                // Pods that are leaving do not count here.
                let staying = site.room(book).map_or(&[][..], |_| &site.rooms[Book::Soon as usize].residents);
                let count = staying.iter().filter(|it| self.selects(&spread.term, it)).count().try_into();
                if counts {
                    *tally.entry(&node.labels[&spread.term.key]).or_default() += count.unwrap_or(u32::MAX);
                }
            }
            let Some(room) = site.room(book) else { continue };
            room.residents.iter().for_each(|other| found.meet(&node.labels, other));
            if ask.shared.iter().any(|it| room.shared.contains(&it.0)) {
                found.pinned.get_or_insert(id);
            }
        }
        found
    }
}

impl<'a> Neighbours<'a> {
    fn labels(&self, node: NodeId) -> Option<&'a Labels> {
        self.cluster.sites[node].node.as_ref().map(|it| &*it.labels)
    }

    fn meet(&mut self, labels: &'a Labels, other: &'a Company) {
        let (cluster, company) = (self.cluster, self.company);
        let own = company.repels.iter().filter(|it| cluster.selects(it, other));
        let terms = own.chain(other.repels.iter().filter(|it| cluster.selects(it, company)));
        self.banned.extend(terms.filter_map(|it| Some((&*it.key, labels.get(&it.key)?.as_str()))));
        if company.attracts.iter().all(|it| cluster.selects(it, other)) {
            for (term, tally) in company.attracts.iter().zip(&mut self.friends) {
                labels.get(&term.key).into_iter().for_each(|value| *tally.entry(value).or_default() += 1);
            }
        }
    }

    /// Whether it may go there now, or once others of its set have gone elsewhere.
    pub fn may_allow(&self, node: NodeId) -> bool {
        let Some(labels) = self.labels(node) else { return false };
        let attracts = &self.company.attracts;
        // Someone has to be first.
        let is_first = self.friends.iter().all(Tally::is_empty)
            && attracts.iter().all(|it| self.cluster.selects(it, self.company));
        let has_friend = |(term, tally): (&PodTerm, &Tally<'_>)| {
            labels.get(&term.key).is_some_and(|it| is_first || tally.contains_key(&**it))
        };
        self.pinned.is_none_or(|it| it == node)
            && attracts.iter().zip(&self.friends).all(has_friend)
            && (self.banned.is_empty() || labels.iter().all(|(key, it)| !self.banned.contains(&(key, it))))
    }

    /// Whether each pod keeps the next off its node.
    pub fn is_shy(&self) -> bool {
        self.company.repels.iter().any(|it| self.cluster.selects(it, self.company))
    }

    /// Puts one more pod there, if it may go there.
    pub fn add(&mut self, node: NodeId) -> bool {
        let Some(labels) = self.labels(node).filter(|_| self.may_allow(node)) else { return false };
        let (cluster, company) = (self.cluster, self.company);
        let own = |spread: &Spread| u32::from(cluster.selects(&spread.term, company));
        let is_even = |(spread, tally): (&Spread, &Tally<'_>)| {
            let Some(value) = labels.get(&spread.term.key) else { return false };
            let count = tally.get(&**value).unwrap_or(&0) + own(spread);
            let Some(least) = count.checked_sub(spread.max_skew).filter(|it| *it > 0) else { return true };
            tally.len() >= spread.min_domains as usize && tally.values().all(|it| *it >= least)
        };
        if !company.spreads.iter().zip(&self.spreads).all(is_even) {
            return false;
        }
        for (spread, tally) in company.spreads.iter().zip(&mut self.spreads) {
            *tally.entry(&labels[&spread.term.key]).or_default() += own(spread);
        }
        self.meet(labels, company);
        self.pinned = self.pinned.or(self.pins.then_some(node));
        true
    }
}
