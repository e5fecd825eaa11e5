//! A folder as one tar archive. The same contents always give the same bytes, as a request key needs.

use std::fs::Metadata;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Component, Path, PathBuf};

use tailpost_config::Config;
use tailpost_protocol::Error;
use tailpost_protocol::envelope::check_total;
use tailpost_protocol::{Code, Result};
use tar::{Header, HeaderMode};

use super::CHUNK;

/// The unit that a tar archive is made of.
const BLOCK: u64 = 512;

/// What is in a folder. No symlink in it has been followed.
pub struct Folder {
    /// Its real path.
    root: PathBuf,
    /// The one folder that the archive unpacks to.
    pub name: PathBuf,
    /// By their paths below the root, each folder before what is in it.
    members: Vec<(PathBuf, Member)>,
    pub strays: Vec<Stray>,
    /// The least that its archive takes.
    pub bytes: u64,
}

enum Member {
    File(Metadata),
    Folder(Metadata),
    /// With a target that stays inside, wherever the archive is unpacked.
    Symlink(Metadata, PathBuf),
}

/// Something that cannot travel.
pub struct Stray {
    /// Below the folder.
    pub path: PathBuf,
    pub why: &'static str,
}

pub(super) fn unreadable(error: io::Error) -> Error {
    Code::BadFile.because(error)
}

impl Folder {
    /// Lists a folder, and stops as soon as it is known to be too large.
    pub fn list(path: &Path, config: &Config) -> Result<Self> {
        let root = fs_err::canonicalize(path).map_err(unreadable)?;
        let name = path.file_name().or(root.file_name()).unwrap_or("folder".as_ref()).into();
        let top = Member::Folder(fs_err::metadata(&root).map_err(unreadable)?);
        let mut folder =
            Self { root, name, members: vec![(PathBuf::new(), top)], strays: Vec::new(), bytes: 0 };
        let mut unlisted = vec![PathBuf::new()];
        while let Some(parent) = unlisted.pop() {
            for entry in fs_err::read_dir(folder.root.join(&parent)).map_err(unreadable)? {
                let path = parent.join(entry.map_err(unreadable)?.file_name());
                let member = match examine(&folder.root, &path)? {
                    Ok(member) => member,
                    Err(stray) => {
                        folder.strays.push(stray);
                        continue;
                    }
                };
                match &member {
                    Member::File(about) => folder.bytes += about.len().next_multiple_of(BLOCK),
                    Member::Folder(_) => unlisted.push(path.clone()),
                    Member::Symlink(..) => {}
                }
                folder.bytes += BLOCK;
                check_total(config, folder.bytes)?;
                folder.members.push((path, member));
            }
        }
        folder.members.sort_by(|(one, _), (other, _)| one.cmp(other));
        folder.strays.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(folder)
    }

    /// Writes the archive. It has no times or owners, and of the modes only whether a file can be run.
    pub fn pack(&self, to: impl Write) -> Result<()> {
        let mut archive = tar::Builder::new(BufWriter::with_capacity(CHUNK, to));
        for (path, member) in &self.members {
            let (Member::File(about) | Member::Folder(about) | Member::Symlink(about, _)) = member;
            let (mut header, name) = (Header::new_gnu(), self.name.join(path));
            header.set_metadata_in_mode(about, HeaderMode::Deterministic);
            match member {
                Member::Folder(_) => archive.append_data(&mut header, name, io::empty())?,
                Member::Symlink(_, target) => archive.append_link(&mut header, name, target)?,
                Member::File(_) => {
                    let source = self.root.join(path);
                    // It may be a log that is still growing, and an entry must be as long as its header says.
                    let mut data = fs_err::File::open(&source).map_err(unreadable)?.take(about.len());
                    // A symlink may have taken its place since it was listed, or that of a folder above it.
                    let is_in_place = fs_err::canonicalize(&source).map_err(unreadable)? == source;
                    archive.append_data(&mut header, name, &mut data)?;
                    if !is_in_place || data.limit() > 0 {
                        return Err(Code::BadFile
                            .because(format!(
                                "{} changed while its folder was being packed",
                                source.display()
                            ))
                            .hint("try again"));
                    }
                }
            }
        }
        Ok(archive.into_inner()?.flush()?)
    }
}

/// Why one entry of a folder cannot travel with it, if it cannot. `root` is a real path.
pub fn stray(root: &Path, path: &Path) -> Result<Option<Stray>> {
    Ok(examine(root, path)?.err())
}

fn examine(root: &Path, path: &Path) -> Result<Result<Member, Stray>> {
    let about = fs_err::symlink_metadata(root.join(path)).map_err(unreadable)?;
    let stray = |why| Stray { path: path.into(), why };
    Ok(if about.is_file() {
        Ok(Member::File(about))
    } else if about.is_dir() {
        Ok(Member::Folder(about))
    } else if about.is_symlink() {
        let target = inner_target(root, path)?;
        target
            .map(|target| Member::Symlink(about, target))
            .ok_or_else(|| stray("a symlink that leads to nothing inside the folder"))
    } else {
        Err(stray("a pipe, a socket or a device"))
    })
}

/// A symlink's target, written so that it cannot lead out. `None` if it does.
fn inner_target(root: &Path, link: &Path) -> Result<Option<PathBuf>> {
    let written = fs_err::read_link(root.join(link)).map_err(unreadable)?;
    let only_descends =
        written.components().all(|step| matches!(step, Component::Normal(_) | Component::CurDir));
    let Ok(real) = root.join(link).canonicalize() else { return Ok(only_descends.then_some(written)) };
    let Ok(inner) = real.strip_prefix(root) else { return Ok(None) };
    if only_descends {
        return Ok(Some(written));
    }
    // An absolute path, or a way round through the outside, would lead elsewhere on another machine.
    let parent = link.parent().unwrap_or(Path::new(""));
    let shared = parent.components().zip(inner.components()).take_while(|(one, other)| one == other).count();
    let up = parent.components().skip(shared).map(|_| Component::ParentDir);
    let target: PathBuf = up.chain(inner.components().skip(shared)).collect();
    Ok(Some(if target.as_os_str().is_empty() { ".".into() } else { target }))
}
