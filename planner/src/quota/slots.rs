//! Numbers for slots, so that the arithmetic of quota compares no names.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::{Admission, Slot};

pub type SlotId = usize;

#[derive(Default)]
pub struct Slots {
    ids: BTreeMap<Slot, SlotId>,
    all: Vec<Slot>,
}

impl Slots {
    pub fn id(&mut self, slot: &Slot) -> SlotId {
        if let Some(id) = self.find(slot) {
            return id;
        }
        self.ids.insert(slot.clone(), self.all.len());
        self.all.push(slot.clone());
        self.all.len() - 1
    }

    pub fn find(&self, slot: &Slot) -> Option<SlotId> {
        self.ids.get(slot).copied()
    }

    pub fn all(&self) -> &[Slot] {
        &self.all
    }

    pub fn load(&mut self, admission: &Admission) -> Load {
        admission.usage().map(|(slot, amount)| (self.id(slot), amount.signed())).collect()
    }
}

/// Amounts, each of another slot.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Load(SmallVec<[(SlotId, i128); 1]>);

impl Load {
    pub fn iter(&self) -> impl Iterator<Item = &(SlotId, i128)> {
        self.0.iter()
    }

    pub fn get(&self, slot: SlotId) -> Option<i128> {
        self.iter().find(|it| it.0 == slot).map(|it| it.1)
    }

    pub fn add(&mut self, slot: SlotId, amount: i128) {
        match self.0.iter_mut().find(|it| it.0 == slot) {
            Some((_, sum)) => *sum += amount,
            None => self.0.push((slot, amount)),
        }
    }

    /// What it has more of than `other`.
    pub fn beyond(&self, other: &Self) -> Self {
        Self(self.iter().map(|&(slot, amount)| (slot, (amount - other.get(slot).unwrap_or(0)).max(0))).collect())
    }

    pub fn uses_any(&self, slots: &[SlotId]) -> bool {
        self.iter().any(|(slot, amount)| *amount > 0 && slots.contains(slot))
    }
}

impl FromIterator<(SlotId, i128)> for Load {
    fn from_iter<I: IntoIterator<Item = (SlotId, i128)>>(amounts: I) -> Self {
        let mut load = Self::default();
        amounts.into_iter().for_each(|(slot, amount)| load.add(slot, amount));
        load
    }
}
