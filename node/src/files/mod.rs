//! Files on their way out and in. None is ever held in memory whole.

mod fetch;
pub(crate) mod folder;
mod partial;
mod prefetch;
mod snapshot;
mod sweep;

use std::path::{Path, PathBuf};

use bytes::Bytes;
use data_encoding::HEXLOWER;
use futures_util::Stream;
use sha2::{Digest, Sha256};
use tailpost_protocol::{MessageId, Result};
use tailpost_store::Home;
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use crate::tasks::blocking;

pub use fetch::{Fetched, fetch};
pub use folder::{Folder, Stray, stray};
pub use partial::{Partial, Room};
pub use prefetch::prefetch;
pub(crate) use snapshot::snapshot_with;
pub use snapshot::{Snapshot, Strays, snapshot};
pub(crate) use sweep::{clear_litter, clear_uploads, lock_files, remove, sweep, sweep_with};

/// How much is read or written at a time.
const CHUNK: usize = 256 << 10;

fn hex(hasher: Sha256) -> String {
    HEXLOWER.encode(&hasher.finalize())
}

pub async fn sync_folder(path: PathBuf) -> Result<()> {
    blocking(move || Ok(tailpost_store::home::sync_dir(&path)?)).await
}

pub async fn read_from(
    path: &Path,
    range: std::ops::Range<u64>,
) -> std::io::Result<impl Stream<Item = std::io::Result<Bytes>> + use<>> {
    let mut file = fs_err::tokio::File::open(path).await?;
    file.seek(std::io::SeekFrom::Start(range.start)).await?;
    Ok(tokio_util::io::ReaderStream::with_capacity(file.take(range.end - range.start), CHUNK))
}

/// Where a snapshot keeps its `index`th file. Names on disk are ours, never the user's.
pub fn snapshot_file(home: &Home, snapshot: &str, index: usize) -> PathBuf {
    home.snapshots().join(snapshot).join(index.to_string())
}

/// Where an uploaded file waits for its request to be committed.
pub fn upload_file(home: &Home, id: &MessageId, index: usize, sha256: &str) -> PathBuf {
    home.uploads().join(id.file_stem()).join(format!("{index}-{sha256}"))
}

/// Visits the regular files at or under a path. It follows no symlink, and one that vanishes is no error.
pub fn walk(path: &Path, visit: &mut impl FnMut(&Path, u64) -> Result<()>) -> Result<()> {
    match fs_err::symlink_metadata(path) {
        Ok(about) if about.is_file() => visit(path, about.len()),
        Ok(about) if about.is_dir() => {
            fs_err::read_dir(path)?.try_for_each(|entry| walk(&entry?.path(), visit))
        }
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// The bytes of the files at or under a path.
pub(crate) fn size_of_all(path: &Path) -> Result<u64> {
    let mut bytes = 0;
    walk(path, &mut |_, size| {
        bytes += size;
        Ok(())
    })?;
    Ok(bytes)
}
