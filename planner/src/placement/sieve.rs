//! Tells by counting cards which gangs' leaving could be of any use, as it is far dearer to suppose that they have left.

use std::{collections::BTreeMap, mem};

use berth_layout::is_accelerator;

use super::{Book, Cluster, NodeId, Wish, site::Site};
use crate::{Key, Needs, Pod};

/// Holds each gang back until one of its nodes would have cards enough for a pod.
pub struct Sieve<T> {
    /// The fewest idle cards that a pod needs.
    least: u128,
    /// By node: the cards that those seen so far could free at the most, and who of them is held.
    nodes: BTreeMap<NodeId, (u128, Vec<usize>)>,
    held: Vec<Option<T>>,
}

impl Cluster {
    pub fn sieve<T>(&mut self, wishes: &[Wish]) -> Sieve<T> {
        // Otherwise a pod on another node can be in the way.
        let are_loners = self.are_loners(wishes);
        let needed = wishes.iter().filter(|it| it.count > 0 && are_loners).map(|it| self.fewest_cards(&it.ask.needs));
        Sieve { least: needed.min().unwrap_or(0).into(), nodes: BTreeMap::new(), held: Vec::new() }
    }
}

impl<T> Sieve<T> {
    /// Returns those that are let through now, in the order that they came.
    pub fn pass(&mut self, cluster: &Cluster, gang: &Key, item: T) -> Vec<T> {
        if self.least == 0 {
            return vec![item];
        }
        let (index, mut passed) = (self.held.len(), Vec::new());
        self.held.push(Some(item));
        for id in cluster.nodes_of(gang) {
            let (site, (freed, held)) = (&cluster.sites[id], self.nodes.entry(id).or_default());
            *freed += cards_of(site, gang);
            held.push(index);
            if *freed + site.idle[Book::Soon as usize].0 / 1000 >= self.least {
                passed.extend(mem::take(held));
            }
        }
        passed.sort_unstable();
        passed.into_iter().filter_map(|it| self.held[it].take()).collect()
    }
}

/// At the most. Any device counts as a card.
fn cards_of(site: &Site, gang: &Key) -> u128 {
    let wanted = |needs: &Needs| -> u128 {
        let counts =
            needs.wants.requests.iter().filter_map(|it| it.iter().map(|it| it.count.unwrap_or(u32::MAX)).max());
        counts.map(u128::from).sum()
    };
    let taken = |pod: &Pod| -> u128 {
        let claimed = pod.claims.iter().filter_map(|it| site.claims.get(it)).map(|it| it.devices.len() as u128);
        claimed.chain(pod.requests.iter().filter(|it| is_accelerator(it.0)).map(|it| it.1.0.div_ceil(1000))).sum()
    };
    let seats = Vec::from_iter(site.seats.iter().filter(|it| it.is_open && it.gang.as_deref() == Some(gang)));
    let of_seats = seats
        .iter()
        .map(|it| it.sitter.as_ref().and_then(|it| site.pods.get(it)).map_or(0, taken).max(wanted(&it.ask.needs)));
    let is_loose = |(key, pod): &(&Key, &Pod)| {
        pod.member.iter().any(|it| it.gang == *gang) && seats.iter().all(|it| it.sitter.as_ref() != Some(key))
    };
    of_seats.chain(site.pods.iter().filter(is_loose).map(|it| taken(it.1))).sum()
}
