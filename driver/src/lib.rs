//! A machine's accelerators and NICs: finds them, and lends NICs to other network namespaces.
//!
//! Nothing here knows of Kubernetes. Files are read under roots that the caller gives, and every call but those
//! on netlink may block.

pub mod gpu;
pub mod nic;
pub mod pci;
pub mod rail;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A character device, with the path that programs expect it at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceNode {
    pub path: PathBuf,
    pub major: u64,
    pub minor: u64,
}
