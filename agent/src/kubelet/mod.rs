//! The kubelet's gRPC interfaces. These modules translate, and decide nothing.

pub mod device_plugin;
pub mod dra;
mod dra_health;
pub mod pod_resources;
mod preference;

use std::{path::Path, sync::LazyLock, time::Duration};

use anyhow::{Context, Result};
use berth_proto::grpc;
use tokio::{
    net::UnixListener,
    time::{Instant, sleep_until},
};

use crate::files;

const POLL: Duration = Duration::from_secs(1);

fn listen(socket: &Path) -> Result<UnixListener> {
    grpc::listen(socket).with_context(|| format!("listening on {}", socket.display()))
}

/// Ends when the file that is at `path` now has been removed or replaced.
fn replaced(path: &Path) -> impl Future<Output = ()> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let first = files::identity(path);
    async move {
        while first.is_some() && files::identity(path) == first {
            // On the second, so that one wake-up serves every socket.
            sleep_until(*START + Duration::from_secs(START.elapsed().as_secs()) + POLL).await;
        }
    }
}
