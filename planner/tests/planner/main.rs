//! The planner through its public interface.
#![cfg(test)]

mod audit;
mod cohorts;
mod histories;
mod layouts;
mod machines;
mod placement;
mod policies;
mod queueing;
mod rig;
