//! A file that is being received. It gets its name only once its size and hash are right.

use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fs_err::File;
use futures_util::{Stream, StreamExt};
use sha2::{Digest, Sha256};
use tailpost_protocol::{Code, Result};
use tailpost_store::Home;
use tailpost_store::home::private;

use super::{CHUNK, hex};
use crate::tasks::blocking;

/// How long a transfer may go without a byte.
pub(crate) const STALL: Duration = Duration::from_secs(30);

/// The slowest that a transfer may go, in bytes a second, beyond the time of one stall.
const SLOWEST: u64 = 1 << 10;

/// How long a transfer may have taken to bring so many bytes.
pub(super) fn time_for(bytes: u64) -> Duration {
    STALL + Duration::from_secs(bytes / SLOWEST)
}

/// The disk that a file arrives on, and how much of it must stay free.
#[derive(Clone)]
pub struct Room {
    pub home: Home,
    pub reserve: u64,
}

impl Room {
    pub fn check(&self, adding: u64) -> Result<()> {
        self.home.check_space(adding, self.reserve)
    }
}

pub struct Partial {
    room: Room,
    path: PathBuf,
    file: File,
    hasher: Sha256,
    pub size: u64,
}

/// Reads to the end, and gives the length and the hash. Each piece also goes to `copy`.
pub(super) fn digest(mut source: impl Read, mut copy: impl Write) -> std::io::Result<(u64, Sha256)> {
    let (mut buffer, mut hasher, mut size) = (vec![0; CHUNK], Sha256::new(), 0);
    while let read @ 1.. = source.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
        copy.write_all(&buffer[..read])?;
        size += read as u64;
    }
    Ok((size, hasher))
}

impl Partial {
    /// Opens a file, and takes up whatever it already holds.
    pub async fn resume(path: PathBuf, room: Room) -> Result<Self> {
        blocking(move || {
            let file = private().open(&path)?;
            let (size, hasher) = digest(&file, std::io::sink())?;
            Ok(Self { room, path, file, hasher, size })
        })
        .await
    }

    pub fn restart(&mut self) -> Result<()> {
        self.hasher = Sha256::new();
        self.size = 0;
        Ok(self.file.set_len(0).and_then(|()| self.file.rewind())?)
    }

    /// Appends a stream, up to `limit` bytes in all. The inner error is the stream's; what came before it is kept.
    pub async fn fill<E: std::error::Error + 'static>(
        mut self,
        mut chunks: impl Stream<Item = Result<Bytes, E>> + Unpin,
        limit: u64,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<(Self, Result<()>)> {
        let (sender, mut receiver) = tokio::sync::mpsc::channel::<Bytes>(8);
        let (mut size, first, started) = (self.size, self.size, Instant::now());
        let write = blocking(move || {
            while let Some(chunk) = receiver.blocking_recv() {
                // Others may have used the room that there was at the start.
                self.room.check(chunk.len() as u64)?;
                self.file.write_all(&chunk)?;
                self.hasher.update(&chunk);
                self.size += chunk.len() as u64;
            }
            Ok(self)
        });
        let read = async move {
            let cut = |why: &str| Code::Unreachable.because(format!("the transfer was cut: {why}"));
            while let Some(chunk) =
                tokio::time::timeout(STALL, chunks.next()).await.map_err(|_| cut("it stalled"))?
            {
                let chunk = chunk.map_err(|error| cut(&tailpost_tailnet::root_cause(&error)))?;
                size += chunk.len() as u64;
                if size > limit {
                    return Err(Code::BadFile.because("it is longer than its message says"));
                }
                if started.elapsed() > time_for(size - first) {
                    return Err(cut("it is too slow"));
                }
                if sender.send(chunk).await.is_err() {
                    break;
                }
                progress(size);
            }
            Ok(())
        };
        let (written, read) = tokio::join!(write, read);
        Ok((written?, read))
    }

    pub fn matches(&self, size: u64, sha256: &str) -> bool {
        self.size == size && hex(self.hasher.clone()) == sha256
    }

    /// Syncs the file, and gives it its name. The name is durable once the caller has synced the folder.
    pub async fn keep_as(self, path: &Path) -> Result<()> {
        let path = path.to_owned();
        blocking(move || {
            self.file.sync_data()?;
            Ok(fs_err::rename(&self.path, &path)?)
        })
        .await
    }
}
