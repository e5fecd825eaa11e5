//! What is to be said, and on what terms, apart from whom to.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tailpost_config::{AgentName, WakeLevel};
use tailpost_protocol::envelope::{Ext, Transport};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct Draft {
    pub text: String,
    pub kind: Option<String>,
    pub wake: Option<WakeLevel>,
    pub from_agent: Option<AgentName>,
    pub title: Option<String>,
    #[serde(default, deserialize_with = "as_text")]
    pub payload: Option<Box<RawValue>>,
    #[serde(default)]
    pub tags: Vec<String>,
    #[serde(default)]
    pub files: Vec<PathBuf>,
    pub ttl_hours: Option<f64>,
    /// The sending agent's own name for the message, so that sending it again sends nothing.
    pub key: Option<String>,
    /// Other content under the same key gets the first receipt, instead of an error.
    #[serde(default)]
    pub keep_first: bool,
}

/// serde cannot give a flattened field as it was written.
fn as_text<'de, D: serde::Deserializer<'de>>(value: D) -> Result<Option<Box<RawValue>>, D::Error> {
    let value = Option::<Value>::deserialize(value)?;
    value.map(|value| serde_json::value::to_raw_value(&value)).transpose().map_err(serde::de::Error::custom)
}

impl Draft {
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub(super) fn ext(&self) -> Ext {
        Ext {
            title: self.title.clone(),
            payload: self.payload.clone(),
            tags: self.tags.clone(),
            ..Ext::default()
        }
    }
}

/// The options of a message whose kind is `request`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Tracking {
    /// 900 if it is left out.
    pub timeout_seconds: Option<u32>,
    pub transport: Option<Transport>,
    /// Tell the asking agent when it ends.
    pub notify: bool,
    /// Send it untracked, for a peer that knows no better.
    pub legacy_request: bool,
}

impl Tracking {
    pub const USUAL_SECONDS: u32 = 900;
}
