//! Bringing a message's files into its folder.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{Request, header};
use http_body_util::BodyDataStream;
use schemars::JsonSchema;
use serde::Serialize;
use tailpost_config::{DEFAULT_PORT, NodeId};
use tailpost_protocol::envelope::Attachment;
use tailpost_protocol::wire::CONFIRM_HEADER;
use tailpost_protocol::{Cause, Code, Error, Hint, Result};
use tailpost_store::Mailbox;
use tailpost_store::home::{Lock, make_dir, private};
use tailpost_store::inbox::Message;
use url::Url;

use super::partial::{STALL, digest, time_for};
use super::{Partial, Room, hex, read_from, snapshot_file, sync_folder, upload_file};
use crate::LocalNode;
use crate::link::Link;
use crate::tasks::blocking;

/// How long the sender gets to take note that its files have arrived.
const CONFIRM: Duration = Duration::from_secs(2);

/// A file that is in place and verified.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Fetched {
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
    pub sha256: String,
}

type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// Whether someone here wants the files, or the daemon takes them in case.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Asked {
    Yes,
    No,
}

/// Brings or checks all of a message's files. `progress` is told how many bytes are done.
pub async fn fetch(here: &LocalNode, message: &Message, progress: Progress<'_>) -> Result<Vec<Fetched>> {
    fetch_some(here, message, Asked::Yes, |_| true, progress).await
}

/// What the daemon takes unasked: files that fit the budget, from a port where a daemon is expected.
pub(super) async fn fetch_unasked(here: &LocalNode, message: &Message) -> Result<Vec<Fetched>> {
    let config = here.config();
    // Unasked files must not be what fills the disk and stops the mail.
    let spare = here.home.free_bytes()?.saturating_sub(config.min_free_bytes.saturating_mul(2));
    let mut budget = config.prefetch_bytes.min(spare);
    let expected = [Some(DEFAULT_PORT), Some(config.port.get()), message.reply_port];
    let wanted = |file: &Attachment| match file.url.as_ref().filter(|_| message.sender.peer().is_some()) {
        Some(url) if !expected.contains(&Some(port_of(url))) => false,
        Some(_) => budget.checked_sub(file.size).map(|left| budget = left).is_some(),
        None => true,
    };
    fetch_some(here, message, Asked::No, wanted, &|_| {}).await
}

/// One file's failure does not keep the others from coming.
async fn fetch_some(
    here: &LocalNode,
    message: &Message,
    asked: Asked,
    mut wanted: impl FnMut(&Attachment) -> bool,
    progress: Progress<'_>,
) -> Result<Vec<Fetched>> {
    let files = message.envelope.attachments();
    if files.is_empty() {
        return Ok(Vec::new());
    }
    let wanted: Vec<_> = files.iter().enumerate().filter(|(_, file)| wanted(file)).collect();
    if wanted.is_empty() {
        return note_fetched(here, message, false).await.map(|()| Vec::new());
    }
    if message.sender.peer().is_some() && !message.envelope.is_pull() && !message.files_fetched {
        let (seq, bytes) =
            (message.seq, wanted.iter().map(|(_, file)| file.size).fold(0, u64::saturating_add));
        let amount = (wanted.len(), bytes);
        here.change(move |tx, config, now| tx.reserve_files(config, seq, amount, asked == Asked::Yes, now))
            .await?;
    }
    let mut fetcher = Fetcher::start(here, message, asked).await?;
    let (mut fetched, mut failure, mut done) = (Vec::new(), None, 0);
    for (index, file) in wanted {
        match fetcher.bring(index, file, &|bytes| progress(done + bytes)).await {
            Ok(path) => fetched.push(Fetched {
                name: file.name.clone(),
                path,
                size: file.size,
                sha256: file.sha256.clone(),
            }),
            Err(error) => {
                let hint = error.hint.clone().unwrap_or_else(|| Hint::FetchAgain(message.id().clone()));
                let named = error.clone().reworded(format!("{}: {error}", file.name)).hint(hint);
                if failure.get_or_insert(named).code == Code::Unreachable {
                    break;
                }
            }
        }
        done += file.size;
        progress(done);
    }
    sync_folder(fetcher.folder.join("files")).await?;
    if let Some(failure) = failure {
        return Err(failure.details(serde_json::json!({"fetched": fetched})));
    }
    note_fetched(here, message, fetched.len() == files.len()).await?;
    if fetched.len() == files.len() {
        fetcher.confirm().await;
    }
    Ok(fetched)
}

async fn note_fetched(mailbox: &Mailbox, message: &Message, all: bool) -> Result<()> {
    let message = message.clone();
    mailbox.change(move |tx, _, now| tx.fetched(&message, all, now)).await
}

fn port_of(url: &Url) -> u16 {
    url.port().unwrap_or(80)
}

fn mismatch() -> Error {
    Code::BadFile.because("its size or SHA-256 is not what the message says")
}

/// Whether something is at `path`. A symlink there could lead out of the folder, so it is an error.
fn is_there(path: &Path, is_right_kind: fn(&std::fs::Metadata) -> bool) -> Result<bool> {
    match fs_err::symlink_metadata(path) {
        Ok(found) if is_right_kind(&found) => Ok(true),
        Ok(_) => Err(Code::BadFile
            .because(format!("a symlink or something else is in the way at {}", path.display()))
            .hint("remove it")),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Waits for another fetcher for as long as it is getting somewhere. The daemon only comes back later.
async fn wait_for_turn(folder: &Path, asked: Asked) -> Result<Lock> {
    let patience = if asked == Asked::Yes { 2 * STALL } else { Duration::ZERO };
    let (mut since, mut bytes) = (Instant::now(), 0);
    loop {
        if let Some(lock) = Lock::try_on(private().open(folder.join("lock"))?)? {
            return Ok(lock);
        }
        if since.elapsed() >= patience {
            let before = std::mem::replace(&mut bytes, super::size_of_all(folder)?);
            if bytes == before || asked == Asked::No {
                return Err(Cause::Busy
                    .because("another process is fetching its files")
                    .owner_hint("if that has been stopped, let it go on (`fg`) or end it"));
            }
            since = Instant::now();
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// The one fetcher of a message, in whichever process.
struct Fetcher<'a> {
    here: &'a LocalNode,
    message: &'a Message,
    folder: PathBuf,
    link: Option<(u16, Link)>,
    room: Room,
    /// Where the sender wants to be told that all the files are here.
    confirm_at: Option<String>,
    _only_one: Lock,
}

impl<'a> Fetcher<'a> {
    async fn start(here: &'a LocalNode, message: &'a Message, asked: Asked) -> Result<Self> {
        let folder = here.home.message_dir(message.id());
        for folder in [&folder, &folder.join("files")] {
            is_there(folder, std::fs::Metadata::is_dir)?;
            make_dir(folder)?;
        }
        is_there(&folder.join("lock"), std::fs::Metadata::is_file)?;
        let lock = wait_for_turn(&folder, asked).await?;
        // Unasked files must not be what fills the disk and stops the mail.
        let reserve = here.config().min_free_bytes.saturating_mul(if asked == Asked::Yes { 1 } else { 2 });
        let room = Room { home: here.home.clone(), reserve };
        Ok(Self { here, message, folder, link: None, room, confirm_at: None, _only_one: lock })
    }

    /// If this is lost, the sender only keeps its copy for longer.
    async fn confirm(&mut self) {
        if let (Some(path), Some((_, link))) = (&self.confirm_at, &mut self.link) {
            let _ =
                tokio::time::timeout(CONFIRM, link.call(Request::delete(path), Body::empty(), CONFIRM)).await;
        }
    }

    async fn bring(&mut self, index: usize, file: &Attachment, progress: Progress<'_>) -> Result<PathBuf> {
        let (home, path) = (&self.here.home, self.folder.join("files").join(&file.name));
        if is_there(&path, std::fs::Metadata::is_file)? {
            let present = path.clone();
            let (size, hasher) =
                blocking(move || Ok(digest(fs_err::File::open(present)?, std::io::sink())?)).await?;
            if size != file.size || hex(hasher) != file.sha256 {
                let problem = format!("{} has been changed, and is left as it is", path.display());
                return Err(Code::BadFile.because(problem).hint("move it away to fetch the original again"));
            }
            return Ok(path);
        }
        let part = self.folder.join(format!("{index}.part"));
        let source =
            if file.url.is_some() { part } else { upload_file(home, self.message.id(), index, &file.sha256) };
        if !is_there(&source, std::fs::Metadata::is_file)? && file.url.is_none() {
            return Err(Code::NotFound
                .because("the uploaded copy is gone")
                .hint("ask the sender for it again"));
        }
        let mut partial = Partial::resume(source, self.room.clone()).await?;
        if let Some(url) = &file.url {
            self.room.check(file.size.saturating_sub(partial.size))?;
            partial = match self.message.sender.peer() {
                Some(peer) => self.download(&peer.id, url, file, partial, progress).await?,
                None => self.copy_snapshot(index, file, partial, progress).await?,
            };
        }
        if !partial.matches(file.size, &file.sha256) {
            return Err(mismatch());
        }
        partial.keep_as(&path).await.map(|()| path)
    }

    async fn copy_snapshot(
        &self,
        index: usize,
        file: &Attachment,
        mut partial: Partial,
        progress: Progress<'_>,
    ) -> Result<Partial> {
        let offer = self.here.read(|db| db.offer_of(self.message.id()))?;
        let offer = offer.ok_or_else(|| {
            Code::NotFound.because("its snapshot is no longer kept").hint("ask the sender for it again")
        })?;
        partial.restart()?;
        let chunks = read_from(&snapshot_file(&self.here.home, &offer.snapshot, index), 0..file.size).await?;
        let (partial, ended) = partial.fill(chunks, file.size, progress).await?;
        ended.map(|()| partial)
    }

    /// The URL gives only the port and the path. The host is the verified sender, whatever the URL says.
    async fn download(
        &mut self,
        node: &NodeId,
        url: &Url,
        file: &Attachment,
        mut partial: Partial,
        progress: Progress<'_>,
    ) -> Result<Partial> {
        let decoded = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
        if !url.path().starts_with("/f/") || decoded.split(['/', '\\']).any(|step| step == "..") {
            return Err(Code::BadFile
                .because("its URL is not under /f/, so it is not fetched")
                .hint("ask the sender for it again"));
        }
        self.link.take_if(|(port, _)| *port != port_of(url));
        let (_, link) =
            self.link.get_or_insert_with(|| (port_of(url), Link::new(self.here, node, port_of(url))));
        let (mut furthest, mut may_start_over) = (partial.size, true);
        let (first, started) = (partial.size, Instant::now());
        while !partial.matches(file.size, &file.sha256) {
            if partial.size >= file.size {
                partial.restart()?;
            }
            let request = Request::get(url.path());
            let request = if partial.size > 0 {
                request.header(header::RANGE, format!("bytes={}-", partial.size))
            } else {
                request
            };
            let response = match tokio::time::timeout(STALL, link.start(request, Body::empty())).await {
                Ok(answered) => answered.map_err(|failure| Code::Unreachable.because(failure))?,
                Err(_) => return Err(Code::Unreachable.because("the sender does not answer")),
            };
            match response.status().as_u16() {
                206 => {}
                200 => partial.restart()?,
                404 => {
                    let message = self.message.clone();
                    self.here.write(move |tx| tx.files_withdrawn(&message)).await?;
                    return Err(Code::NotFound
                        .because("its offer has lapsed: the sender no longer offers it")
                        .hint("ask the sender for it again"));
                }
                status @ (408 | 429 | 500..) => {
                    return Err(Code::Unreachable.because(format!("the sender answered {status}")));
                }
                status => return Err(Code::Refused.because(format!("the sender answered {status}"))),
            }
            if response.headers().contains_key(CONFIRM_HEADER) {
                self.confirm_at = url.path().rsplit_once('/').map(|(offer, _)| offer.into());
            }
            let resumed = partial.size > 0;
            let ended;
            (partial, ended) =
                partial.fill(BodyDataStream::new(response.into_body()), file.size, progress).await?;
            match ended {
                Ok(()) if partial.matches(file.size, &file.sha256) => {}
                // Go on for as long as each try gets further.
                Err(cut) if cut.code == Code::Unreachable && partial.size <= furthest => return Err(cut),
                Err(cut)
                    if cut.code == Code::Unreachable
                        && started.elapsed() > time_for(partial.size - first.min(partial.size)) =>
                {
                    return Err(cut);
                }
                Err(cut) if cut.code == Code::Unreachable => furthest = partial.size,
                _ => {
                    partial.restart()?;
                    // The fault may have been in the part from an earlier try.
                    if !(resumed && std::mem::take(&mut may_start_over)) {
                        return Err(mismatch());
                    }
                }
            }
        }
        Ok(partial)
    }
}
