//! Reading a secret from a variable or an owner-only file.

use std::io::Read;
use std::path::Path;

use tailpost_config::{Secret, text};

/// Why a secret could not be had. It never quotes the secret, or an error that might.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SecretError {
    #[error("missing")]
    Missing,
    #[error("unreadable")]
    Unreadable,
    #[error("not_text")]
    NotText,
    #[error("not_private")]
    #[cfg_attr(not(unix), expect(dead_code, reason = "only Unix has file modes"))]
    NotPrivate,
    #[error("empty")]
    Empty,
}

/// Reads a secret afresh, so that a rotation needs no restart.
pub(crate) fn read_secret(secret: Secret<'_>, home: &Path) -> Result<String, SecretError> {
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
