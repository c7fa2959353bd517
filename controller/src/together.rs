//! Runs the controller's endless parts on one task.

/// Like `join!`, but polls only the part that was woken. The parts are large, and one or another is woken for each event.
macro_rules! together {
    ($($part:expr),+ $(,)?) => {{
        use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
        FuturesUnordered::from_iter([$($part.map(drop).boxed_local()),+]).collect::<()>()
    }};
}

pub(crate) use together;
