//! The tailmsg v1 envelope, and our `ext` key.

mod files;
mod parts;
mod state;

pub use files::{Attached, Attachment, Snapped, check_total};
pub use parts::{Answering, Asking, Offered, Transport, Upload};
pub use state::RequestState;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use tailpost_config::{AgentName, Config, Time, WakeLevel, text};

use crate::{Code, Error, LOCALHOST, MessageId, Result};

/// The longest DNS name, with its final dot. A response repeats both names, and must always fit.
const LONGEST_NAME: usize = 255;

/// An optional key may be absent, but not null.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Envelope {
    pub v: u8,
    pub id: MessageId,
    pub from: String,
    pub to: String,
    pub ts: Time,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reply_to: Option<MessageId>,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub wake: Option<WakeLevel>,
    /// As the sender spelled it, since a response must mirror it byte for byte.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub from_agent: Option<String>,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub fetch: Option<Vec<Offered>>,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub request: Option<Asking>,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub response: Option<Answering>,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub ext: Option<Box<Ext>>,
}

/// What the two ends of an exchange both understand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Stable names, `ext`, and the query of a poll as well.
    Tailpost,
    /// Plain tailmsg v1.
    Tailmsg,
}

/// What only tailpost peers understand. Unknown keys are kept in the stored text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ext {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// Kept as text, so that no number loses a digit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub payload: Option<Box<RawValue>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<String>,
    /// The event that it was made from. From a peer this is only that peer's claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<serde_json::Value>,
}

impl Ext {
    pub fn is_empty(&self) -> bool {
        self.title.is_none() && self.payload.is_none() && self.tags.is_empty() && self.links.is_empty()
    }
}

/// Valid JSON on one line. Line breaks in it can only be space between tokens.
pub fn one_line(json: &str) -> String {
    let json = json.trim_ascii();
    let has = |byte| json.as_bytes().contains(&byte);
    if has(b'\n') || has(b'\r') || has(b'\t') { json.replace(['\n', '\r', '\t'], " ") } else { json.into() }
}

fn bad(why: impl std::fmt::Display) -> crate::Error {
    Code::BadEnvelope.because(text::prefix(&why.to_string(), 300))
}

impl Envelope {
    /// A new, empty message, not yet addressed.
    pub fn new(now: Time) -> Self {
        Self {
            v: 1,
            id: MessageId::new(now),
            from: LOCALHOST.into(),
            to: LOCALHOST.into(),
            ts: now.whole_seconds(),
            kind: None,
            text: None,
            reply_to: None,
            wake: None,
            agent: None,
            from_agent: None,
            fetch: None,
            request: None,
            response: None,
            ext: None,
        }
    }

    /// Stands in for a stored envelope that cannot be read.
    pub fn blank(id: MessageId, at: Time) -> Self {
        Self { id, kind: Some("unreadable".into()), ..Self::new(at) }
    }

    /// Reads and checks an envelope from outside. Also gives its text, as it will be stored.
    pub fn parse(bytes: &[u8]) -> Result<(Self, String)> {
        let json = str::from_utf8(bytes).map_err(|_| bad("invalid json: not UTF-8"))?;
        if !json.trim_ascii_start().starts_with('{') {
            return Err(bad("invalid json: an envelope is an object"));
        }
        let envelope: Self = serde_json::from_str(json).map_err(|error| diagnose(json, &error))?;
        if envelope.ext.is_some()
            || envelope.request.is_some()
            || envelope.response.is_some()
            || envelope.fetch.is_some()
        {
            if envelope.ext.is_some() {
                check_shape(json)?;
            }
            // The typed pass takes an array for an object.
            let whole: serde_json::Value =
                serde_json::from_str(json).map_err(|error| diagnose(json, &error))?;
            let items = [&whole["fetch"], &whole["request"]["uploads"]]
                .into_iter()
                .filter_map(|list| list.as_array())
                .flatten();
            if items
                .chain([&whole["ext"], &whole["request"], &whole["response"]])
                .any(serde_json::Value::is_array)
            {
                return Err(bad("bad ext, request, response or file: each must be an object"));
            }
        }
        envelope.check()?;
        Ok((envelope, one_line(json)))
    }

    /// The rules that the field types do not already hold.
    pub fn check(&self) -> Result<()> {
        if self.v != 1 {
            return Err(bad("unsupported version"));
        }
        let is_name =
            |name: &String| (1..=LONGEST_NAME).contains(&name.len()) && !name.contains(char::is_control);
        if !is_name(&self.from) || !is_name(&self.to) {
            return Err(bad(format!("bad from or to: must be a name of 1 to {LONGEST_NAME} bytes")));
        }
        if self.kind().chars().count() > 32 {
            return Err(bad("bad kind: at most 32 characters"));
        }
        for (key, name) in [("agent", &self.agent), ("from_agent", &self.from_agent)] {
            if let Some(Err(why)) = name.as_deref().map(str::parse::<AgentName>) {
                return Err(bad(format!("bad {key}: {why}")));
            }
        }
        self.check_offered().and_then(|()| self.check_asking()).and_then(|()| self.check_answering())
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("an envelope has only string keys")
    }

    pub fn kind(&self) -> &str {
        self.kind.as_deref().unwrap_or("text")
    }

    pub fn text(&self) -> &str {
        self.text.as_deref().unwrap_or_default()
    }

    pub fn title(&self) -> Option<&str> {
        self.ext.as_ref()?.title.as_deref()
    }

    pub fn agent_name(&self) -> Option<AgentName> {
        self.agent.as_deref()?.parse().ok()
    }

    /// For an envelope that has been addressed. Only tailpost writes a stable name in `to`, and only to tailpost.
    pub fn dialect(&self) -> Dialect {
        if self.to.starts_with("node:") { Dialect::Tailpost } else { Dialect::Tailmsg }
    }

    /// Whether a courier has written the two machines' names into it.
    pub fn is_addressed(&self) -> bool {
        self.from != LOCALHOST
    }
}

/// Refuses an envelope whose `ext` would not read back.
pub fn check_shape(json: &str) -> Result<()> {
    crate::json::check_envelope(json).map_err(|error| bad(format!("invalid json: {error}")))
}

/// Reads a bad envelope again, slowly, to name the key at fault.
fn diagnose(json: &str, error: &serde_json::Error) -> crate::Error {
    let traced =
        serde_path_to_error::deserialize::<_, Envelope>(&mut serde_json::Deserializer::from_str(json));
    match traced {
        Err(traced) if error.is_data() && traced.path().iter().len() > 0 => bad(format!("bad {traced}")),
        _ if error.is_data() => bad(error),
        _ => bad(format!("invalid json: {error}")),
    }
}

/// Whether two envelopes are the same JSON value, in any key order.
pub fn same_value(a: &str, b: &str) -> bool {
    let value = |json| serde_json::from_str::<serde_json::Value>(json).ok();
    a == b || value(a).is_some_and(|a| Some(a) == value(b))
}

pub const MOST_FILES: usize = 100;

pub fn too_large(config: &Config) -> Error {
    Code::TooLarge.because(format!("message too large (max {} bytes)", config.max_msg_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(extra: &str) -> Result<(Envelope, String)> {
        let json =
            format!(r#"{{"v":1,"id":"abcdefgh","from":"a","to":"b","ts":"2027-01-02T15:21:36Z"{extra}}}"#);
        Envelope::parse(json.as_bytes())
    }

    #[test]
    fn a_refusal_names_the_key() {
        for (extra, named) in [
            (r#","text":null"#, "bad text"),
            (r#","wake":"urgent""#, "bad wake"),
            (r#","priority":1"#, "priority"),
            (r#","text":"a","text":"b""#, "duplicate field `text`"),
            (r#","text":"\ud83d""#, "invalid json"),
            (r#","ext":{"other":"\ud83d"}"#, "invalid json"),
            (r#","ext":[]"#, "bad ext"),
        ] {
            let error = parse(extra).unwrap_err();
            assert!(error.message.contains(named), "{extra}: {error}");
        }
    }

    #[test]
    fn the_stored_text_is_one_line_and_keeps_unknown_ext_keys() {
        let (_, stored) =
            parse(",\r\n\t\"reply_to\":null,\"ext\":{\"later\":12345678901234567890123}").unwrap();
        assert!(
            stored.ends_with(r#",   "reply_to":null,"ext":{"later":12345678901234567890123}}"#),
            "{stored}"
        );
    }
}
