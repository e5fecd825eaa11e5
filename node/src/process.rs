//! Child processes: found as a shell would, and unable to leave anything running behind a timeout.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::OnceLock;

use tokio::process::{Child, Command};

/// On Windows the standard library tries only `.exe`, and would miss the `codex.cmd` that npm installs.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    match cfg!(windows).then(|| which::which(&program)) {
        Some(Ok(found)) => Command::new(found),
        _ => Command::new(program),
    }
}

/// A child in a process group of its own. Dropping it before the child has ended kills the whole group.
pub struct Group {
    pub child: Child,
    /// Leads the group, and kills it if this process dies.
    guard: Option<Child>,
}

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        #[cfg(unix)]
        command.process_group(0);
        Ok(Self { child: command.kill_on_drop(true).spawn()?, guard: None })
    }

    /// Like [`Self::spawn`], but the group does not outlive this process, even after `kill -9`.
    pub fn spawn_tethered(command: &mut Command) -> io::Result<Self> {
        // Its input ends only when we do, and it then signals its own group.
        let mut guard = Command::new("/bin/sh");
        guard.args(["-c", "read -r _; kill -9 0"]).stdin(std::process::Stdio::piped());
        #[cfg(unix)]
        let guard = {
            let guard = guard.process_group(0).kill_on_drop(true).spawn()?;
            command.process_group(guard.id().and_then(|id| id.try_into().ok()).unwrap_or(0));
            Some(guard)
        };
        #[cfg(not(unix))]
        let guard = None;
        Ok(Self { child: command.kill_on_drop(true).spawn()?, guard })
    }

    /// Waits for the child. What it has left running is meant to stay, as when an adapter detaches.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = self.child.wait().await?;
        if let Some(guard) = &mut self.guard {
            // Waiting closes its input, so it must be dead first.
            guard.kill().await?;
        }
        Ok(status)
    }
}

#[cfg(unix)]
impl Drop for Group {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        // There is no id once the leader has been reaped, so this cannot hit a later owner of the number.
        if let Some(leader) =
            self.guard.as_ref().unwrap_or(&self.child).id().and_then(|id| Pid::from_raw(id.try_into().ok()?))
        {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// Windows has no groups. Killing only the shell of a `.cmd` would leave the program itself running.
#[cfg(windows)]
impl Drop for Group {
    fn drop(&mut self) {
        if let Some(id) = self.child.id() {
            let _ =
                std::process::Command::new("taskkill").args(["/T", "/F", "/PID", &id.to_string()]).output();
        }
    }
}

static OWN_PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// Says that this process is the `tailpost` command. Call it early: after an upgrade, Linux gives the path of the
/// deleted file.
pub fn declare_own_program() -> io::Result<()> {
    let program = std::env::current_exe()?;
    OWN_PROGRAM.get_or_init(|| program);
    Ok(())
}

/// The `tailpost` command. A program that only links the library has it on its PATH, if at all.
pub fn tailpost_program() -> PathBuf {
    OWN_PROGRAM.get().cloned().unwrap_or_else(|| "tailpost".into())
}

/// The same, to be run now. On Linux it is this very version, even after an upgrade.
pub fn tailpost_command() -> Command {
    let is_ours = cfg!(target_os = "linux") && OWN_PROGRAM.get().is_some();
    command(if is_ours { "/proc/self/exe".into() } else { tailpost_program() })
}
