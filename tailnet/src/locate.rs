//! Where tailscaled's LocalAPI may be on each platform.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

/// `lsof` hangs on a network volume that has gone away.
const LSOF_PATIENCE: Duration = Duration::from_secs(3);
/// While Tailscale is down a daemon looks for it several times a second, which is too often for `lsof`.
const LSOF_REST: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    /// A Unix socket, or a named pipe on Windows.
    Path(PathBuf),
    /// The macOS apps. Both values change when the app restarts.
    Loopback { port: u16, token: String },
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Loopback { port, .. } => write!(f, "127.0.0.1:{port}"),
        }
    }
}

/// One way to find tailscaled. What it gives may have been left by one that has since stopped.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Path(PathBuf),
    /// The folder in which the standalone macOS app leaves its port and token.
    Standalone(PathBuf),
    /// The App Store app holds a file open whose name has both.
    AppStore(Lsof),
}

impl Place {
    /// In the order in which they are tried. `os` is as in [`std::env::consts::OS`].
    pub fn usual(os: &str) -> Vec<Self> {
        let path = |path: &str| Self::Path(path.into());
        match os {
            "windows" => vec![path(r"\\.\pipe\ProtectedPrefix\Administrators\Tailscale\tailscaled")],
            // As in Tailscale's own command, an app comes before a plain tailscaled. The apps never run together.
            "macos" => vec![
                Self::Standalone("/Library/Tailscale".into()),
                Self::AppStore(Lsof::at("/usr/sbin/lsof".into())),
                path("/var/run/tailscaled.socket"),
            ],
            // Not /tmp, where containers and QNAP keep it: there any user could pose as tailscaled.
            _ => vec![
                path("/var/packages/Tailscale/var/tailscaled.sock"),
                path("/var/packages/Tailscale/etc/tailscaled.sock"),
                path("/var/run/tailscale/tailscaled.sock"),
            ],
        }
    }

    pub async fn endpoints(&mut self) -> io::Result<Vec<Endpoint>> {
        match self {
            Self::Path(path) => Ok(vec![Endpoint::Path(path.clone())]),
            Self::Standalone(folder) => standalone(folder).map(|endpoint| vec![endpoint]),
            Self::AppStore(lsof) => Ok(lsof.endpoints().await),
        }
    }
}

fn standalone(folder: &Path) -> io::Result<Endpoint> {
    let link = fs_err::read_link(folder.join("ipnport"))?;
    let port: u16 = link.to_string_lossy().parse().map_err(io::Error::other)?;
    let token = fs_err::read_to_string(folder.join(format!("sameuserproof-{port}")))?;
    Ok(Endpoint::Loopback { port, token: token.trim().into() })
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Lsof {
    program: PathBuf,
    ran_at: Option<Instant>,
    found: Vec<Endpoint>,
}

impl Lsof {
    pub fn at(program: PathBuf) -> Self {
        Self { program, ran_at: None, found: Vec::new() }
    }

    async fn endpoints(&mut self) -> Vec<Endpoint> {
        if self.ran_at.is_none_or(|at| at.elapsed() >= LSOF_REST) {
            let mut lsof = tokio::process::Command::new(&self.program);
            #[cfg(unix)]
            lsof.arg(format!("-u{}", rustix::process::getuid().as_raw()));
            lsof.args(["-n", "-a", "-c", "IPNExtension", "-F", "n"]).stdin(Stdio::null()).kill_on_drop(true);
            self.found = match tokio::time::timeout(LSOF_PATIENCE, lsof.output()).await {
                Ok(Ok(output)) => String::from_utf8_lossy(&output.stdout).lines().filter_map(proof).collect(),
                _ => Vec::new(),
            };
            self.ran_at = Some(Instant::now());
        }
        self.found.clone()
    }
}

fn proof(line: &str) -> Option<Endpoint> {
    let (port, token) = line.split_once(".tailscale.ipn.macos/sameuserproof-")?.1.split_once('-')?;
    Some(Endpoint::Loopback { port: port.parse().ok()?, token: token.into() })
}
