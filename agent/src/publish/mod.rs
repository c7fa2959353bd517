//! What the agent tells the cluster. Each writer compares first, and so is silent while nothing changes.

mod devices;
mod gpu_labels;
pub mod labels;
pub mod slices;
mod topology;

use std::time::Duration;

const RETRY: Duration = Duration::from_secs(1);
