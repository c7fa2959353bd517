//! TPU slices that span machines.

use berth_api::names::{GKE_TPU_TOPOLOGY_LABEL, TPU_CHIPS_LABEL, TPU_TOPOLOGY_LABEL};
use berth_planner::Labels;

/// The machines of one slice have one value. On GKE that is their node pool.
pub const SLICE_LABEL: &str = "berth.dev/tpu-slice";
const POOL_LABEL: &str = "cloud.google.com/gke-nodepool";
const TOPOLOGY_LABELS: [&str; 2] = [GKE_TPU_TOPOLOGY_LABEL, TPU_TOPOLOGY_LABEL];

/// Of the slice that a node is in, or that a node selector asks for.
pub fn chips_in_slice(labels: &Labels) -> Option<u32> {
    let topology = TOPOLOGY_LABELS.iter().find_map(|it| labels.get(*it))?;
    topology.split('x').try_fold(1_u32, |all, side| all.checked_mul(side.parse().ok()?))
}

/// The chips of a node's slice, and its own, if that has other machines too.
pub fn shared_slice(labels: &Labels) -> Option<(u32, u32)> {
    Some((chips_in_slice(labels)?, labels.get(TPU_CHIPS_LABEL)?.parse().ok()?)).filter(|(all, own)| own < all)
}

/// The name of that slice.
pub fn slice_of(labels: &Labels) -> Option<&String> {
    shared_slice(labels).and(labels.get(SLICE_LABEL))
}

/// Without either label, all the machines of one topology are taken for one slice.
pub fn label_slice(labels: &mut Labels) {
    if let Some(chips) = chips_in_slice(labels).filter(|_| !labels.contains_key(SLICE_LABEL)) {
        labels.insert(SLICE_LABEL.into(), labels.get(POOL_LABEL).cloned().unwrap_or(chips.to_string()));
    }
}
