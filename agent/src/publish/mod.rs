//! What the agent tells the cluster. Each writer compares first, and so is silent while nothing changes.

mod accelerators;
pub mod conditions;
mod gpu_labels;
mod inventory;
pub mod labels;
mod nics;
mod pool;
pub mod slices;
mod topology;

use std::time::Duration;

const RETRY: Duration = Duration::from_secs(1);
