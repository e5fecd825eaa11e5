//! What every program that is run for a message needs: its own path, and the message's record.

use std::path::{Path, PathBuf};

use tailpost_config::UserPath;
use tailpost_protocol::{Result, bug};
use tailpost_store::Mailbox;
use tailpost_store::home::{Keep, replace_file};
use tailpost_store::inbox::Message;

/// A bare name is looked up in PATH, as a shell would.
pub(crate) fn program(name: &str, home: &Path) -> PathBuf {
    if name.contains(std::path::is_separator) { UserPath(name.into()).resolve(home) } else { name.into() }
}

/// Writes a message's record for a program that is given its path.
pub(crate) fn write_record(mailbox: &Mailbox, message: &Message) -> Result<PathBuf> {
    let path = mailbox.home.record(message.id());
    replace_file(&path, &serde_json::to_vec(&message.record()).map_err(bug)?, Keep::AsCopy)?;
    Ok(path)
}
