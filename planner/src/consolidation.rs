//! The rules for moving work that runs, and what comes of them.

use std::{collections::VecDeque, time::Duration};

use crate::{Key, Name, Time};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Consolidation {
    /// Since it was admitted, or last moved.
    pub min_age: Duration,
    /// A node is not worth more moves than this.
    pub pods_per_node: usize,
    pub pods_per_hour: usize,
}

impl Default for Consolidation {
    fn default() -> Self {
        Self { min_age: Duration::from_mins(45), pods_per_node: 3, pods_per_hour: 30 }
    }
}

/// Moves that gain something only together. It needs no other step of its plan.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub gain: Gain,
    pub moves: Vec<Move>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Gain {
    /// With the number of their cards.
    EmptyNodes(Vec<Name>, u32),
    /// For a workload that waits, on these nodes.
    Room(Key, Vec<Name>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    pub workload: Key,
    /// By pod set: the node of each pod.
    pub from: Vec<Vec<Name>>,
    pub to: Vec<Vec<Name>>,
}

impl Step {
    pub fn pods(&self) -> usize {
        self.moves.iter().flat_map(|it| &it.to).map(Vec::len).sum()
    }
}

/// The pods that have been moved in the last hour.
#[derive(Debug, Default)]
pub struct Pace(VecDeque<(Time, usize)>);

impl Pace {
    pub fn allows(&mut self, pods: usize, rules: &Consolidation, now: Time) -> bool {
        self.0.retain(|it| now < it.0 + Duration::from_hours(1));
        self.0.iter().map(|it| it.1).sum::<usize>() + pods <= rules.pods_per_hour
    }

    pub fn count(&mut self, pods: usize, at: Time) {
        self.0.push_back((at, pods));
    }
}
