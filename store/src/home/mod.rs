//! The folder that holds everything, and how files in it are made.

mod fitness;
mod locks;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fs_err::{File, OpenOptions};
use tailpost_protocol::{Code, MessageId, Result};

pub use locks::Lock;
pub(crate) use locks::{LONGEST_WAIT, describe_process};

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

/// Who has committed, and so who must look again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bell {
    Daemon,
    /// Any other process. The daemon watches only this one, so its own commits do not stir it.
    Command,
}

impl Home {
    /// Opens a home. Only the default one is made when it is missing, unless `create` is set.
    pub fn open(explicit: Option<&Path>, create: bool) -> Result<Self> {
        let path = match explicit {
            Some(path) => std::path::absolute(path)?,
            None => std::env::home_dir()
                .ok_or_else(|| {
                    Code::HomeMissing.because("this user has no home directory").owner_hint("pass --home DIR")
                })?
                .join(".tailpost"),
        };
        if explicit.is_some() && !create && !path.is_dir() {
            return Err(Code::HomeMissing
                .because(format!("the home {} does not exist", path.display()))
                .owner_hint("check --home and TAILPOST_HOME, or make it with `tailpost serve`"));
        }
        let home = Self(path);
        fitness::check(&home, explicit.is_none())?;
        if !home.bells().is_dir() {
            make_dir(&home.0)?;
            // A folder with other things in it, such as one named by mistake, keeps its mode.
            if fs_err::read_dir(&home.0)?.flatten().all(|entry| entry.file_name() == "config.json") {
                make_private(&home.0)?;
            }
            make_dir(&home.state().join("locks"))?;
            make_dir(&home.bells())?;
        }
        Ok(home)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn config(&self) -> PathBuf {
        self.0.join("config.json")
    }

    pub fn state(&self) -> PathBuf {
        self.0.join("state")
    }

    pub fn database(&self) -> PathBuf {
        self.state().join("tailpost.db")
    }

    pub fn bells(&self) -> PathBuf {
        self.state().join("bells")
    }

    pub fn bell(&self, bell: Bell) -> PathBuf {
        self.bells().join(if bell == Bell::Daemon { "daemon" } else { "command" })
    }

    pub fn record(&self, id: &MessageId) -> PathBuf {
        self.0.join("inbox").join(format!("{}.json", id.file_stem()))
    }

    /// Holds a message's `files`, and those that are only partly here.
    pub fn message_dir(&self, id: &MessageId) -> PathBuf {
        self.0.join("inbox").join(id.file_stem())
    }

    /// Holds one folder for each snapshot of sent files.
    pub fn snapshots(&self) -> PathBuf {
        self.0.join("outbox")
    }

    /// Holds one folder for each pull request whose files are being uploaded.
    pub fn uploads(&self) -> PathBuf {
        self.0.join("uploads")
    }

    /// Saves what the daemon says of itself. A full disk may lose it, and a home that is being deleted gets none.
    pub fn keep_note(&self, path: &Path, bytes: &[u8]) {
        if self.database().exists() || path.exists() {
            let _ = replace_file(path, bytes, Keep::AsCopy);
        }
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        fs2::available_space(&self.0)
    }

    /// Refuses files that would take the last inodes, which locks, records and the config need.
    pub(crate) fn check_inodes(&self, adding: u64) -> Result<()> {
        let (free, total) = inodes(&self.0)?;
        if total > 0 && free < adding + (total / 4).min(10_000) {
            return Err(tailpost_protocol::disk_full("the disk has too few inodes left"));
        }
        Ok(())
    }

    /// Refuses a file that would leave less than `reserve` bytes free.
    pub fn check_space(&self, adding: u64, reserve: u64) -> Result<()> {
        room_left(self.free_bytes()?, adding, reserve).map(drop)
    }
}

/// The free ones, and all. A file system that has no such limit gives none.
#[cfg(unix)]
fn inodes(path: &Path) -> io::Result<(u64, u64)> {
    // On macOS `statvfs` has only 32 bits for these, and APFS counts further.
    let about = nix::sys::statfs::statfs(path)?;
    Ok((about.files_free(), about.files()))
}

#[cfg(not(unix))]
fn inodes(path: &Path) -> io::Result<(u64, u64)> {
    path.metadata().map(|_| (0, 0))
}

pub(crate) fn room_left(free: u64, adding: u64, reserve: u64) -> Result<u64> {
    free.checked_sub(adding).filter(|left| *left >= reserve).ok_or_else(|| {
        tailpost_protocol::disk_full(format!(
            "the disk is full, but for the {reserve} bytes that min_free_bytes keeps free"
        ))
    })
}

/// Options that make an owner-only file, or open it for reading and writing.
pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true);
    #[cfg(unix)]
    fs_err::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// Makes an owner-only directory and those above it, so that they survive a power cut.
pub fn make_dir(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    make_dir(parent)?;
    let mut builder = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
        .recursive(true)
        .create(path)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot make {}: {error}", path.display())))?;
    sync_dir(parent)
}

/// Closes an existing directory to others.
pub fn make_private(path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    fs_err::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    fs_err::metadata(path).map(drop)
}

/// Makes a directory's entries durable. Windows has no such call, and needs none.
pub fn sync_dir(path: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}

/// Whether a file must survive a power cut, or can be made again from the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Durably,
    AsCopy,
}

/// Replaces a file in one step with an owner-only one.
pub fn replace_file(path: &Path, bytes: &[u8], keep: Keep) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    make_dir(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    if keep == Keep::Durably {
        file.as_file().sync_all()?;
    }
    file.persist(path)?;
    if keep == Keep::Durably { sync_dir(folder) } else { Ok(()) }
}
