//! The names that everything else is built from.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;

use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use crate::json_string;

/// Why a piece of text is not what it should be.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    pub fn new(why: impl Into<String>) -> Self {
        Self(why.into())
    }
}

/// An agent's name in NFC, the form in which names are compared.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, JsonSchema)]
#[schemars(with = "String")]
pub struct AgentName(String);

impl AgentName {
    /// The person at this machine, who has an inbox without being configured.
    pub fn operator() -> Self {
        Self("operator".into())
    }

    pub fn is_operator(&self) -> bool {
        self.0 == "operator"
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for AgentName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name: String = if text.is_ascii() { text.into() } else { text.nfc().collect() };
        let fault = if text.is_empty() || text.chars().count().max(name.chars().count()) > 64 {
            "must be 1 to 64 characters"
        } else if name.contains('/') {
            "must not contain '/'"
        } else if name.contains(|c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}')) {
            "must not contain control characters"
        } else if name.trim() != name {
            "must not start or end with a space"
        } else {
            return Ok(Self(name));
        };
        Err(Invalid(format!("agent name {fault}")))
    }
}

impl Borrow<str> for AgentName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for AgentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

json_string!(AgentName);

/// One node, through every rename: Tailscale's StableID. If another node had that before, a mark follows it.
/// See [`crate::Holder`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct NodeId(pub String);

impl NodeId {
    const MARK: char = '#';

    pub(crate) fn marked(&self, mark: &str) -> Self {
        Self(format!("{}{}{mark}", self.unmarked().0, Self::MARK))
    }

    /// The id as Tailscale and other machines know it.
    pub fn unmarked(&self) -> Self {
        Self(self.0.split(Self::MARK).next().unwrap_or_default().into())
    }

    /// `node:HEX` or `node:HEX-MARK`, the id's spelling in rules and addresses.
    pub fn stable_name(&self) -> String {
        match self.0.split_once(Self::MARK) {
            Some((_, mark)) => format!("{}-{mark}", self.wire_name()),
            None => self.wire_name(),
        }
    }

    /// `node:HEX`, the id's spelling in envelopes.
    pub fn wire_name(&self) -> String {
        format!("node:{}", HEXLOWER.encode(self.unmarked().0.as_bytes()))
    }

    /// Reads what follows the `node:` of a stable name.
    pub fn from_hex(text: &str) -> Result<Self, Invalid> {
        let (hex, mark) = text.split_once('-').map_or((text, None), |(hex, mark)| (hex, Some(mark)));
        let id = HEXLOWER_PERMISSIVE
            .decode(hex.as_bytes())
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok())
            .filter(|id| !id.is_empty() && !id.contains(Self::MARK));
        match (id, mark) {
            (Some(id), None) => Ok(Self(id)),
            (Some(id), Some(mark)) if !mark.is_empty() && mark.bytes().all(|b| b.is_ascii_hexdigit()) => {
                Ok(Self(id).marked(mark))
            }
            _ => Err(Invalid(format!(
                "'node:{text}' is not a stable name; `tailpost policy explain PEER` shows it"
            ))),
        }
    }
}

/// How much a message may disturb its agent.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum WakeLevel {
    /// Archived: kept, but not pending.
    None,
    /// Pending until the agent looks.
    #[default]
    Batch,
    /// Pending, and the agent's adapter runs.
    Now,
}

impl FromStr for WakeLevel {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        [Self::None, Self::Batch, Self::Now]
            .into_iter()
            .find(|level| text.eq_ignore_ascii_case(level.into()))
            .ok_or_else(|| Invalid(format!("'{text}' is not a wake level; use none, batch or now")))
    }
}

/// A source's name is part of a URL and of an address.
pub(crate) fn is_source_name(name: &str) -> bool {
    (1..=40).contains(&name.len())
        && name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agent_names_compare_in_nfc() {
        assert_eq!("テ\u{3099}ータ".parse::<AgentName>().unwrap().as_str(), "データ");
        for bad in ["", "a/b", " a", "a\n", "a\u{2028}b", &"x".repeat(65)] {
            assert!(bad.parse::<AgentName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn stable_names_are_the_id_in_hex() {
        assert_eq!(NodeId("nA1".into()).stable_name(), "node:6e4131");
        assert_eq!(NodeId::from_hex("6E4131"), Ok(NodeId("nA1".into())));
        assert!(NodeId::from_hex("nA1").is_err());
        let later = NodeId::from_hex("32-1f").unwrap();
        assert_eq!([later.stable_name(), later.wire_name()], ["node:32-1f", "node:32"]);
        assert!(NodeId::from_hex("32-").is_err());
    }
}
