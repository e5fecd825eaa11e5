//! The envelope's nested objects: offered files, and a tracked request's two halves.

use std::collections::HashSet;
use std::num::NonZeroU16;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::state::RequestState;
use super::{Envelope, MOST_FILES, bad, present};
use crate::Result;
use crate::file_names::wire_name;
use crate::id::is_token;
use crate::origin::same_name;

/// A file that the receiver may download from the sender.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Offered {
    pub url: String,
    pub sha256: String,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mime: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<String>,
}

/// A file that a pull requester uploads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Upload {
    pub token: String,
    pub name: String,
    pub sha256: String,
    pub size: u64,
    pub mime: String,
}

/// Who opens the connections that carry a request's responses.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Transport {
    #[default]
    Push,
    Pull,
}

/// What makes a message a tracked request.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Asking {
    pub timeout_seconds: u32,
    pub reply_port: NonZeroU16,
    /// Only `pull` is ever written.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub transport: Option<Transport>,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub uploads: Option<Vec<Upload>>,
}

impl Asking {
    pub const LONGEST_SECONDS: u32 = 604_800;
}

/// What makes a message a response.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Answering {
    pub state: RequestState,
    pub seq: i64,
}

fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

impl Envelope {
    pub fn offered(&self) -> &[Offered] {
        self.fetch.as_deref().unwrap_or_default()
    }

    pub fn uploads(&self) -> &[Upload] {
        self.request.as_ref().and_then(|asking| asking.uploads.as_deref()).unwrap_or_default()
    }

    pub fn transport(&self) -> Transport {
        self.request.as_ref().and_then(|asking| asking.transport).unwrap_or_default()
    }

    pub fn is_pull(&self) -> bool {
        self.transport() == Transport::Pull
    }

    /// When a tracked request is overdue.
    pub fn deadline(&self) -> Option<tailpost_config::Time> {
        self.request.as_ref().map(|asking| self.ts + Duration::from_secs(asking.timeout_seconds.into()))
    }

    pub(super) fn check_offered(&self) -> Result<()> {
        if self.offered().len() > MOST_FILES {
            return Err(bad(format!("bad fetch: at most {MOST_FILES} files")));
        }
        for file in self.offered() {
            if !is_sha256(&file.sha256) {
                return Err(bad("bad fetch item: sha256 is 64 lowercase hex digits"));
            }
            // A stable name cannot be a URL's host. Either way, files come from the sender's node only.
            let is_sender = |host: &str| {
                same_name(host, self.from.trim_end_matches('.')) || self.from.starts_with("node:")
            };
            if !Url::parse(&file.url)
                .is_ok_and(|url| url.scheme() == "http" && url.host_str().is_some_and(is_sender))
            {
                return Err(bad("fetch url must be http:// on the sender's own tailnet name"));
            }
        }
        Ok(())
    }

    pub(super) fn check_asking(&self) -> Result<()> {
        let Some(asking) = &self.request else { return Ok(()) };
        let (mut tokens, mut names) = (HashSet::new(), HashSet::new());
        let is_sound = |upload: &'_ Upload| {
            is_token(&upload.token, 32..=64)
                && is_sha256(&upload.sha256)
                && upload.name == wire_name(&upload.name)
                && upload.mime.chars().count() <= 128
                && !upload.mime.contains(char::is_control)
        };
        let fault = if !(1..=Asking::LONGEST_SECONDS).contains(&asking.timeout_seconds) {
            "bad request: timeout_seconds is 1 to 604800"
        } else if self.kind() != "request" || self.reply_to.is_some() || self.response.is_some() {
            "bad request: it needs the kind request, and excludes reply_to and response"
        } else if asking.transport == Some(Transport::Push) {
            "bad request: transport is \"pull\" or absent"
        } else if asking.uploads.is_some() && !self.is_pull() {
            "bad request: uploads need the pull transport"
        } else if self.is_pull() && !self.offered().is_empty() {
            "bad request: a pull request uploads its files"
        } else if self.uploads().len() > MOST_FILES {
            "bad request: at most 100 uploads"
        } else if !self
            .uploads()
            .iter()
            .all(|u| is_sound(u) && tokens.insert(&u.token) && names.insert(&u.name))
        {
            "bad upload: each needs a token and a safe name of its own, a sha256 and a short mime"
        } else {
            return Ok(());
        };
        Err(bad(fault))
    }

    pub(super) fn check_answering(&self) -> Result<()> {
        let Some(Answering { state, seq }) = self.response else {
            let reserved = matches!(self.kind(), "request-receipt" | "request-result");
            return if reserved { Err(bad("response metadata required")) } else { Ok(()) };
        };
        if seq < 1
            || state == RequestState::Pending
            || self.reply_to.is_none()
            || self.wake != Some(tailpost_config::WakeLevel::None)
        {
            return Err(bad("bad response: it needs a state, a seq from 1, reply_to, and the wake none"));
        }
        if self.kind() != state.kind() {
            return Err(bad("response kind does not match state"));
        }
        Ok(())
    }
}
