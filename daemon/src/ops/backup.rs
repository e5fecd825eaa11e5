//! `backup`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tailpost_mailbox::home::sync_dir;
use tailpost_mailbox::{Code, Result};

use crate::App;
use crate::files::walk;

#[derive(Debug, Serialize)]
pub struct Backup {
    pub path: PathBuf,
    pub files: u64,
    pub bytes: u64,
}

impl App {
    /// Writes the home as a tar archive. Unpacking it into an empty folder restores it.
    pub async fn backup(&self, path: &Path) -> Result<Backup> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().filter(|_| !path.exists());
        let folder = folder.ok_or_else(|| {
            Code::AlreadySet
                .because(format!("{} exists", path.display()))
                .hint("a backup never overwrites; choose a new name")
        })?;
        let _nothing_removed = self.lock_files().await?;
        // What an interrupted backup leaves is mail too, so its name says whose it is.
        let stem = path.with_added_extension("draft-");
        let scratch = || {
            let name = stem.file_name().unwrap_or_default();
            tempfile::Builder::new().prefix(name).suffix(".part").tempfile_in(folder).map_err(|error| {
                Code::Storage.because(format!("cannot write in {}: {error}", folder.display()))
            })
        };
        let (store, draft) = (scratch()?, scratch()?);
        // The store is copied first, so every file that it knows of is already there.
        self.read(|db| db.copy_to(store.path()))?;
        let (mut archive, mut files) = (tar::Builder::new(io::BufWriter::new(draft.as_file())), 0);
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
        add(store.path(), Path::new("state/tailpost.db"))?;
        add(&self.home.config(), Path::new("config.json"))?;
        // An upload moves into the inbox, so in this order it is seen in one or the other.
        for part in ["uploads", "outbox", "inbox"] {
            walk(&self.home.path().join(part), &mut |file, _| {
                let is_partial = file.extension().is_some_and(|ending| ending == "part")
                    && !file.parent().is_some_and(|p| p.ends_with("files"));
                if is_partial {
                    Ok(())
                } else {
                    add(file, file.strip_prefix(self.home.path()).unwrap_or(file))
                }
            })?;
        }
        archive.into_inner()?.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
        let bytes = draft.persist_noclobber(&path).map_err(|error| error.error)?.metadata()?.len();
        sync_dir(folder)?;
        Ok(Backup { path, files, bytes })
    }
}
