//! The kubelet's gRPC interfaces. These modules translate, and decide nothing.

pub mod device_plugin;
pub mod dra;
pub mod pod_resources;

use std::{fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use anyhow::{Context, Result};
use berth_proto::grpc;
use tokio::{net::UnixListener, time::sleep};

const POLL: Duration = Duration::from_secs(1);

fn listen(socket: &Path) -> Result<UnixListener> {
    grpc::listen(socket).with_context(|| format!("listening on {}", socket.display()))
}

/// Ends when the file that is at `path` now has been removed or replaced.
fn replaced(path: &Path) -> impl Future<Output = ()> {
    let identity = || fs::metadata(&*path).ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
    let first = identity();
    async move {
        while first.is_some() && identity() == first {
            sleep(POLL).await;
        }
    }
}
