//! Where tailscaled's LocalAPI is on each platform.

use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    /// A Unix socket, or a named pipe on Windows.
    Path(PathBuf),
    /// The macOS apps. Both values change when the app restarts.
    Loopback { port: u16, token: String },
}

const PLACES: &[&str] = if cfg!(windows) {
    &[r"\\.\pipe\ProtectedPrefix\Administrators\Tailscale\tailscaled"]
} else if cfg!(target_os = "macos") {
    &["/var/run/tailscaled.socket"]
} else {
    // Not /tmp, where containers and QNAP keep it: there any user could pose as tailscaled.
    &[
        "/var/run/tailscale/tailscaled.sock",
        "/var/packages/Tailscale/var/tailscaled.sock",
        "/var/packages/Tailscale/etc/tailscaled.sock",
    ]
};

pub(crate) async fn platform_endpoint() -> Endpoint {
    if cfg!(target_os = "macos")
        && let Some(app) = app_store().await.or_else(|| standalone(Path::new("/Library/Tailscale")))
    {
        return app;
    }
    Endpoint::Path(PLACES.iter().find(|place| Path::new(place).exists()).unwrap_or(&PLACES[0]).into())
}

/// The App Store app holds a file open whose name has the port and the token.
async fn app_store() -> Option<Endpoint> {
    let user = std::env::var("USER").ok()?;
    let arguments = ["-n", "-a", "-u", &user, "-c", "IPNExtension", "-F", "n"];
    let listing = tokio::process::Command::new("/usr/sbin/lsof").args(arguments).output().await.ok()?;
    proof_in(&String::from_utf8_lossy(&listing.stdout))
}

fn proof_in(listing: &str) -> Option<Endpoint> {
    listing.lines().find_map(|line| {
        let (port, token) = line.split_once("/sameuserproof-")?.1.split_once('-')?;
        Some(Endpoint::Loopback { port: port.parse().ok()?, token: token.into() })
    })
}

fn standalone(folder: &Path) -> Option<Endpoint> {
    let port: u16 = fs_err::read_link(folder.join("ipnport")).ok()?.to_str()?.parse().ok()?;
    let token = fs_err::read_to_string(folder.join(format!("sameuserproof-{port}"))).ok()?;
    Some(Endpoint::Loopback { port, token: token.trim().into() })
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn both_macos_apps_give_a_port_and_a_token() {
        let expected = Some(Endpoint::Loopback { port: 61577, token: "2ae2".into() });
        assert_eq!(
            proof_in("p1\nn/dev/null\nn/Users/me/io.tailscale.ipn.macos/sameuserproof-61577-2ae2\n"),
            expected
        );

        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("61577", folder.path().join("ipnport")).unwrap();
        fs_err::write(folder.path().join("sameuserproof-61577"), "2ae2\n").unwrap();
        assert_eq!(standalone(folder.path()), expected);
    }
}
