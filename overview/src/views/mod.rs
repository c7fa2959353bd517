//! The views. Each names the kinds that it is made of; one that is hidden leaves out what it would have told.

mod available;
mod fleet;
mod holders;
mod jobs;
mod nodes;
mod queues;

pub use available::available;
pub use fleet::{FLEET, Pool, Worker, fleet};
pub use holders::Holder;
pub use jobs::{JOBS, Job, jobs};
pub use nodes::{Accelerator, NODES, Nic, Node, Place, nodes};
pub use queues::{Branch, QUEUES, Quota, queues};
