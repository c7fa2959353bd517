//! A `libnvidia-ml.so.1` for machines without a GPU.
//!
//! The library holds nothing but its count of initialisations and its event sets. Every call reads the [`state`] file, so all
//! processes see one machine, and a fault takes effect in those that are running. As with the real driver, a
//! process sees only the GPUs and MIG instances whose device nodes it has.
//!
//! # Safety
//!
//! The exported functions have NVML's contract: a pointer is null, which is refused, or points to what NVML's
//! header says.

#![allow(unsafe_code, non_snake_case)]

mod call;
mod device;
mod events;
mod handle;
mod load;
mod mig;
pub mod partitions;
pub mod state;
mod system;
