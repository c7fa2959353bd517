//! Decides what is wrong with one GPU, and when it is well again. There is no clock here.

use std::time::Duration;

use berth_driver::gpu::Vitals;
use berth_layout::{Part, mig::Partition};
use k8s_openapi::jiff::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub cause: Cause,
    /// The GPU instance that it is confined to.
    pub within: Option<Partition>,
    pub since: Timestamp,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Cause {
    #[error("had XID {0}")]
    Xid(u64),
    #[error("has uncorrectable memory errors, and needs a reset")]
    Memory,
    #[error("needs a reset or a reboot, the driver says")]
    ResetNeeded,
    #[error("has fallen off the bus")]
    Lost,
    #[error("does not answer: {0}")]
    Silent(String),
    #[error("is not bound to vfio-pci")]
    Unbound,
}

impl Fault {
    pub fn unbound() -> Self {
        Self { cause: Cause::Unbound, within: None, since: Timestamp::UNIX_EPOCH }
    }

    pub fn hits(&self, part: Part) -> bool {
        self.within.is_none_or(|partition| part.excludes(Part::Mig(partition)))
    }

    /// The key and value of its taint. The first two keys are NVIDIA's.
    pub fn taint(&self) -> (&'static str, Option<String>) {
        match self.cause {
            Cause::Xid(code) => ("gpu.nvidia.com/xid", Some(code.to_string())),
            Cause::Lost => ("gpu.nvidia.com/gpu-lost", None),
            Cause::Memory => ("berth.dev/unhealthy", Some("memory-errors".into())),
            Cause::ResetNeeded => ("berth.dev/unhealthy", Some("reset-needed".into())),
            Cause::Silent(_) | Cause::Unbound => ("berth.dev/unhealthy", Some("no-answer".into())),
        }
    }
}

pub struct Health {
    /// How long an XID is held against a card that shows no other sign of it.
    quiet: Duration,
    /// With when each was last seen.
    faults: Vec<(Fault, Timestamp)>,
}

impl Health {
    pub fn new(quiet: Duration) -> Self {
        Self { quiet, faults: Vec::new() }
    }

    pub fn faults(&self) -> Vec<Fault> {
        self.faults.iter().map(|(fault, _)| fault.clone()).collect()
    }

    /// Takes over the faults that an earlier watcher of the card had found.
    pub fn resume(&mut self, faults: Vec<Fault>, now: Timestamp) {
        self.faults = faults.into_iter().map(|fault| (fault, now)).collect();
    }

    pub fn is_well(&self) -> bool {
        self.faults.is_empty()
    }

    pub fn saw(&mut self, cause: Cause, within: Option<Partition>, now: Timestamp) {
        let is_it = |fault: &Fault| {
            fault.within == within
                && (fault.cause == cause || matches!((&fault.cause, &cause), (Cause::Silent(_), Cause::Silent(_))))
        };
        match self.faults.iter_mut().find(|(fault, _)| is_it(fault)) {
            Some((_, last)) => *last = now,
            None => self.faults.push((Fault { cause, within, since: now }, now)),
        }
    }

    /// The card has answered. A fault stands while the card shows it, and an XID until it has been quiet too.
    pub fn answered(&mut self, vitals: Vitals, needs_reset: bool, now: Timestamp) {
        let damaged = vitals.uncorrectable_errors > Some(0);
        let is_recent = |last: &Timestamp| now.duration_since(*last).unsigned_abs() < self.quiet;
        self.faults.retain(|(fault, last)| match fault.cause {
            Cause::Xid(_) => needs_reset || damaged || is_recent(last),
            Cause::Memory => damaged || vitals.uncorrectable_errors.is_none() && (needs_reset || is_recent(last)),
            Cause::ResetNeeded => needs_reset,
            Cause::Lost | Cause::Silent(_) | Cause::Unbound => false,
        });
        for cause in [damaged.then_some(Cause::Memory), needs_reset.then_some(Cause::ResetNeeded)].into_iter().flatten()
        {
            self.saw(cause, None, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn causes(health: &mut Health, errors: u64, needs_reset: bool, second: i64) -> Vec<Cause> {
        health.answered(Vitals { uncorrectable_errors: Some(errors) }, needs_reset, at(second));
        health.faults().into_iter().map(|fault| fault.cause).collect()
    }

    #[test]
    fn an_xid_stands_until_the_card_has_been_quiet_and_needs_no_reset() {
        let mut health = Health::new(Duration::from_secs(60));
        health.saw(Cause::Xid(74), None, at(0));
        health.saw(Cause::Xid(74), None, at(50));
        assert_eq!(causes(&mut health, 0, false, 100), [Cause::Xid(74)]);
        assert_eq!(health.faults()[0].since, at(0));
        assert_eq!(causes(&mut health, 0, true, 9000), [Cause::Xid(74), Cause::ResetNeeded]);
        assert_eq!(causes(&mut health, 0, false, 9001), []);
    }

    #[test]
    fn memory_errors_stand_until_a_reset_and_a_loss_until_the_next_answer() {
        let mut health = Health::new(Duration::from_secs(60));
        health.saw(Cause::Lost, None, at(0));
        assert_eq!(causes(&mut health, 2, false, 1), [Cause::Memory]);
        assert_eq!(causes(&mut health, 2, false, 9000), [Cause::Memory]);
        assert_eq!(causes(&mut health, 0, false, 9001), []);
    }

    #[test]
    fn a_memory_error_on_a_card_that_keeps_no_count_stands_like_an_xid() {
        let mut health = Health::new(Duration::from_secs(60));
        health.saw(Cause::Memory, None, at(0));
        let mut is_well = |second| (health.answered(Vitals::default(), false, at(second)), health.is_well()).1;
        assert_eq!([is_well(59), is_well(60)], [false, true]);
    }

    #[test]
    fn a_fault_within_an_instance_hits_only_what_overlaps_it() {
        let partition = |start, size| Partition { start, size, profile: size, compute: None };
        let fault = Fault { cause: Cause::Xid(94), within: Some(partition(4, 2)), since: at(0) };
        let parts = [Part::Whole, Part::Mig(partition(5, 1)), Part::Mig(partition(0, 4))];
        assert_eq!(parts.map(|part| fault.hits(part)), [true, true, false]);
    }
}
