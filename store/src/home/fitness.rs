//! Homes that are refused before anything is written in them.

use std::path::Path;

use tailpost_protocol::{Code, Result};

use super::Home;

/// `is_default` is whether the home is `~/.tailpost`, which is made unasked.
pub(super) fn check(home: &Home, is_default: bool) -> Result<()> {
    let state = home.state();
    let Some(nearest) = state.ancestors().find(|path| path.exists()) else { return Ok(()) };
    if is_default || nearest.starts_with(home.path()) {
        check_owner(home, nearest)?;
    }
    match network_file_system(nearest) {
        Some(kind) => Err(Code::HomeUnfit
            .because(format!(
                "{} is on a network file system ({kind}), where the store's locks do not hold and mail can be lost",
                home.path().display()
            ))
            .owner_hint("move the home to a local disk, and name it with --home or TAILPOST_HOME")),
        None => Ok(()),
    }
}

/// Whatever another user made here, such as a lock under `sudo -E`, the owner's daemon could not open.
#[cfg(unix)]
fn check_owner(home: &Home, nearest: &Path) -> Result<()> {
    use std::os::unix::fs::MetadataExt;
    let (user, state) = (rustix::process::geteuid().as_raw(), home.state());
    for path in [home.path(), nearest] {
        let Ok(owner) = path.metadata().map(|about| about.uid()) else { continue };
        // A mounted volume often belongs to root, and is open to the user whom it is for.
        if owner != user && (owner != 0 || path == state) {
            return Err(Code::HomeUnfit
                .because(format!(
                    "{} belongs to the user {owner}, and this command runs as the user {user}",
                    path.display()
                ))
                .hint(format!(
                    "run it as the owner (`sudo -u '#{owner}' tailpost ...`), or hand the whole home over with `chown -R`"
                )));
        }
    }
    Ok(())
}

#[cfg(not(unix))]
#[expect(clippy::unnecessary_wraps, reason = "only Unix has owners")]
fn check_owner(_: &Home, _: &Path) -> Result<()> {
    Ok(())
}

#[cfg(target_os = "linux")]
fn network_file_system(path: &Path) -> Option<String> {
    const FUSE: u32 = 0x6573_5546;
    // The numbers are those of statfs(2), whose field is signed on some platforms.
    let magic = i128::from(nix::sys::statfs::statfs(path).ok()?.filesystem_type().0);
    let kind = match u32::try_from(magic & 0xffff_ffff).ok()? {
        0x6969 => "nfs",
        0x517b | 0xff53_4d42 | 0xfe53_4d42 => "smb",
        0x5346_414f | 0x6b41_4653 => "afs",
        0x00c3_6400 => "ceph",
        0x7375_7245 => "coda",
        0x0bd0_0bd0 => "lustre",
        FUSE => {
            let device = std::os::unix::fs::MetadataExt::dev(&path.metadata().ok()?);
            let device = format!("{}:{}", nix::sys::stat::major(device), nix::sys::stat::minor(device));
            return remote_fuse(&fs_err::read_to_string("/proc/self/mountinfo").ok()?, &device);
        }
        _ => return None,
    };
    Some(kind.into())
}

/// FUSE also serves local disks, so only its table of mounts can tell.
#[cfg(target_os = "linux")]
fn remote_fuse(mounts: &str, device: &str) -> Option<String> {
    const REMOTE: &[&str] =
        &["sshfs", "rclone", "s3fs", "gcsfuse", "glusterfs", "ceph-fuse", "juicefs", "gvfsd-fuse"];
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(device))?;
    let kind = mount.split_once(" - fuse.")?.1.split(' ').next()?;
    REMOTE.contains(&kind).then(|| kind.into())
}

#[cfg(target_os = "macos")]
fn network_file_system(path: &Path) -> Option<String> {
    let about = nix::sys::statfs::statfs(path).ok()?;
    let kind = about.filesystem_type_name();
    ["nfs", "smbfs", "afpfs", "webdav"].contains(&kind).then(|| kind.into())
}

/// A mapped drive resolves to its share.
#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn network_file_system(path: &Path) -> Option<String> {
    path.canonicalize().ok()?.to_str()?.starts_with(r"\\?\UNC\").then(|| "smb".into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_remote_fuse_mount_is_refused() {
        let mounts = "40 1 0:51 / /far rw shared:2 - fuse.sshfs me@far:/ rw\n41 1 0:52 / /safe rw - fuse.gocryptfs /c rw\n";
        assert_eq!(remote_fuse(mounts, "0:51").as_deref(), Some("sshfs"));
        assert_eq!(remote_fuse(mounts, "0:52"), None);
    }
}
