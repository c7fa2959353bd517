//! Reads the message of `QuotaReserved`. Its formats are Kueue's, so this holds for a worker that runs Kueue too.

use crate::Amount;

/// What can follow a comma to begin the word on another flavor.
const OPENINGS: [&str; 7] =
    ["insufficient ", "in flavor ", "untolerated ", "flavor ", "the Topology ", "the workload ", "its manager "];

#[derive(Debug, PartialEq)]
pub enum Clause<'a> {
    /// The amount that is missing is left out: a message is not written again when only that has changed.
    InUse {
        flavor: &'a str,
        resource: &'a str,
    },
    /// The queue can never have more than this.
    Over {
        flavor: &'a str,
        resource: &'a str,
        most: Amount,
    },
    /// `lack` follows "it".
    NoRoom {
        flavor: Option<&'a str>,
        lack: &'a str,
    },
    Other(&'a str),
}

impl<'a> Clause<'a> {
    fn of(text: &'a str) -> Self {
        let amount = |text: &str| Amount::of(&text.to_owned().into());
        let slot = |start: &str| {
            let (resource, rest) = text.strip_prefix(start)?.split_once(" in flavor ")?;
            rest.split_once(", ").map(|(flavor, rest)| (flavor, resource, rest))
        };
        let in_use =
            slot("insufficient unused quota for ").map(|(flavor, resource, _)| Self::InUse { flavor, resource });
        let over = slot("insufficient quota for ").and_then(|(flavor, resource, rest)| {
            Some(Self::Over {
                flavor,
                resource,
                most: amount(rest.split_once("maximum capacity (")?.1.split_once(')')?.0),
            })
        });
        let in_flavor =
            text.strip_prefix("in flavor ").and_then(|it| it.split_once(" it ")).map(|it| (Some(it.0), it.1));
        let no_room = in_flavor
            .or(text.strip_prefix("it ").map(|it| (None, it)))
            .map(|(flavor, lack)| Self::NoRoom { flavor, lack });
        in_use.or(over).or(no_room).unwrap_or(Self::Other(text))
    }

    fn say(&self) -> String {
        match *self {
            Self::InUse { flavor, resource } => format!("{flavor}: too little of the quota for {resource} is free"),
            Self::Over { flavor, resource, most } => {
                format!("{flavor}: its queue can never have over {}", most.say(resource))
            }
            Self::NoRoom { flavor, lack } => {
                format!("{}it {lack}", flavor.map(|it| format!("{it}: ")).unwrap_or_default())
            }
            Self::Other(text) => text.into(),
        }
    }
}

pub fn clauses(message: &str) -> Vec<Clause<'_>> {
    let Some((_, mut rest)) =
        message.strip_prefix("couldn't assign flavors to pod set ").and_then(|it| it.split_once(": "))
    else {
        return vec![Clause::Other(message)];
    };
    let (mut all, opens) = (Vec::new(), |text: &str| OPENINGS.iter().any(|it| text.starts_with(it)));
    while let Some((at, _)) = rest.match_indices(", ").find(|(at, _)| opens(&rest[at + 2..])) {
        all.push(Clause::of(&rest[..at]));
        rest = &rest[at + 2..];
    }
    all.push(Clause::of(rest));
    all
}

/// In plain words, the nearest to letting it run first.
pub fn causes(message: &str) -> Vec<String> {
    let mut all = clauses(message);
    // A flavor with none of a resource, as one of CPU nodes has no GPUs, was never in question.
    let is_in_question = |it: &Clause<'_>| !matches!(it, Clause::Over { most: Amount(0), .. });
    if all.iter().any(is_in_question) {
        all.retain(is_in_question);
    }
    all.sort_by_key(|it| match it {
        Clause::InUse { .. } => 0,
        Clause::NoRoom { lack, .. } => 1 + u8::from(lack.starts_with("can never")),
        Clause::Over { .. } => 3,
        Clause::Other(_) => 4,
    });
    all.iter().map(Clause::say).filter(|it| !it.is_empty()).collect()
}
