//! Answers the planner's questions about selectors, and remembers the answers while they hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use berth_api::{device, inventory::Inventory};
use berth_layout::Part;

use crate::selector::{Evaluator, Selector};

#[derive(Default)]
pub struct Selectors {
    /// By the expression.
    known: BTreeMap<String, Known>,
    /// As of the last pass, by the node's name.
    inventories: BTreeMap<String, Arc<Inventory>>,
    used: BTreeSet<String>,
}

struct Known {
    /// One that cannot be compiled accepts nothing.
    selector: Option<Selector>,
    /// By node, then by card and part.
    answers: BTreeMap<String, BTreeMap<(usize, Part), bool>>,
}

pub struct Pass<'a> {
    all: &'a mut Selectors,
    evaluator: Evaluator,
    /// In the planner's order.
    nodes: Vec<String>,
    /// The expressions of each of the planner's selectors.
    sets: Vec<Vec<String>>,
}

impl Selectors {
    pub fn begin(&mut self, inventories: BTreeMap<String, Arc<Inventory>>) -> Pass<'_> {
        let is_same = |node: &String| {
            self.inventories.get(node).zip(inventories.get(node)).is_some_and(|(old, new)| Arc::ptr_eq(old, new))
        };
        self.known.retain(|expression, _| self.used.contains(expression));
        self.known.values_mut().for_each(|known| known.answers.retain(|node, _| is_same(node)));
        let nodes = inventories.keys().cloned().collect();
        (self.inventories, self.used) = (inventories, BTreeSet::new());
        Pass { all: self, evaluator: Evaluator::default(), nodes, sets: Vec::new() }
    }
}

impl Pass<'_> {
    /// The planner's number for a request with these expressions. Like requests get the same.
    pub fn selector(&mut self, expressions: Vec<String>) -> usize {
        self.sets.iter().position(|known| *known == expressions).unwrap_or_else(|| {
            for expression in &expressions {
                self.all.used.insert(expression.clone());
                self.all.known.entry(expression.clone()).or_insert_with(|| {
                    let report =
                        |error: &String| tracing::warn!(expression, error, "no layout is chosen for this selector");
                    Known { selector: Selector::compile(expression).inspect_err(report).ok(), answers: BTreeMap::new() }
                });
            }
            self.sets.push(expressions);
            self.sets.len() - 1
        })
    }
}

impl berth_planner::layouts::Selectors for Pass<'_> {
    fn accepts(&mut self, selector: usize, node: usize, card: usize, part: Part) -> bool {
        let node = &self.nodes[node];
        let inventory = &self.all.inventories[node];
        let accelerator = &inventory.accelerators[card];
        let kind = &inventory.types[accelerator.r#type];
        // Parts that differ only in their place look alike.
        let part = match part {
            Part::Mig(partition) => Part::Mig(berth_layout::mig::Partition { start: 0, ..partition }),
            Part::Slot { of, .. } => Part::Slot { index: 0, of },
            other => other,
        };
        self.sets[selector].iter().all(|expression| {
            let Some(Known { selector: Some(selector), answers }) = self.all.known.get_mut(expression) else {
                return false;
            };
            *answers.entry(node.clone()).or_default().entry((card, part)).or_insert_with(|| {
                let attributes = kind.attributes.clone().into_iter().chain(accelerator.attributes.clone()).collect();
                let device = device::describe(&accelerator.name, &kind.model, attributes, part);
                self.evaluator.accepts(selector, device::driver(kind.model.kind), &device)
            })
        })
    }
}
