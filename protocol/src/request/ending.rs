//! The endings that an asking agent is told of.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use crate::envelope::RequestState;
use crate::outbox::Delivery;

/// One request may have several in turn, such as a timeout and then a late result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestEnding {
    Final(RequestState),
    /// It left the outbox in this way, and certainly did not arrive.
    NeverRan(Delivery),
    ResultRefused,
    TimedOut,
}

impl fmt::Display for RequestEnding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Final(state) => write!(f, "{state}"),
            Self::NeverRan(delivery) => write!(f, "never ran (it was {delivery})"),
            Self::ResultRefused => f.write_str("this machine has refused its result"),
            Self::TimedOut => f.write_str("timed out, and its outcome is unknown"),
        }
    }
}

/// Also reads the words of a notice, which formats 1 and 2 stored. These must not follow `Display` if it changes.
pub(super) fn read_stored<'de, D: Deserializer<'de>>(stored: D) -> Result<Option<RequestEnding>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Form {
        Typed(Option<RequestEnding>),
        Words(String),
    }
    let words = match Form::deserialize(stored)? {
        Form::Typed(ending) => return Ok(ending),
        Form::Words(words) => words,
    };
    Ok(match words.as_str() {
        "this machine has refused its result" => Some(RequestEnding::ResultRefused),
        "timed out, and its outcome is unknown" => Some(RequestEnding::TimedOut),
        words if let Some(rest) = words.strip_prefix("never ran (it was ") => {
            rest.trim_end_matches(')').parse().ok().map(RequestEnding::NeverRan)
        }
        state => state.parse().ok().map(RequestEnding::Final),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_ending_reads_back_in_either_form() {
        for (words, ending) in [
            ("completed", RequestEnding::Final(RequestState::Completed)),
            ("blocked", RequestEnding::Final(RequestState::Blocked)),
            ("never ran (it was expired)", RequestEnding::NeverRan(Delivery::Expired)),
            ("this machine has refused its result", RequestEnding::ResultRefused),
            ("timed out, and its outcome is unknown", RequestEnding::TimedOut),
        ] {
            assert_eq!(read_stored(json!(words)).unwrap(), Some(ending));
            assert_eq!(read_stored(json!(ending)).unwrap(), Some(ending));
            assert_eq!(ending.to_string(), words);
        }
        assert_eq!(read_stored(json!("something else")).unwrap(), None);
    }
}
