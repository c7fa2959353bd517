//! A layout: how a card is cut, and which of the kubelet's two interfaces serves it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    MAX_COPIES, Model, Offer, Part,
    mig::{self, Partitions},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub cut: Cut,
    /// Absent for DRA.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Plugin>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cut {
    #[default]
    Whole,
    /// So many equal shares.
    Slots(u32),
    /// Shares of any size, until the memory is spoken for. A claim that names none gets one part in `slots`.
    Pool { slots: u32 },
    /// MIG instances that someone else made, and that are left alone.
    Existing(Partitions),
    /// MIG instances that exist for as long as the layout does.
    Static(Partitions),
    /// MIG instances that exist only while they are claimed.
    OnClaim(Partitions),
    /// The whole card, a pool and every placement at once, as far as each is set. The scheduler's counters keep
    /// them apart.
    Any { whole: bool, pool: Option<u32>, mig: bool },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plugin {
    /// Whether partitions go by the whole card's resource name.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub single: bool,
    /// By the resource name that the device would have without them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub replicas: BTreeMap<String, Replicas>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replicas {
    pub count: u32,
    pub resource: String,
    pub mps: bool,
    /// Whether a container that asks for several is refused.
    pub one_only: bool,
}

impl Cut {
    fn slots(&self) -> Option<u32> {
        match *self {
            Self::Slots(slots) | Self::Pool { slots } | Self::Any { pool: Some(slots), .. } => Some(slots),
            _ => None,
        }
    }

    /// Those that it lists.
    pub fn partitions(&self) -> Option<&Partitions> {
        match self {
            Self::Existing(partitions) | Self::Static(partitions) | Self::OnClaim(partitions) => Some(partitions),
            _ => None,
        }
    }

    /// In the order in which first-fit should try them.
    pub fn parts(&self, model: &Model) -> Vec<Part> {
        let placements = || mig::in_order(&model.profiles);
        match self {
            Self::Whole => vec![Part::Whole],
            Self::Slots(of) => (0..*of).map(|index| Part::Slot { index, of: *of }).collect(),
            Self::Pool { slots } => vec![Part::Pool { slots: *slots }],
            Self::Existing(partitions) | Self::Static(partitions) | Self::OnClaim(partitions) => {
                let (order, mut listed) = (placements(), Vec::from_iter(partitions.iter().copied()));
                listed.sort_by_key(|partition| order.iter().position(|it| *it == partition.instance()));
                listed.into_iter().map(Part::Mig).collect()
            }
            Self::Any { whole, pool, mig } => {
                let undivided = whole.then_some(Part::Whole).into_iter().chain(pool.map(|slots| Part::Pool { slots }));
                undivided.chain(placements().into_iter().filter(|_| *mig).map(Part::Mig)).collect()
            }
        }
    }
}

impl Layout {
    pub fn by_dra(cut: Cut) -> Self {
        Self { cut, plugin: None }
    }

    pub fn by_plugin(cut: Cut) -> Self {
        Self { cut, plugin: Some(Plugin::default()) }
    }

    pub fn offers(&self, model: &Model) -> Vec<Offer> {
        let parts = self.cut.parts(model).into_iter();
        let Some(plugin) = &self.plugin else { return parts.map(Offer::by_dra).collect() };
        let offers = |part| {
            let resource = plugin.resource(model, part);
            let replica = |replicas: &Replicas, index| Offer {
                part,
                resource: Some(replicas.resource.clone()),
                replica: Some(index),
                mps: replicas.mps.then_some(replicas.count),
            };
            match plugin.replicas.get(&resource) {
                Some(replicas) => (0..replicas.count).map(|index| replica(replicas, index)).collect(),
                None => vec![Offer { resource: Some(resource), ..Offer::by_dra(part) }],
            }
        };
        parts.flat_map(offers).collect()
    }

    /// Whether its numbers of shares and replicas are within the limit.
    pub fn is_bounded(&self) -> bool {
        let replicas = self.plugin.iter().flat_map(|plugin| plugin.replicas.values()).map(|replicas| replicas.count);
        replicas.chain(self.cut.slots()).all(|copies| (1..=MAX_COPIES).contains(&copies))
    }

    /// Whether an MPS daemon has the whole card, for its replicas.
    pub fn is_whole_under_mps(&self) -> bool {
        self.cut == Cut::Whole && self.plugin.iter().flat_map(|plugin| plugin.replicas.values()).any(|it| it.mps)
    }

    /// Says why no card of this model could have it.
    pub fn check(&self, model: &Model) -> Result<(), String> {
        if !self.is_bounded() {
            return Err(format!("a device has from 1 to {MAX_COPIES} shares"));
        }
        if self.cut.slots().is_some_and(|slots| model.slot_memory(slots).is_none_or(|memory| memory == 0)) {
            return Err("it has no memory to share beyond the headroom".into());
        }
        match &self.cut {
            Cut::Static(all) | Cut::OnClaim(all) if !mig::fit(&model.profiles, all.iter().copied()) => {
                Err("it has no room for those MIG partitions".into())
            }
            Cut::Whole | Cut::Existing(_) | Cut::Static(_) => Ok(()),
            _ if self.plugin.is_some() => Err("only DRA serves shares, and partitions that are made on claim".into()),
            _ => Ok(()),
        }
    }

    /// For people.
    pub fn describe(&self, model: &Model) -> String {
        let list = |partitions: &Partitions| {
            let mut counts = BTreeMap::<_, u32>::new();
            partitions.iter().for_each(|partition| *counts.entry(partition.name(&model.profiles)).or_default() += 1);
            let counts = Vec::from_iter(counts.iter().map(|(name, count)| format!("{count} x {name}")));
            if counts.is_empty() { "no partition".into() } else { counts.join(" + ") }
        };
        let cut = match &self.cut {
            Cut::Whole => "whole".into(),
            Cut::Slots(slots) => format!("{slots} shares"),
            Cut::Pool { .. } => "shares by memory".into(),
            Cut::Existing(partitions) => format!("existing {}", list(partitions)),
            Cut::Static(partitions) => list(partitions),
            Cut::OnClaim(partitions) => format!("{} on claim", list(partitions)),
            Cut::Any { whole, pool, mig } => {
                let ways = [(*whole, "whole"), (pool.is_some(), "shared"), (*mig, "partitioned")];
                Vec::from_iter(ways.into_iter().filter(|(open, _)| *open).map(|(_, way)| way)).join(" or ")
            }
        };
        let Some(plugin) = &self.plugin else { return format!("{cut} by DRA") };
        let replicas = plugin.replicas.values().map(|Replicas { count, resource, mps, .. }| {
            format!(" as {count} {} replicas of {resource}", if *mps { "MPS" } else { "time-sliced" })
        });
        format!("{cut} by device plugin{}", String::from_iter(replicas))
    }
}

impl Plugin {
    /// Before any renaming of replicas.
    pub fn resource(&self, model: &Model, part: Part) -> String {
        match part {
            Part::Mig(partition) if !self.single => partition.resource(&model.profiles),
            _ => model.kind.resource().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::h100;

    #[test]
    fn partitions_are_named_by_the_strategy_and_replicated_by_that_name() {
        let model = h100();
        let mut layout = Layout::by_plugin(Cut::Static(mig::arrange(&model.profiles, &[].into(), &[20, 9]).unwrap()));
        let resources =
            |layout: &Layout| Vec::from_iter(layout.offers(&model).into_iter().filter_map(|it| it.resource));
        assert_eq!(resources(&layout), ["nvidia.com/mig-1g.10gb.me", "nvidia.com/mig-3g.40gb"]);

        let replicas = Replicas { count: 2, resource: "nvidia.com/x".into(), mps: false, one_only: false };
        layout.plugin.as_mut().unwrap().replicas.insert("nvidia.com/mig-3g.40gb".into(), replicas);
        assert_eq!(resources(&layout), ["nvidia.com/mig-1g.10gb.me", "nvidia.com/x", "nvidia.com/x"]);
        layout.plugin.as_mut().unwrap().single = true;
        assert_eq!(resources(&layout), ["nvidia.com/gpu"; 2]);
    }

    #[test]
    fn an_impossible_layout_says_why() {
        let (model, all) = (h100(), mig::in_order(&h100().profiles).into_iter().collect());
        assert!(Layout::by_dra(Cut::Slots(4)).check(&model).is_ok());
        assert!(Layout::by_dra(Cut::Slots(4)).check(&Model::default()).unwrap_err().contains("no memory"));
        assert!(Layout::by_dra(Cut::Slots(u32::MAX)).check(&model).unwrap_err().contains("1 to 1024"));
        assert!(Layout::by_plugin(Cut::Slots(4)).check(&model).unwrap_err().contains("only DRA"));
        assert!(Layout::by_dra(Cut::OnClaim(all)).check(&model).unwrap_err().contains("no room"));
    }
}
