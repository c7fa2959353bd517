//! What is free of a node, and what a pod takes of one, as a few numbers.

/// A card, in the unit of its parts.
pub const CARD: u16 = 1000;

/// How a card is divided. A part can join only others of its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Pool,
    Slots(u32),
    Partitions { by_plugin: bool },
    Replicas,
}

/// Parts of one size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Portion {
    pub way: Way,
    /// Rounded down.
    pub size: u16,
    pub count: u16,
}

/// A card that is in use and has room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opening {
    /// Rounded up, like `largest`, so that what fits is never thought not to.
    pub left: u16,
    /// Of one part.
    pub largest: u16,
    pub way: Way,
}

impl Opening {
    pub fn takes(&self, portion: Portion) -> bool {
        self.way == portion.way && portion.size <= self.largest
    }
}

/// Nodes that have the same are as good as each other.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stock {
    /// The cards that nobody uses.
    pub whole: u16,
    pub cpu: u64,
    pub memory: u64,
    /// Nodes of one class may run the same pods.
    pub class: usize,
    /// All its cards that work.
    pub cards: u16,
    pub is_in_use: bool,
    pub is_emptied: bool,
    /// Sorted.
    pub open: Vec<Opening>,
}

impl Stock {
    /// In cards.
    pub fn free(&self) -> f32 {
        f32::from(self.whole) + self.open.iter().map(|it| f32::from(it.left)).sum::<f32>() / f32::from(CARD)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bite {
    pub cpu: u64,
    pub memory: u64,
    pub whole: u16,
    pub part: Option<Portion>,
}

impl Bite {
    pub fn cards(&self) -> f32 {
        f32::from(self.whole) + self.part.map_or(0.0, |it| f32::from(it.size) * f32::from(it.count) / f32::from(CARD))
    }

    /// If not, it certainly does not.
    pub fn may_fit(&self, stock: &Stock) -> bool {
        self.cpu <= stock.cpu
            && self.memory <= stock.memory
            && self.whole <= stock.whole
            && self.part.is_none_or(|part| self.whole < stock.whole || stock.open.iter().any(|it| it.takes(part)))
    }
}
