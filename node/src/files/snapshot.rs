//! Copies of files and folders as they were when they were sent.

use std::fmt::Display;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use fs_err::File;
use sha2::Sha256;
use tailpost_config::{Config, text};
use tailpost_protocol::envelope::{Attached, MOST_FILES, Snapped, check_total};
use tailpost_protocol::file_names::wire_names;
use tailpost_protocol::{Code, Result, new_token};
use tailpost_store::Home;
use tailpost_store::home::{make_dir, private, sync_dir};

use super::folder::{Folder, unreadable};
use super::partial::digest;
use super::{hex, snapshot_file};
use crate::LocalNode;
use crate::tasks::blocking;

const SYNCS_AT_ONCE: usize = 8;

/// What becomes of the things in a folder that cannot travel, such as a symlink that leads out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strays {
    Refuse,
    /// The caller says which they were.
    LeaveOut,
}

/// A snapshot that is removed again unless a message has come to refer to it.
pub struct Snapshot {
    here: LocalNode,
    pub attached: Option<Attached>,
}

/// Copies files to where they stay until they are fetched. All are on disk when this returns.
pub async fn snapshot(here: &LocalNode, paths: &[PathBuf], ttl_hours: Option<f64>) -> Result<Snapshot> {
    snapshot_with(here, paths, ttl_hours, Strays::Refuse).await
}

pub(crate) async fn snapshot_with(
    here: &LocalNode,
    paths: &[PathBuf],
    ttl_hours: Option<f64>,
    strays: Strays,
) -> Result<Snapshot> {
    let (config, mut snapshot) = (here.config(), Snapshot { here: here.clone(), attached: None });
    if paths.is_empty() {
        return Ok(snapshot);
    }
    let (ttl, linger) = match (ttl_hours, config.offer_lifetimes()) {
        (None, (longest, linger)) => (longest, Some(linger)),
        (Some(hours), _) if hours > 0.0 && hours <= 1e6 => {
            (Duration::from_secs_f64(hours * 3600.0).max(Duration::from_millis(1)), None)
        }
        _ => {
            return Err(Code::Usage
                .because("--ttl-hours must be above 0, and at most 1000000")
                .hint("leave it out, and the files stay on offer until the addressee has them"));
        }
    };
    let attached = snapshot.attached.insert(Attached {
        snapshot: new_token(),
        token: new_token(),
        files: Vec::new(),
        ttl,
        linger,
    });
    let (home, folder, paths) = (here.home.clone(), attached.snapshot.clone(), paths.to_vec());
    attached.files = blocking(move || copy_all(&home, &config, &folder, &paths, strays)).await?;
    Ok(snapshot)
}

impl Snapshot {
    /// Waits for the change that refers to this. If the wait is given up, the change still goes on, so the files
    /// are left for the sweep to judge.
    pub(crate) async fn kept_for<T>(mut self, change: impl Future<Output = T>) -> T {
        let attached = self.attached.take();
        let changed = change.await;
        self.attached = attached;
        changed
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if let Some(Attached { snapshot, .. }) = &self.attached
            && self.here.read(|db| db.wants_snapshot(snapshot)) == Ok(false)
        {
            let _ = fs_err::remove_dir_all(self.here.home.snapshots().join(snapshot));
        }
    }
}

/// Something that is attached.
enum Source<'a> {
    File { path: &'a Path, size: u64 },
    Folder(Folder),
}

impl<'a> Source<'a> {
    fn find(home: &Home, config: &Config, path: &'a Path, strays: Strays) -> Result<Self> {
        let refuse =
            |why: &dyn Display| Code::BadFile.because(format!("cannot attach {}: {why}", path.display()));
        let about = path.metadata().map_err(|error| refuse(&error))?;
        if about.is_file() {
            return Ok(Self::File { path, size: about.len() });
        }
        if !about.is_dir() {
            return Err(refuse(&"it is neither a regular file nor a folder"));
        }
        if fs_err::canonicalize(home.state())?.starts_with(fs_err::canonicalize(path).map_err(unreadable)?) {
            return Err(refuse(&"tailpost's own store is inside it").hint("attach a folder below it"));
        }
        let folder = Folder::list(path, config)?;
        match folder.strays.first().filter(|_| strays == Strays::Refuse) {
            Some(stray) => Err(refuse(&format_args!("{} in it is {}", stray.path.display(), stray.why))
                .hint("remove that, or put a copy in its place")),
            None => Ok(Self::Folder(folder)),
        }
    }

    fn name(&self) -> String {
        match self {
            Self::File { path, .. } => path.file_name().unwrap_or_default().to_string_lossy().into(),
            // A name is cut to 200 characters, and must not lose its ending.
            Self::Folder(folder) => format!("{}.tar", text::prefix(&folder.name.to_string_lossy(), 190)),
        }
    }

    fn expected_size(&self) -> u64 {
        match self {
            Self::File { size, .. } => *size,
            Self::Folder(folder) => folder.bytes,
        }
    }

    /// Gives the size and the hash of the copy.
    fn copy_to(&self, mut copy: &File, config: &Config) -> Result<(u64, Sha256)> {
        match self {
            Self::File { path, .. } => {
                let source = File::open(path).map_err(unreadable)?;
                // It may be a log that is still growing.
                Ok(digest(source.take(config.max_fetch_bytes.saturating_add(1)), copy)?)
            }
            Self::Folder(folder) => {
                folder.pack(copy)?;
                copy.rewind()?;
                Ok(digest(copy, std::io::sink())?)
            }
        }
    }
}

fn copy_all(
    home: &Home,
    config: &Config,
    snapshot: &str,
    paths: &[PathBuf],
    strays: Strays,
) -> Result<Vec<Snapped>> {
    if paths.len() > MOST_FILES {
        return Err(Code::TooLarge
            .because(format!("too many files (max {MOST_FILES} in a message)"))
            .hint("attach their folder, which counts as one"));
    }
    let sources =
        paths.iter().map(|path| Source::find(home, config, path, strays)).collect::<Result<Vec<_>>>()?;
    let expected = sources.iter().map(Source::expected_size).sum();
    check_total(config, expected)?;
    home.check_space(expected, config.min_free_bytes)?;
    let folder = home.snapshots().join(snapshot);
    make_dir(&folder)?;
    let given: Vec<String> = sources.iter().map(Source::name).collect();
    let (mut files, mut copies, mut total) = (Vec::new(), Vec::new(), 0);
    for (index, name) in wire_names(given.iter().map(String::as_str)).into_iter().enumerate() {
        let copy = private().open(snapshot_file(home, snapshot, index))?;
        let (size, hasher) = sources[index].copy_to(&copy, config)?;
        total += size;
        check_total(config, total)?;
        copies.push(copy);
        let mime = mime_guess::from_path(&given[index]).first_or_octet_stream().to_string();
        files.push(Snapped { name, size, sha256: hex(hasher), mime });
    }
    sync_together(&copies)?;
    sync_dir(&folder)?;
    Ok(files)
}

/// Syncs that overlap share the file system's commits.
fn sync_together(files: &[File]) -> Result<()> {
    std::thread::scope(|scope| {
        let sync = |share: &'_ [File]| share.iter().try_for_each(File::sync_data);
        let shares = files.chunks(files.len().div_ceil(SYNCS_AT_ONCE).max(1));
        let threads: Vec<_> = shares.map(|share| scope.spawn(move || sync(share))).collect();
        threads.into_iter().try_for_each(|thread| Ok(thread.join().expect("a sync does not panic")?))
    })
}
