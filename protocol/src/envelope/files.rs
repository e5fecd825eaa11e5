//! The files that an envelope names: those that it offers, and those that its receiver gets.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use tailpost_config::{Config, Time};
use url::Url;

use super::parts::{Offered, Upload};
use crate::file_names::local_names;
use crate::{Code, Envelope, LOCALHOST, Result, new_token};

/// One of a received message's files.
#[derive(Clone, Debug)]
pub struct Attachment {
    /// Its name in `inbox/ID/files`.
    pub name: String,
    pub size: u64,
    pub sha256: String,
    /// `None` for one that was uploaded.
    pub url: Option<Url>,
}

pub fn check_total(config: &Config, bytes: u64) -> Result<()> {
    if bytes > config.max_fetch_bytes {
        return Err(Code::TooLarge.because(format!(
            "the files are too large (max {} bytes in a message)",
            config.max_fetch_bytes
        )));
    }
    Ok(())
}

impl Envelope {
    pub fn file_count(&self) -> usize {
        self.offered().len() + self.uploads().len()
    }

    pub fn file_bytes(&self) -> u64 {
        let sizes =
            self.offered().iter().map(|file| file.size).chain(self.uploads().iter().map(|file| file.size));
        sizes.fold(0, u64::saturating_add)
    }

    pub fn attachments(&self) -> Vec<Attachment> {
        let offered = self.offered().iter().map(|file| {
            let last = || {
                percent_decode_str(file.url.rsplit('/').next().unwrap_or_default()).decode_utf8_lossy().into()
            };
            let name = file.name.clone().unwrap_or_else(last);
            Attachment { name, size: file.size, sha256: file.sha256.clone(), url: Url::parse(&file.url).ok() }
        });
        let uploaded = (self.uploads().iter()).map(|file| Attachment {
            name: file.name.clone(),
            size: file.size,
            sha256: file.sha256.clone(),
            url: None,
        });
        let files: Vec<Attachment> = offered.chain(uploaded).collect();
        let names = local_names(files.iter().map(|file| file.name.clone()));
        files.into_iter().zip(names).map(|(file, name)| Attachment { name, ..file }).collect()
    }
}

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// One file of a snapshot. On disk it is named by its place in the list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapped {
    pub name: String,
    pub size: u64,
    pub sha256: String,
    pub mime: String,
}

/// A snapshot, as attached to one message.
#[derive(Clone, Debug)]
pub struct Attached {
    /// Its folder under `outbox/`. Messages sent together share one.
    pub snapshot: String,
    /// This message's own.
    pub token: String,
    pub files: Vec<Snapped>,
    /// The longest that the offer lasts once the message is delivered.
    pub ttl: Duration,
    /// How long it goes on once the addressee has the files, if that may end it sooner.
    pub linger: Option<Duration>,
}

impl Attached {
    /// The envelope's `fetch`, before [`Envelope::locate_files`].
    pub fn offered(&self) -> Vec<Offered> {
        let offer = |file: &Snapped| Offered {
            url: format!("http://{LOCALHOST}/f/{}/{}", self.token, utf8_percent_encode(&file.name, ESCAPED)),
            sha256: file.sha256.clone(),
            size: file.size,
            name: Some(file.name.clone()),
            mime: Some(file.mime.clone()),
            expires: None,
        };
        self.files.iter().map(offer).collect()
    }

    pub fn uploads(&self) -> Vec<Upload> {
        let upload =
            |Snapped { name, size, sha256, mime }| Upload { token: new_token(), name, sha256, size, mime };
        self.files.iter().cloned().map(upload).collect()
    }
}

impl Envelope {
    /// Points the offered files at this machine.
    pub fn locate_files(&mut self, host: &str, port: u16, expires: Option<Time>) {
        for file in self.fetch.iter_mut().flatten() {
            if let Ok(url) = Url::parse(&file.url) {
                file.url = format!("http://{host}:{port}{}", url.path());
            }
            file.expires = expires.map(|at| at.to_string());
        }
    }
}
