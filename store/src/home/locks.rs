//! File locks, by which processes exclude each other and show that they are alive.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use fs_err::File;
use fs2::FileExt;
use tailpost_protocol::{Cause, Code, Result};

use super::{Home, Keep, private, replace_file};
use crate::pause;

/// How long a command waits for a lock. Its holder may have been stopped, and never let go.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(25);

impl Home {
    /// Takes a named lock, unless another holder has it. It ends with its holder, however that dies.
    pub fn try_lock(&self, name: &str) -> Result<Option<Lock>> {
        Lock::try_on(self.lock_file(name)?)
    }

    /// Waits for a named lock. If that takes too long, the error names its holder.
    pub fn lock(&self, name: &str) -> Result<Lock> {
        let started = Instant::now();
        loop {
            if let Some(mut lock) = self.try_lock(name)? {
                // Only for another's error message, so a full disk may lose it.
                let _ = lock.0.write_all(format!("{:<10}", std::process::id()).as_bytes());
                return Ok(lock);
            }
            if started.elapsed() >= LONGEST_WAIT {
                let pid = io::read_to_string(self.lock_file(name)?).unwrap_or_default();
                let holder = describe_process(pid.trim().parse().ok());
                return Err(Cause::Busy
                    .because(format!("the home's {name} lock is held by {holder}"))
                    .owner_hint("let that process go on (`fg`) or end it, and try again"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub(crate) fn lock_file(&self, name: &str) -> io::Result<File> {
        private().open(self.state().join("locks").join(name))
    }

    /// Becomes this home's one daemon.
    pub fn lock_daemon(&self) -> Result<Lock> {
        // A command that is asking `daemon_runs` holds the lock for an instant.
        for _ in 0..50 {
            if let Some(lock) = self.try_lock("daemon")? {
                // Only for the next daemon's error message, so a full disk may lose it.
                let _ = replace_file(
                    &self.state().join("daemon.pid"),
                    std::process::id().to_string().as_bytes(),
                    Keep::AsCopy,
                );
                return Ok(lock);
            }
            std::thread::sleep(Duration::from_millis(4));
        }
        let pid = fs_err::read_to_string(self.state().join("daemon.pid")).unwrap_or_default();
        Err(Code::DaemonRunning
            .because(format!("a daemon already serves {} (pid {pid})", self.0.display()))
            .owner_hint("stop it first, or give this one its own --home and port"))
    }

    pub fn daemon_runs(&self) -> Result<bool> {
        self.is_locked("daemon")
    }

    pub fn is_locked(&self, name: &str) -> Result<bool> {
        let file = self.lock_file(name)?;
        let _not_stopped = pause::put_off();
        let is_free = FileExt::try_lock_shared(file.file()).map(|()| Lock(file)).is_ok();
        Ok(!is_free)
    }
}

/// A process, as far as the system tells. Its arguments are left out, since they may hold a message.
pub(crate) fn describe_process(pid: Option<u32>) -> String {
    let Some(pid) = pid else { return "another process".into() };
    let stat = fs_err::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    match stat.split_once('(').and_then(|(_, rest)| rest.rsplit_once(") ")) {
        Some((name, rest)) if rest.starts_with(['T', 't']) => format!("process {pid} ({name}, stopped)"),
        Some((name, _)) => format!("process {pid} ({name})"),
        None => format!("process {pid}"),
    }
}

/// Held until it is dropped.
pub struct Lock(File);

impl Lock {
    /// Ends a lock whose name will never be used again.
    pub fn remove(self) {
        let _ = fs_err::remove_file(self.0.path());
    }

    /// Locks a file, unless another holder has it.
    pub fn try_on(file: File) -> Result<Option<Self>> {
        match FileExt::try_lock_exclusive(file.file()) {
            Ok(()) => Ok(Some(Self(file))),
            Err(error) if error.raw_os_error() == fs2::lock_contended_error().raw_os_error() => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned shares the descriptor.
        let _ = FileExt::unlock(self.0.file());
    }
}
