//! A webhook's body, once it is known to be authentic.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use tailpost_config::{SourceKind, text};

use super::{Event, forge};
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
    // serde's error would quote the body, and this one is logged.
    let generic: Generic<'_> = serde_json::from_str(body)
        .map_err(|_| Code::BadEnvelope.because("title and text must be strings, and tags a list of them"))?;
    Ok(generic.payload.map_or("null", RawValue::get))
}

/// The JSON in a forge's form. The body says whether it is one: curl calls any body a form.
pub fn form_payload(body: &[u8]) -> Option<String> {
    let is_form = body.starts_with(b"payload=");
    is_form.then(|| url::form_urlencoded::parse(body).next())?.map(|(_, json)| json.into())
}

impl Delivered {
    /// `name` is a forge's event header.
    pub fn parse(source: &str, kind: SourceKind, name: &str, body: &[u8]) -> Result<Self> {
        let form = form_payload(body);
        let text = &*text::decode(form.as_ref().map_or(body, String::as_bytes))
            .map_err(|why| Code::BadEnvelope.because(format!("the body is {why}")))?;
        let bad = |why: serde_json::Error| {
            let fault = if why.is_data() {
                "cannot be kept"
            } else {
                "is not JSON, or a form with JSON as its payload"
            };
            Code::BadEnvelope.because(format!("the body {fault}: {}", text::json_error(&why, text)))
        };
        crate::json::check(text).map_err(bad)?;
        let payload: Value = serde_json::from_str(text).map_err(bad)?;
        let event = Event::of(source, kind, name, &payload);
        let own_key = match kind {
            SourceKind::Cairn => payload["event_id"].as_str().map(Into::into),
            SourceKind::Generic => {
                let key = payload["key"].as_str().filter(|key| !key.trim().is_empty() && key.len() <= 256);
                Some(
                    key.ok_or_else(|| {
                        Code::BadEnvelope
                            .because("the body needs a key: 1 to 256 bytes of text that name this event")
                    })?
                    .into(),
                )
            }
            // A forge's delivery id is unsigned, and Gitea gives a replay a new one.
            _ => forge::run_key(&event, &payload),
        };
        Ok(Self {
            key: own_key.unwrap_or_else(|| data_encoding::HEXLOWER.encode(&Sha256::digest(text))),
            event,
            payload: one_line(if kind == SourceKind::Generic { generic_payload(text)? } else { text }),
        })
    }
}
