//! What devices the cluster has, as far as that decides what a request costs.
//!
//! Which device the scheduler will take is not known, so a request costs as much as the dearest that it accepts.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
};

use berth_api::{
    device,
    inventory::{Inventory, Type},
    names::{GPU_DRIVER, INVENTORY_ANNOTATION},
};
use berth_layout::{Kind, Part, SHARED_GPU_RESOURCE, mig::Partition};
use berth_planner::Amount;
use k8s_openapi::{
    api::resource::v1::{Device, ResourceSlice},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::selector::{Evaluator, STACK, Selector};

const REPLICAS_LABEL: &str = "nvidia.com/gpu.replicas";
const WHOLE: Amount = Amount(1000);

/// A kind of card, and into how many shares and replicas its node cuts it.
#[derive(Clone, PartialEq)]
struct Card {
    kind: Type,
    slots: u32,
    replicas: Option<u32>,
}

#[derive(PartialEq)]
struct Slice {
    driver: String,
    pool: String,
    /// In JSON, which is the smaller. Of GPUs, whose layouts change, only the cards' names.
    devices: String,
}

/// Users write the selectors, so a table of answers is emptied when it has this many.
const MOST_KEPT: usize = 1024;

#[derive(Default)]
pub struct Catalog {
    /// Each once, with the nodes that have it.
    cards: Vec<(Card, BTreeSet<String>)>,
    slices: BTreeMap<String, Slice>,
    /// By a request's selectors: how many devices of each slice they accept.
    counts: BTreeMap<Vec<String>, BTreeMap<String, u64>>,
    parts: BTreeMap<(Vec<String>, Option<u64>), Amount>,
}

impl Catalog {
    /// Like the other setter, returns whether any cost may have changed.
    pub fn set_node(&mut self, name: &str, node: Option<&ObjectMeta>) -> bool {
        let text = node.and_then(|it| it.annotations.as_ref()?.get(INVENTORY_ANNOTATION));
        let inventory =
            text.and_then(|it| serde_json::from_str(it).ok()).filter(Inventory::is_sound).unwrap_or_default();
        let replicas = node.and_then(|it| it.labels.as_ref()?.get(REPLICAS_LABEL)?.parse().ok()).filter(|it| *it > 1);
        let mut is_new = false;
        self.cards.iter_mut().for_each(|(_, nodes)| _ = nodes.remove(name));
        for kind in inventory.types.into_iter().filter(|it| it.model.kind == Kind::Gpu) {
            let card = Card { kind, slots: inventory.slots, replicas };
            match self.cards.iter_mut().find(|it| it.0 == card) {
                Some((_, nodes)) => _ = nodes.insert(name.into()),
                None => (is_new, _) = (true, self.cards.push((card, [name.into()].into()))),
            }
        }
        let has_changed = self.cards.extract_if(.., |(_, nodes)| nodes.is_empty()).count() > 0 || is_new;
        self.parts.retain(|_, _| !has_changed);
        has_changed
    }

    pub fn set_slice(&mut self, name: String, slice: Option<ResourceSlice>) -> bool {
        let new = slice.map(|ResourceSlice { spec, .. }| {
            let card = |device: &Device| String::from_iter(device.name.split('-').take(2));
            let devices = match spec.devices.unwrap_or_default() {
                all if spec.driver == GPU_DRIVER => serde_json::json!(BTreeSet::from_iter(all.iter().map(card))),
                all => serde_json::json!(all),
            };
            Slice { driver: spec.driver, pool: spec.pool.name, devices: devices.to_string() }
        });
        if self.slices.get(&name) == new.as_ref() {
            return false;
        }
        self.slices.remove(&name);
        self.counts.values_mut().for_each(|counts| _ = counts.remove(&name));
        self.slices.extend(new.map(|slice| (name, slice)));
        true
    }

    /// The most GPUs that one node offers any part of.
    pub fn most_gpus(&self) -> Option<u64> {
        let mut pools = BTreeMap::<_, BTreeSet<String>>::new();
        for slice in self.slices.values().filter(|it| it.driver == GPU_DRIVER) {
            pools
                .entry(&slice.pool)
                .or_default()
                .extend(serde_json::from_str::<Vec<_>>(&slice.devices).unwrap_or_default());
        }
        pools.values().map(|cards| cards.len() as u64).max().filter(|most| *most > 0)
    }

    /// The most devices of one pool that the selectors accept.
    pub fn most(&mut self, selectors: &[String]) -> Option<u64> {
        if self.counts.len() >= MOST_KEPT {
            self.counts.clear();
        }
        let counts = self.counts.entry(selectors.into()).or_default();
        let unknown = Vec::from_iter(self.slices.iter().filter(|(name, _)| !counts.contains_key(*name)));
        counts.extend(with_selectors(selectors, !unknown.is_empty(), |accepts| {
            let count = |Slice { driver, devices, .. }: &Slice| {
                let devices = serde_json::from_str::<Vec<Device>>(devices).unwrap_or_default();
                devices.iter().filter(|device| accepts(driver, device)).count() as u64
            };
            Vec::from_iter(unknown.iter().map(|(name, slice)| ((*name).clone(), count(slice))))
        }));
        let mut pools = BTreeMap::<_, u64>::new();
        self.slices.iter().for_each(|(name, it)| *pools.entry((&it.driver, &it.pool)).or_default() += counts[name]);
        pools.into_values().max().filter(|most| *most > 0)
    }

    /// How much of a GPU a partition or a share is. One that no known card has counts as a whole GPU.
    pub fn part(&mut self, selectors: &[String], memory: Option<u64>) -> Amount {
        if self.parts.len() >= MOST_KEPT {
            self.parts.clear();
        }
        let cards = &self.cards;
        *self.parts.entry((selectors.into(), memory)).or_insert_with(|| {
            let dearest = with_selectors(selectors, true, |accepts| {
                let parts = cards.iter().flat_map(|(card, _)| card.parts(memory).map(move |it| (&card.kind, it)));
                let describe =
                    |kind: &Type, part| device::describe("gpu-0", &kind.model, kind.attributes.clone(), part);
                parts.filter(|(kind, (part, _))| accepts(GPU_DRIVER, &describe(kind, *part))).map(|it| it.1.1).max()
            });
            dearest.unwrap_or(WHOLE)
        })
    }

    /// The same for a limit of the device plugin. `None` for one that is no part of a GPU.
    pub fn part_by_name(&self, resource: &str) -> Option<Amount> {
        let of_card = |card: &Card| match resource {
            SHARED_GPU_RESOURCE => Some(Amount(1000 / u128::from(card.replicas?))),
            _ => {
                let is_meant =
                    |part: Part| part.partition().is_some_and(|it| it.resource(&card.kind.model.profiles) == resource);
                card.parts(None).find(|it| is_meant(it.0)).map(|it| it.1)
            }
        };
        let is_part = resource == SHARED_GPU_RESOURCE || resource.starts_with(berth_layout::MIG_RESOURCE);
        is_part.then(|| self.cards.iter().filter_map(|it| of_card(&it.0)).max().unwrap_or(WHOLE))
    }
}

impl Card {
    /// Each with its part of the card's memory, rounded down to a thousandth. A share has `memory`, or that of one slot.
    fn parts(&self, memory: Option<u64>) -> impl Iterator<Item = (Part, Amount)> {
        let model = &self.kind.model;
        let of = |part: u64, whole: u64| Amount((u128::from(part) * 1000 / u128::from(whole.max(1))).clamp(1, 1000));
        let slices = model.profiles.iter().map(|it| it.size).max().unwrap_or(0);
        let partition = move |it: Partition| (Part::Mig(it), of(it.size.into(), slices.into()));
        let share = memory.or(model.slot_memory(self.slots)).zip(model.memory).map(|(part, whole)| of(part, whole));
        let share = (Part::Pool { slots: self.slots }, share.unwrap_or_else(|| of(1, self.slots.into())));
        model.profiles.iter().map(move |it| partition(it.at(0))).chain([share])
    }
}

/// `work` is told whether they all accept a device of a driver. One that cannot be compiled accepts nothing.
fn with_selectors<T: Default + Send>(
    expressions: &[String],
    is_needed: bool,
    work: impl FnOnce(&dyn Fn(&str, &Device) -> bool) -> T + Send,
) -> T {
    let run = || {
        let (selectors, evaluator) =
            (Vec::from_iter(expressions.iter().map(|it| Selector::compile(it))), Evaluator::default());
        work(&|driver, device| {
            selectors.iter().all(|it| it.as_ref().is_ok_and(|it| evaluator.accepts(it, driver, device)))
        })
    };
    let on_large_stack =
        || thread::scope(|scope| thread::Builder::new().stack_size(STACK).spawn_scoped(scope, run).ok()?.join().ok());
    is_needed.then(on_large_stack).flatten().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_to_ever_new_selectors_do_not_pile_up() {
        let mut catalog = Catalog::default();
        for count in 0..=MOST_KEPT as u64 {
            catalog.most(&[format!("{count} > 0")]);
            catalog.part(&[], Some(count));
        }
        assert_eq!((catalog.counts.len(), catalog.parts.len()), (1, 1));
    }
}
