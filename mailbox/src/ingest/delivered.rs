//! A webhook's body, once it is known to be authentic.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use tailpost_config::SourceKind;

use super::Event;
use crate::envelope::one_line;
use crate::{Code, Result};

pub struct Delivered {
    /// What a redelivery would share.
    pub key: String,
    pub event: Event,
    pub payload: String,
}

/// What a generic body must hold, if it has these keys. A value of another type would be lost.
#[derive(Deserialize)]
#[expect(dead_code, reason = "most fields only check a type")]
struct Generic<'a> {
    title: Option<String>,
    text: Option<String>,
    tags: Option<Vec<String>>,
    /// As it was written, so that no number is rounded.
    #[serde(borrow)]
    payload: Option<&'a RawValue>,
}

fn generic_payload(body: &str) -> Result<&str> {
    let generic: Generic<'_> = serde_json::from_str(body).map_err(|why| {
        let why = why.to_string();
        let why = tailpost_config::text::prefix(&why, 200);
        Code::BadEnvelope.because(format!("title and text must be strings, and tags a list of them ({why})"))
    })?;
    Ok(generic.payload.map_or("null", RawValue::get))
}

impl Delivered {
    /// `name` is a forge's event header.
    pub fn parse(source: &str, kind: SourceKind, name: &str, body: &[u8]) -> Result<Self> {
        let not_json = |why: &dyn std::fmt::Display| {
            Code::BadEnvelope
                .because(format!("the body is not JSON ({why}); set the content type to application/json"))
        };
        let text = str::from_utf8(body).map_err(|why| not_json(&why))?;
        crate::json::check(text).map_err(|why| {
            if why.is_data() {
                Code::BadEnvelope.because(format!("the body cannot be kept: {why}"))
            } else {
                not_json(&why)
            }
        })?;
        let payload: Value = serde_json::from_str(text).map_err(|why| not_json(&why))?;
        let own_key = match kind {
            SourceKind::Cairn => payload["event_id"].as_str(),
            SourceKind::Generic => {
                let key = payload["key"].as_str().filter(|key| !key.trim().is_empty() && key.len() <= 256);
                Some(key.ok_or_else(|| {
                    Code::BadEnvelope
                        .because("the body needs a key: 1 to 256 bytes of text that name this event")
                })?)
            }
            // A forge's delivery id is unsigned, and Gitea gives a replay a new one.
            _ => None,
        };
        Ok(Self {
            key: own_key.map_or_else(|| data_encoding::HEXLOWER.encode(&Sha256::digest(body)), Into::into),
            event: Event::of(source, kind, name, &payload),
            payload: one_line(if kind == SourceKind::Generic { generic_payload(text)? } else { text }),
        })
    }
}
