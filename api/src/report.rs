//! Putting errors and Events into words that a user can read.

use std::{error::Error, iter::successors};

use kube::runtime::events::{Event, EventType};

/// The API server refuses an Event with a longer note.
const MAX_NOTE: usize = 1024;

/// An error and its causes on one line. Of a refusal by the API server, only its message is kept.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let mut parts = Vec::new();
    for cause in successors(Some(error), |error| (*error).source()) {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            parts.push(status.message.clone());
            break;
        }
        // Some errors repeat their cause in their own text.
        parts.extend(Some(cause.to_string()).filter(|text| parts.last().is_none_or(|last| !last.ends_with(text))));
    }
    parts.join(": ")
}

/// The HTTP status with which the API server refused a call, if that is what went wrong.
pub fn refusal(error: &(dyn Error + 'static)) -> Option<u16> {
    successors(Some(error), |error| (*error).source()).find_map(|cause| match cause.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status.code),
        _ => None,
    })
}

pub fn event(type_: EventType, action: &str, reason: &str, note: &str) -> Event {
    let note = Some(note[..note.floor_char_boundary(MAX_NOTE)].to_owned());
    Event { type_, reason: reason.into(), note, action: action.into(), secondary: None }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("starting the job")]
    struct Context(#[source] kube::Error);

    #[test]
    fn a_refusal_reads_as_the_api_server_worded_it() {
        let status = Status { code: 403, message: "exceeded quota".into(), ..Status::default() };
        let error = Context(kube::Error::Api(status.into()));
        assert_eq!((describe(&error).as_str(), refusal(&error)), ("starting the job: exceeded quota", Some(403)));
    }

    #[test]
    fn a_long_note_is_cut_between_characters() {
        assert_eq!(event(EventType::Normal, "a", "r", &"€".repeat(400)).note, Some("€".repeat(341)));
    }
}
