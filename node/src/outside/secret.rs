//! Reading a secret from a variable or an owner-only file.

use std::io::Read;
use std::path::Path;

use tailpost_config::text::{self, NotText};
use tailpost_config::{Secret, Source};
use tailpost_protocol::{Code, Result};
use tailpost_store::Mailbox;

/// Why a secret could not be had. It never quotes the secret, or an error that might.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SecretError {
    #[error("missing")]
    Missing,
    #[error("unreadable")]
    Unreadable,
    #[error("not_text")]
    NotText,
    #[error("not_private")]
    NotPrivate,
    #[error("empty")]
    Empty,
}

/// Reads a secret afresh, so that a rotation needs no restart.
pub fn read_secret(secret: Secret<'_>, home: &Path) -> Result<String, SecretError> {
    let text = match secret {
        Secret::Env(name) => std::env::var(name).map_err(|_| SecretError::Missing)?,
        Secret::File(path) => read_private(&path.resolve(home))?,
    };
    let value = text.trim();
    if value.is_empty() { Err(SecretError::Empty) } else { Ok(value.into()) }
}

fn read_private(path: &Path) -> Result<String, SecretError> {
    let fault = |error: std::io::Error| match error.kind() {
        std::io::ErrorKind::NotFound => SecretError::Missing,
        _ => SecretError::Unreadable,
    };
    let file = fs_err::File::open(path).map_err(fault)?;
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&file.metadata().map_err(fault)?) & 0o077 != 0 {
        return Err(SecretError::NotPrivate);
    }
    let mut bytes = Vec::new();
    file.take(64 << 10).read_to_end(&mut bytes).map_err(fault)?;
    text::decode(&bytes).map(Into::into).map_err(|_| SecretError::NotText)
}

pub fn find_source(mailbox: &Mailbox, name: &str) -> Result<Source> {
    let found = mailbox.config().sources.get(name).cloned();
    found.ok_or_else(|| {
        Code::NotFound.because(format!("there is no source '{name}'")).hint("see `tailpost source list`")
    })
}

/// A source's secrets that can be read right now.
pub fn secrets_of(mailbox: &Mailbox, source: &Source) -> Vec<String> {
    source.secrets().filter_map(|secret| read_secret(secret, mailbox.home.path()).ok()).collect()
}

/// Why any of a source's secrets cannot be read.
pub fn secret_faults(mailbox: &Mailbox, source: &Source) -> Option<String> {
    let fault = |secret| Some(format!("{secret}: {}", read_secret(secret, mailbox.home.path()).err()?));
    source.secrets().filter_map(fault).reduce(|all, next| format!("{all}, {next}"))
}

pub fn secret_fault(secret: Secret<'_>, home: &Path) -> Option<String> {
    let Secret::File(_) = secret else { return None };
    Some(match read_secret(secret, home).err()? {
        SecretError::Missing => format!("the file {secret} does not exist"),
        SecretError::Unreadable => format!("the file {secret} cannot be read"),
        SecretError::NotText => format!("the file {secret} is {NotText}"),
        SecretError::Empty => format!("the file {secret} is empty"),
        SecretError::NotPrivate => {
            format!("others can read the file {secret}, so it is not used; run `chmod 600` on it")
        }
    })
}
