//! Has a thread that is woken very often take several events at each waking.
//!
//! Between two events other programs have had the core, and filling its caches again costs more than the event.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

/// Between wakings, on average, after a burst. No event waits for longer.
const INTERVAL: Duration = Duration::from_millis(10);
const BURST: u32 = 300;

/// When the wakings so far would have ended, at the allowed rate.
struct Naps(Instant);

impl Naps {
    fn take(&mut self, now: Instant) -> Duration {
        let limit = now + INTERVAL * BURST;
        self.0 = self.0.clamp(now, limit) + INTERVAL;
        self.0.saturating_duration_since(limit)
    }
}

/// For a runtime to call when it has nothing more to do.
pub fn before_waiting() -> impl Fn() + Send + Sync {
    let naps = Mutex::new(Naps(Instant::now()));
    move || {
        let nap = naps.lock().unwrap_or_else(PoisonError::into_inner).take(Instant::now());
        std::thread::sleep(nap);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_run_of_wakings_is_slowed_and_none_for_long() {
        let mut now = Instant::now();
        let mut naps = Naps(now);
        let mut run = |count, work| {
            Vec::from_iter((0..count).map(|_| {
                let nap = naps.take(now + work);
                now += work + nap;
                nap.as_millis()
            }))
        };
        assert_eq!(run(1000, INTERVAL), [0; 1000]);
        assert_eq!(run(BURST - 1, Duration::ZERO), [0; BURST as usize - 1]);
        assert_eq!(run(3, Duration::from_millis(2)), [8; 3]);
        assert_eq!(run(2, 2 * INTERVAL), [0; 2]);
    }
}
