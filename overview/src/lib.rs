//! What people are shown of a cluster, by the command line and by the dashboard.
//!
//! ```text
//! API server ──► Mirror ──► Objects ──► nodes, queues, jobs, fleet
//! ```
//!
//! A view is a function of [`Objects`] alone. So one that is made of [narrowed](Objects::narrowed) objects can tell
//! nothing of the rest. Views are serialised as `berth -o json`, which programs read: fields are only ever added.

mod amount;
mod digests;
mod message;
mod mirror;
mod objects;
mod views;

pub use amount::Amount;
pub use digests::{Blocker, Check, Machine, Pod, Said, State, Workload};
pub use message::{Clause, causes, clauses};
pub use mirror::{Mirror, Source};
pub use objects::{Key, Kind, Objects, named};
pub use views::*;
