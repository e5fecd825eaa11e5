//! Child processes that cannot leave anything running behind a timeout.

use std::io;
use std::process::ExitStatus;

use tokio::process::{Child, Command};

/// A child that leads its own process group. Dropping it before it has ended kills the whole group.
pub(crate) struct Group {
    pub child: Child,
}

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        #[cfg(unix)]
        command.process_group(0);
        Ok(Self { child: command.kill_on_drop(true).spawn()? })
    }

    /// Waits for the leader. What it has left running is meant to stay, as when an adapter detaches.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }
}

#[cfg(unix)]
impl Drop for Group {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        // There is no id once the child has been reaped, so this cannot hit a later owner of the number.
        if let Some(leader) = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
