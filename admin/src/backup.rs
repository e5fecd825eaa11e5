//! `backup`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tailpost_config::Time;
use tailpost_node::files::walk;
use tailpost_node::tasks::blocking;
use tailpost_protocol::{Code, Result};
use tailpost_store::db::{Salvaged, salvage};
use tailpost_store::home::{Bell, Lock, make_private, private, sync_dir};
use tailpost_store::{Home, Store};

/// What an interrupted backup leaves is mail too, so its name says whose it is.
const DRAFT: &str = "tailpost-backup-";

#[derive(Debug, Serialize)]
pub struct Backup {
    pub path: PathBuf,
    pub files: u64,
    pub bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub salvaged: Option<Salvaged>,
}

/// Writes a home as a tar archive. Unpacking it into an empty folder restores it. Dropping this leaves nothing.
/// With `is_damaged` it saves what can still be read, and needs no store that opens.
pub async fn backup(home: Home, path: &Path, is_damaged: bool) -> Result<Backup> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().filter(|_| !path.exists()).map(Path::to_owned).ok_or_else(|| {
        Code::AlreadySet
            .because(format!("{} exists", path.display()))
            .hint("a backup never overwrites; choose a new name")
    })?;
    remove_abandoned_drafts(&folder);
    let draft = tempfile::Builder::new().prefix(DRAFT).suffix(".part").tempdir_in(&folder);
    let draft = draft
        .map_err(|error| Code::Storage.because(format!("cannot write in {}: {error}", folder.display())))?;
    make_private(draft.path())?;
    let _in_use = Lock::try_on(private().open(draft.path().join("lock"))?)?;
    let scratch = draft.path().to_owned();
    let (files, salvaged) = blocking(move || {
        let (_nothing_removed, store) = (home.lock("files")?, scratch.join("store"));
        // The store is copied first, so every file that it knows of is already there.
        let salvaged = copy_store(&home, &store, is_damaged)?;
        Ok((write_archive(&home, &scratch)?, salvaged))
    })
    .await?;
    tempfile::TempPath::try_from_path(draft.path().join("archive"))?
        .persist_noclobber(&path)
        .map_err(|error| error.error)?;
    sync_dir(&folder)?;
    Ok(Backup { bytes: fs_err::metadata(&path)?.len(), path, files, salvaged })
}

/// Only a backup that was killed outright leaves one.
fn remove_abandoned_drafts(folder: &Path) {
    for entry in fs_err::read_dir(folder).into_iter().flatten().flatten() {
        let is_draft = entry.file_name().to_string_lossy().starts_with(DRAFT)
            && entry.path().extension() == Some("part".as_ref());
        let is_unused = || {
            fs_err::File::open(entry.path().join("lock"))
                .is_ok_and(|file| matches!(Lock::try_on(file), Ok(Some(_))))
        };
        if is_draft && is_unused() {
            let _ = fs_err::remove_dir_all(entry.path());
        }
    }
}

fn copy_store(home: &Home, to: &Path, is_damaged: bool) -> Result<Option<Salvaged>> {
    if is_damaged {
        let _no_daemon =
            home.lock_daemon().map_err(|running| running.hint("stop it, and any workers, first"))?;
        return salvage(home, to).map(Some);
    }
    let mut store = Store::open(home, Bell::Command)?;
    store.notice_restore(Time::now())?;
    store.read(|db| db.copy_to(to, Time::now())).map(|()| None)
}

/// Writes `archive` beside the copied `store`, and gives the number of files in it.
fn write_archive(home: &Home, scratch: &Path) -> Result<u64> {
    let draft = private().open(scratch.join("archive"))?;
    let (mut archive, mut files) = (tar::Builder::new(io::BufWriter::new(&draft)), 0);
    let mut last = PathBuf::new();
    let mut add = |source: &Path, name: &Path| {
        let file = match fs_err::File::open(source) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        let mut header = tar::Header::new_gnu();
        header.set_metadata(&file.metadata()?);
        // Without entries of their own, the folders would be restored open to everyone.
        let folders: Vec<_> = name.ancestors().skip(1).take_while(|it| !last.starts_with(it)).collect();
        for folder in folders.into_iter().rev() {
            let mut header = header.clone();
            header.set_entry_type(tar::EntryType::Directory);
            header.set_size(0);
            header.set_mode(0o700);
            archive.append_data(&mut header, folder, io::empty())?;
        }
        header.set_mode(0o600);
        (files, last) = (files + 1, name.into());
        // A run's output may be growing, and an entry must be exactly as long as its header says.
        let size = header.size()?;
        Ok(archive.append_data(&mut header, name, file.chain(io::repeat(0)).take(size))?)
    };
    add(&scratch.join("store"), Path::new("state/tailpost.db"))?;
    // Unpacked over an old home, this empty file keeps that home's log from being applied to this store.
    add(&scratch.join("lock"), Path::new("state/tailpost.db-wal"))?;
    add(&home.config(), Path::new("config.json"))?;
    // An upload moves into the inbox, so in this order it is seen in one or the other.
    for part in ["uploads", "outbox", "inbox"] {
        walk(&home.path().join(part), &mut |file, _| {
            let is_partial = file.extension().is_some_and(|ending| ending == "part")
                && !file.parent().is_some_and(|p| p.ends_with("files"));
            if is_partial || file.starts_with(scratch) {
                Ok(())
            } else {
                add(file, file.strip_prefix(home.path()).unwrap_or(file))
            }
        })?;
    }
    archive.into_inner()?.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
    Ok(files)
}
