//! Has a thread that is woken very often take several events at each waking.
//!
//! Between two events other programs have had the core, and filling its caches again costs more than the event.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use crate::bucket::Bucket;

/// Between wakings, on average, after a burst. No event waits for longer.
const INTERVAL: Duration = Duration::from_millis(10);
const BURST: u32 = 300;

/// For a runtime to call when it has nothing more to do.
pub fn before_waiting() -> impl Fn() + Send + Sync {
    let wakings = Mutex::new(Bucket::new(INTERVAL, BURST, Instant::now()));
    move || {
        let nap = wakings.lock().unwrap_or_else(PoisonError::into_inner).add(Instant::now());
        std::thread::sleep(nap);
    }
}
