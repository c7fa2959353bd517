//! The Kubernetes vocabulary that the agent and the controller share.

pub mod claim;
pub mod events;
pub mod kueue;
pub mod names;
pub mod quantity;
pub mod report;
