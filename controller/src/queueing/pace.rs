//! Has cosmetic writes make way while admissions pour out, or the API server pushes back.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use crate::bucket::Bucket;

/// Between urgent writes, on average. More of them are a flood.
const FLOOD_INTERVAL: Duration = Duration::from_millis(50);
const FLOOD_BURST: u32 = 40;
/// A write that takes longer has waited in the API server's queue, or has been told to try again.
const SLOW: Duration = Duration::from_secs(1);
/// From the last sign of either.
const BUSY_TIME: Duration = Duration::from_secs(2);
/// Between the writes of one lane, while it makes way.
const TRICKLE: Duration = Duration::from_millis(200);

pub struct Pace {
    urgent: RefCell<Bucket>,
    busy_until: Cell<Instant>,
}

/// When its next write may begin, while it makes way.
pub struct Lane(Cell<Instant>);

impl Default for Lane {
    fn default() -> Self {
        Self(Instant::now().into())
    }
}

impl Default for Pace {
    fn default() -> Self {
        let now = Instant::now();
        Self { urgent: Bucket::new(FLOOD_INTERVAL, FLOOD_BURST, now.into()).into(), busy_until: now.into() }
    }
}

impl Pace {
    pub fn note_urgent(&self) {
        let now = Instant::now();
        if !self.urgent.borrow_mut().add(now.into()).is_zero() {
            self.busy_until.set(now + BUSY_TIME);
        }
    }

    pub fn note_answer(&self, began: Instant, is_overloaded: bool) {
        if is_overloaded || began.elapsed() > SLOW {
            self.busy_until.set(Instant::now() + BUSY_TIME);
        }
    }

    pub async fn make_way(&self, Lane(next): &Lane) {
        let now = Instant::now();
        if now < self.busy_until.get() {
            let turn = next.get().max(now);
            next.set(turn + TRICKLE);
            sleep_until(turn).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    /// In milliseconds.
    async fn time_of_five(pace: &Pace) -> u128 {
        let (lane, began) = (Lane::default(), Instant::now());
        for _ in 0..5 {
            pace.make_way(&lane).await;
        }
        began.elapsed().as_millis()
    }

    #[tokio::test(start_paused = true)]
    async fn cosmetic_writes_trickle_during_a_flood_and_not_for_a_steady_flow() {
        let pace = Pace::default();
        for _ in 0..500 {
            pace.note_urgent();
            sleep(FLOOD_INTERVAL).await;
        }
        assert_eq!(time_of_five(&pace).await, 0);
        (0..FLOOD_BURST).for_each(|_| pace.note_urgent());
        assert_eq!(time_of_five(&pace).await, 0);
        pace.note_urgent();
        assert_eq!(time_of_five(&pace).await, 800);
        sleep(BUSY_TIME).await;
        assert_eq!(time_of_five(&pace).await, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn they_trickle_after_a_slow_answer_or_a_refusal() {
        for (time, is_overloaded, expected) in [(SLOW, false, 0), (2 * SLOW, false, 800), (Duration::ZERO, true, 800)] {
            let (pace, began) = (Pace::default(), Instant::now());
            sleep(time).await;
            pace.note_answer(began, is_overloaded);
            assert_eq!(time_of_five(&pace).await, expected);
        }
    }
}
