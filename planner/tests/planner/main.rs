//! The planner through its public interface.
#![cfg(test)]

mod layouts;
mod queueing;
