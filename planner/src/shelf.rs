//! One copy of what many have in common.

use std::{cmp::Ordering, collections::BTreeSet, sync::Arc};

pub struct Shelf<T> {
    all: BTreeSet<Arc<T>>,
    /// How many were left when the unused were last thrown out.
    kept: usize,
}

impl<T> Default for Shelf<T> {
    fn default() -> Self {
        Self { all: BTreeSet::new(), kept: 0 }
    }
}

impl<T: Ord> Shelf<T> {
    /// The copy that is in use already, if there is one.
    pub fn share(&mut self, item: impl Into<Arc<T>>) -> Arc<T> {
        let item = item.into();
        if let Some(known) = self.all.get(&item) {
            return known.clone();
        }
        if self.all.len() >= 2 * self.kept {
            self.all.retain(|it| Arc::strong_count(it) > 1);
            self.kept = self.all.len();
        }
        self.all.insert(item.clone());
        item
    }
}

/// A key that is ordered by its value, and knows its own copy by the address. Finding two values equal means reading both whole.
#[derive(PartialEq, Eq)]
pub(crate) struct Shared<T: Eq>(pub Arc<T>);

impl<T: Eq> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Ord> Ord for Shared<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) { Ordering::Equal } else { self.0.cmp(&other.0) }
    }
}

impl<T: Ord> PartialOrd for Shared<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equals_are_kept_once_and_not_for_long_after_their_last_use() {
        let mut shelf = Shelf::<u32>::default();
        let first = shelf.share(1);
        (2..100).for_each(|it| assert_eq!(*shelf.share(it), it));
        assert!(Arc::ptr_eq(&first, &shelf.share(1)));
        assert!(shelf.all.len() <= 2);
    }
}
