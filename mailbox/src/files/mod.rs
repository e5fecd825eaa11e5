//! What the store knows of files: those on offer, and those still to be fetched.

mod downloads;
mod names;
mod offers;

pub use names::{local_names, wire_name, wire_names};
pub use offers::{Attached, Offer, Snapped};
use percent_encoding::percent_decode_str;
use tailpost_config::Config;
use url::Url;

use crate::{Code, Envelope, Result};

pub const MOST_FILES: usize = 100;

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

/// A random name that cannot be guessed.
pub fn new_token() -> String {
    data_encoding::HEXLOWER.encode(&rand::random::<[u8; 20]>())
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
