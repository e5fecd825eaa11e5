//! Mail on its way out.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::{Invalid, NodeId};

use crate::LOCALHOST;

mod backoff;
mod exchange;
mod machine;

pub use backoff::backoff;
pub use exchange::{Addressing, Verdict};
pub use machine::{ArrivalEvidence, CancelError, Dispatch, Movement, RetryError, RetryFacts, Transit};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    Deserialize,
    JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Delivery {
    Queued,
    Delivered,
    Refused,
    Expired,
    Cancelled,
    /// It was queued when the store was saved, and may have been sent or cancelled since.
    Held,
}

/// Where a line leads. A node is held by its id, so mail follows a rename and never a name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Local,
    Node(NodeId),
    /// An ingest source's chat.
    Source(String),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => f.write_str(LOCALHOST),
            Self::Source(name) => write!(f, "source:{name}"),
            Self::Node(id) => f.write_str(&id.stable_name()),
        }
    }
}

impl FromStr for Target {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split_once(':') {
            Some(("node", hex)) => NodeId::from_hex(hex).map(Self::Node),
            Some(("source", name)) => Ok(Self::Source(name.into())),
            None if text == LOCALHOST => Ok(Self::Local),
            _ => Err(Invalid::new("a target is localhost, node:HEX or source:NAME")),
        }
    }
}

/// A target and the port that its daemon listens on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub target: Target,
    pub port: u16,
}

impl Route {
    pub const LOCAL: Self = Self { target: Target::Local, port: 0 };
}

/// One ordered queue to one destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LineId(pub i64);

impl LineId {
    /// The lock that its one courier holds.
    pub fn lock_name(self) -> String {
        format!("line-{}", self.0)
    }
}

/// What a line carries. A peer that is slow to take one kind does not hold up the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum LineKind {
    Mail,
    /// What the far end has caused: responses to its requests, and greetings to strange chats.
    Responses,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_reads_back_and_an_unknown_one_is_an_error() {
        for target in [Target::Local, Target::Node(NodeId("nA".into())), Target::Source("chat".into())] {
            assert_eq!(target.to_string().parse().ok(), Some(target));
        }
        for unknown in ["", "laptop", "tag:ci", "localhost:1"] {
            assert!(unknown.parse::<Target>().is_err(), "{unknown}");
        }
    }
}
