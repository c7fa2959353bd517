//! Keeps one step of concurrent work in the order in which the work began.

use std::collections::BTreeSet;

use tokio::sync::watch;

#[derive(Default)]
pub struct Line(watch::Sender<BTreeSet<u64>>);

/// Those behind it wait until it is dropped.
pub struct Place<'a> {
    line: &'a Line,
    number: u64,
}

impl Line {
    pub fn join(&self) -> Place<'_> {
        let mut number = 0;
        self.0.send_modify(|all| {
            number = all.last().map_or(0, |last| last + 1);
            all.insert(number);
        });
        Place { line: self, number }
    }
}

impl Place<'_> {
    /// Waits until it is the first.
    pub async fn turn(&self) {
        _ = self.line.0.subscribe().wait_for(|all| all.first() == Some(&self.number)).await;
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.line.0.send_modify(|all| _ = all.remove(&self.number));
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn one_that_leaves_early_lets_nobody_overtake() {
        let (line, has_turn) = (Line::default(), |it: &Place<'_>| it.turn().now_or_never().is_some());
        let [first, second, third] = [(); 3].map(|()| line.join());
        drop(second);
        let fourth = line.join();
        assert_eq!([&first, &third, &fourth].map(has_turn), [true, false, false]);
        drop(first);
        assert_eq!([&third, &fourth].map(has_turn), [true, false]);
    }
}
