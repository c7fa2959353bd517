//! How well nodes are used.

use std::collections::BTreeMap;

use super::{
    Cluster,
    gauge::{CPU, MEMORY, plain},
};
use crate::{Key, Labels, Name};

/// All in cards, apart from the nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fill {
    pub cards: f64,
    pub allocated: f64,
    /// Free on nodes that are in use, and of no use to the pods that have been seen, on average over those.
    pub stranded: f64,
    /// Those that have cards.
    pub nodes: usize,
    pub nodes_in_use: usize,
    /// A lower bound: the largest nodes would have to be filled to the brim.
    pub fewest_nodes: usize,
}

/// Cards, CPU and memory.
type Amounts = [f64; 3];

/// One node, or one tenant's part of it.
#[derive(Clone, Copy)]
struct Share {
    all: Amounts,
    used: Amounts,
    stranded: f64,
    is_in_use: bool,
}

fn fill(shares: &[Share]) -> Fill {
    let in_use = || shares.iter().filter(|it| it.is_in_use);
    let fewest = |resource: usize| {
        let mut sizes = Vec::from_iter(shares.iter().map(|it| it.all[resource]));
        sizes.sort_by(|one, other| other.total_cmp(one));
        let needed: f64 = in_use().map(|it| it.used[resource]).sum();
        let before = sizes.iter().scan(0.0, |sum, size| Some(std::mem::replace(sum, *sum + size)));
        before.take_while(|sum| sum + 1e-3 < needed).count()
    };
    let sum = |of: fn(&Share) -> f64| in_use().map(of).fold(0.0, |sum, it| sum + it);
    Fill {
        cards: shares.iter().fold(0.0, |sum, it| sum + it.all[0]),
        allocated: sum(|it| it.used[0]),
        stranded: sum(|it| it.stranded),
        nodes: shares.len(),
        nodes_in_use: in_use().count(),
        fewest_nodes: (0..3).map(fewest).max().unwrap_or(0),
    }
}

impl Cluster {
    /// By node; `None` for one with no cards.
    fn shares(&mut self) -> Vec<Option<Share>> {
        self.open_market(None);
        let share = |id: usize| {
            let (stock, node) = (self.market.stock(id).filter(|it| it.cards > 0)?, self.sites[id].node.as_ref()?);
            let [cpu, memory] =
                [CPU, MEMORY].map(|it| node.allocatable.get(it).map_or(0, |all| plain(it, *all)) as f64);
            let (all, free) =
                ([stock.cards.into(), cpu, memory], [stock.free().into(), stock.cpu as f64, stock.memory as f64]);
            let (used, stranded) = (std::array::from_fn(|at| all[at] - free[at]), self.market.prices.stranded(stock));
            Some(Share { all, used, stranded: stranded.into(), is_in_use: stock.is_in_use })
        };
        (0..self.sites.len()).map(share).collect()
    }

    /// For the nodes that have each set of labels.
    pub fn fills<'a>(&mut self, selectors: impl Iterator<Item = &'a Labels>) -> Vec<Fill> {
        let shares = self.shares();
        let of = |labels: &Labels| {
            let nodes =
                self.sites.iter().zip(&shares).filter_map(|(site, share)| Some((site.node.as_ref()?, (*share)?)));
            let own = nodes.filter(|it| labels.iter().all(|(key, value)| it.0.labels.get(key) == Some(value)));
            fill(&Vec::from_iter(own.map(|it| it.1)))
        };
        selectors.map(of).collect()
    }

    /// For the gangs of each owner, on the nodes where they are. What is stranded on a node is split by the cards held.
    pub fn fills_by(&mut self, owners: &BTreeMap<&Key, &Name>) -> BTreeMap<Name, Fill> {
        let mut all = BTreeMap::<Name, Vec<Share>>::new();
        for (id, share) in self.shares().into_iter().enumerate().filter_map(|(id, it)| Some((id, it?))) {
            let seats = self.sites[id].seats.iter().filter(|it| it.is_open);
            let seats =
                Vec::from_iter(seats.filter_map(|it| Some((*owners.get(&**it.gang.as_ref()?)?, it.ask.clone()))));
            let mut used = BTreeMap::<&Name, Amounts>::new();
            for (owner, ask) in seats {
                let bite = self.bite_on(&ask.needs, id).unwrap_or_default();
                let more = [bite.cards().into(), bite.cpu as f64, bite.memory as f64];
                used.entry(owner).or_default().iter_mut().zip(more).for_each(|(sum, it)| *sum += it);
            }
            for (owner, used) in used {
                let stranded = share.stranded * (used[0] / share.used[0].max(1e-3)).min(1.0);
                all.entry(owner.clone()).or_default().push(Share { used, stranded, ..share });
            }
        }
        all.into_iter().map(|(owner, shares)| (owner, fill(&shares))).collect()
    }
}
