//! The policies that the planner is compared with. They share none of its code.

use std::collections::{BTreeMap, BTreeSet};

use berth_planner::Time;

use super::{GPU, Machine, Placer, Policy, Size, Spot};

/// FGD knows the commonest sizes, up to this part of all pods.
const TYPICAL: f64 = 0.95;

pub struct Rival {
    policy: Policy,
    is_elastic: bool,
    nodes: Vec<Option<Node>>,
    pods: BTreeMap<usize, (Size, Spot)>,
    /// With its part of them.
    typical: Vec<(Size, f64)>,
}

struct Node {
    machine: Machine,
    free: Free,
    pods: usize,
    /// By typical size: whether the model suits it.
    suits: Vec<bool>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Free {
    cpu: u64,
    memory: u64,
    gpus: Vec<u32>,
}

impl Size {
    fn suits(&self, machine: &Machine) -> bool {
        self.models.is_empty() || self.models.contains(&machine.model)
    }
}

impl Free {
    /// Each choice of GPUs that leaves something different.
    fn choices(&self, size: &Size) -> Vec<Vec<u32>> {
        let fitting = (0..).zip(&self.gpus).filter(|it| *it.1 >= size.share);
        if self.cpu < size.cpu || self.memory < size.memory || fitting.clone().count() < size.gpus as usize {
            return Vec::new();
        }
        match size.gpus {
            1 => fitting.filter(|(at, free)| !self.gpus[..*at as usize].contains(free)).map(|it| vec![it.0]).collect(),
            count => vec![fitting.map(|it| it.0).take(count as usize).collect()],
        }
    }

    fn after(&self, size: &Size, gpus: &[u32]) -> Self {
        let mut after = Self { cpu: self.cpu - size.cpu, memory: self.memory - size.memory, gpus: self.gpus.clone() };
        gpus.iter().for_each(|it| after.gpus[*it as usize] -= size.share);
        after
    }
}

impl Rival {
    pub fn new(policy: Policy, mix: &[Size], is_elastic: bool) -> Self {
        let mut counts = BTreeMap::<Size, f64>::new();
        mix.iter().for_each(|it| *counts.entry(Size { memory: 0, ..it.clone() }).or_default() += 1.0);
        let (mut typical, mut covered) = (Vec::from_iter(counts), 0.0);
        typical.sort_by(|one, other| other.1.total_cmp(&one.1));
        typical.retain(|it| (covered < TYPICAL * mix.len() as f64).then(|| covered += it.1).is_some());
        typical.iter_mut().for_each(|it| it.1 /= covered);
        Self { policy, is_elastic, nodes: Vec::new(), pods: BTreeMap::new(), typical }
    }

    /// The free GPU that a typical pod could not use, on average.
    fn fragments(&self, node: &Node, free: &Free) -> f64 {
        let all: u32 = free.gpus.iter().sum();
        let of_size = |((size, part), suits): (&(Size, f64), &bool)| {
            let small = free.gpus.iter().filter(|it| **it < size.share);
            let could_run = *suits
                && size.gpus > 0
                && size.cpu <= free.cpu
                && free.gpus.len() - small.clone().count() >= size.gpus as usize;
            part * f64::from(if could_run { small.sum() } else { all })
        };
        self.typical.iter().zip(&node.suits).map(of_size).sum()
    }

    /// The best choice of GPUs on a node, with its cost.
    fn weigh(&self, node: &Node, size: &Size) -> Option<(f64, Vec<u32>)> {
        let choices = node.free.choices(size);
        let before = (self.policy == Policy::Fgd && !choices.is_empty()).then(|| self.fragments(node, &node.free));
        let cost = |gpus: &Vec<u32>| {
            let (after, Machine { cpu, memory, gpus: cards, .. }) = (node.free.after(size, gpus), &node.machine);
            let part = |free: u64, all: u64| free as f64 / all.max(1) as f64;
            let (cpu, memory) = (part(after.cpu, *cpu), part(after.memory, *memory));
            let cards = part(after.gpus.iter().sum::<u32>().into(), (cards * GPU).into());
            let on_card = gpus.first().map_or(0.0, |it| f64::from(after.gpus[*it as usize]));
            match (self.policy, before) {
                // Its authors score a node from 0 to 100.
                (_, Some(before)) => {
                    let more = self.fragments(node, &after) - before;
                    (-(100.0 / (1.0 + (more / 1000.0).exp())).floor(), more)
                }
                (Policy::MostAllocated, _) => (10.0 * cards + cpu + memory, on_card),
                (Policy::Spread, _) => (-cards - cpu - memory, on_card),
                _ => (0.0, 0.0),
            }
        };
        let best = choices.into_iter().map(|it| (cost(&it), it)).min_by(|one, other| one.0.1.total_cmp(&other.0.1))?;
        Some((best.0.0 + if self.is_elastic && node.pods == 0 { 1e6 } else { 0.0 }, best.1))
    }
}

impl Placer for Rival {
    fn set_node(&mut self, id: usize, machine: Option<&Machine>) {
        self.nodes.resize_with(self.nodes.len().max(id + 1), || None);
        self.nodes[id] = machine.map(|it| Node {
            free: Free { cpu: it.cpu, memory: it.memory, gpus: vec![GPU; it.gpus as usize] },
            suits: self.typical.iter().map(|(size, _)| size.suits(it)).collect(),
            machine: it.clone(),
            pods: 0,
        });
    }

    fn place(&mut self, pod: usize, size: &Size, _: Time) -> Option<Spot> {
        let mut empty = BTreeSet::new();
        let nodes = self.nodes.iter().enumerate().filter_map(|(id, it)| Some((id, it.as_ref()?)));
        let nodes = nodes
            .filter(|(_, it)| size.suits(&it.machine) && (it.pods > 0 || empty.insert((&it.free, &it.machine.model))));
        let mut costs = nodes.filter_map(|(id, node)| Some((id, self.weigh(node, size)?)));
        let is_first_best = self.policy == Policy::FirstFit && !self.is_elastic;
        let (id, (_, gpus)) =
            if is_first_best { costs.next() } else { costs.min_by(|one, other| one.1.0.total_cmp(&other.1.0)) }?;
        let node = self.nodes[id].as_mut()?;
        (node.free, node.pods) = (node.free.after(size, &gpus), node.pods + 1);
        self.pods.insert(pod, (size.clone(), Spot { node: id, gpus: gpus.clone() }));
        Some(Spot { node: id, gpus })
    }

    fn release(&mut self, pod: usize) {
        let Some((size, spot)) = self.pods.remove(&pod) else { return };
        let Some(Node { free, pods, .. }) = &mut self.nodes[spot.node] else { return };
        (free.cpu, free.memory, *pods) = (free.cpu + size.cpu, free.memory + size.memory, *pods - 1);
        spot.gpus.iter().for_each(|it| free.gpus[*it as usize] += size.share);
    }
}
