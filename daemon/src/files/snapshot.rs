//! Copies of files as they were when they were sent.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fs_err::File;
use tailpost_config::Config;
use tailpost_mailbox::files::{Attached, MOST_FILES, Snapped, check_total, new_token, wire_names};
use tailpost_mailbox::home::{make_dir, private, sync_dir};
use tailpost_mailbox::{Code, Home, Result};

use super::partial::digest;
use super::{blocking, hex, snapshot_file};
use crate::App;

const SYNCS_AT_ONCE: usize = 8;

/// A snapshot that is removed again unless a message has come to refer to it.
pub(crate) struct Snapshot {
    app: App,
    pub attached: Option<Attached>,
}

impl App {
    /// Copies files to where they stay until they are fetched. All are on disk when this returns.
    pub(crate) async fn snapshot(&self, paths: &[PathBuf], ttl_hours: Option<f64>) -> Result<Snapshot> {
        let (config, mut snapshot) = (self.config(), Snapshot { app: self.clone(), attached: None });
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
        let (home, folder, paths) = (self.home.clone(), attached.snapshot.clone(), paths.to_vec());
        attached.files = blocking(move || copy_all(&home, &config, &folder, &paths)).await?;
        Ok(snapshot)
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if let Some(Attached { snapshot, .. }) = &self.attached
            && self.app.read(|db| db.wants_snapshot(snapshot)) == Ok(false)
        {
            let _ = fs_err::remove_dir_all(self.app.home.snapshots().join(snapshot));
        }
    }
}

fn size_of(path: &Path) -> Result<u64> {
    let metadata = path
        .metadata()
        .map_err(|error| Code::BadFile.because(format!("cannot attach {}: {error}", path.display())))?;
    if !metadata.is_file() {
        let problem = format!("{} is not a regular file", path.display());
        return Err(Code::BadFile.because(problem).hint("pack a folder into one archive first"));
    }
    Ok(metadata.len())
}

fn copy_all(home: &Home, config: &Config, snapshot: &str, paths: &[PathBuf]) -> Result<Vec<Snapped>> {
    if paths.len() > MOST_FILES {
        return Err(Code::TooLarge.because(format!("too many files (max {MOST_FILES} in a message)")));
    }
    let expected = paths.iter().map(|path| size_of(path)).sum::<Result<u64>>()?;
    check_total(config, expected)?;
    home.check_space(expected, config.min_free_bytes)?;
    let folder = home.snapshots().join(snapshot);
    make_dir(&folder)?;
    let given: Vec<_> =
        paths.iter().map(|path| path.file_name().unwrap_or_default().to_string_lossy()).collect();
    let (mut files, mut copies, mut total) = (Vec::new(), Vec::new(), 0);
    for (index, (path, name)) in paths.iter().zip(wire_names(given.iter().map(AsRef::as_ref))).enumerate() {
        let source = File::open(path).map_err(|error| Code::BadFile.because(error))?;
        let copy = private().open(snapshot_file(home, snapshot, index))?;
        // It may be a log that is still growing.
        let (size, hasher) = digest(source.take(config.max_fetch_bytes.saturating_add(1)), &copy)?;
        total += size;
        check_total(config, total)?;
        copies.push(copy);
        files.push(Snapped {
            name,
            size,
            sha256: hex(hasher),
            mime: mime_guess::from_path(path).first_or_octet_stream().to_string(),
        });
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
