//! The kubelet's gRPC interfaces. Claims are handed on to [`crate::claims`]; the device plugin chooses and gives its devices here.

pub mod device_plugin;
pub mod dra;
mod dra_health;
pub mod pod_resources;
mod preference;

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use berth_proto::grpc;
use tokio::net::UnixListener;

use crate::{agent::tick, files};

fn listen(socket: &Path) -> Result<UnixListener> {
    grpc::listen(socket).with_context(|| format!("listening on {}", socket.display()))
}

/// Ends when the file that is at `path` now has been removed or replaced.
fn replaced(path: &Path, poll: Duration) -> impl Future<Output = ()> {
    let first = files::identity(path);
    async move {
        while first.is_some() && files::identity(path) == first {
            tick(poll).await;
        }
    }
}
