//! Status conditions: their types, and how one replaces another.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

pub const ACTIVE: &str = "Active";
pub const QUOTA_RESERVED: &str = "QuotaReserved";
pub const ADMITTED: &str = "Admitted";
pub const FINISHED: &str = "Finished";
pub const EVICTED: &str = "Evicted";
/// Present, and true, while the spec sets fields that have no effect.
pub const UNHONOURED: &str = "berth.dev/UnhonouredFields";

/// Kueue's reasons for a false `QuotaReserved` that no amount of waiting ends.
pub const MISCONFIGURED: &str = "Misconfigured";
pub const NO_MATCHING_FLAVOR: &str = "NoMatchingFlavor";
pub const EXCEEDS_MAX_QUOTA: &str = "ExceedsMaxQuota";

pub fn is_true(conditions: &[Condition], kind: &str) -> bool {
    conditions.iter().any(|condition| condition.type_ == kind && condition.status == "True")
}

/// Edits one object's conditions.
pub struct Editor<'a> {
    conditions: &'a mut Vec<Condition>,
    generation: Option<i64>,
}

impl<'a> Editor<'a> {
    pub fn new(conditions: &'a mut Vec<Condition>, generation: Option<i64>) -> Self {
        Self { conditions, generation }
    }

    /// The transition time moves only if the status does.
    pub fn set(&mut self, kind: &str, status: bool, reason: &str, message: impl Into<String>) {
        let mut new = Condition {
            type_: kind.to_owned(),
            status: if status { "True" } else { "False" }.to_owned(),
            reason: reason.to_owned(),
            message: message.into(),
            observed_generation: self.generation,
            last_transition_time: Time(Timestamp::now()),
        };
        match self.conditions.iter_mut().find(|old| old.type_ == kind) {
            Some(old) => {
                if old.status == new.status {
                    new.last_transition_time = old.last_transition_time.clone();
                }
                *old = new;
            }
            None => self.conditions.push(new),
        }
    }

    pub fn set_unhonoured(&mut self, fields: &[String]) {
        if fields.is_empty() {
            self.conditions.retain(|condition| condition.type_ != UNHONOURED);
        } else {
            self.set(UNHONOURED, true, "NotSupported", format!("Berth does not act on {}", fields.join(", ")));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_message_is_no_transition() {
        let mut conditions = Vec::new();
        Editor::new(&mut conditions, None).set(ACTIVE, false, "Stopped", "first");
        conditions[0].last_transition_time = Time(Timestamp::UNIX_EPOCH);
        Editor::new(&mut conditions, None).set(ACTIVE, false, "Stopped", "second");
        assert_eq!((conditions[0].last_transition_time.0, &*conditions[0].message), (Timestamp::UNIX_EPOCH, "second"));
        Editor::new(&mut conditions, None).set(ACTIVE, true, "Ready", "third");
        assert!(conditions.len() == 1 && conditions[0].last_transition_time.0 > Timestamp::UNIX_EPOCH);
    }
}
