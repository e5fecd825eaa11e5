//! Taking the write lock: in turn, and without waiting for ever on a process that has been stopped.

use std::sync::RwLockReadGuard;
use std::time::{Duration, Instant};

use fs_err::File;
use fs2::FileExt;
use rusqlite::Connection;
use tailpost_protocol::{Cause, Result};

use super::errors::failure;
use super::{Db, files};
use crate::home::{Bell, describe_process};
use crate::{Home, pause};

/// How long each waits at the gate, which only makes for fairness. It is there to hold the daemon back.
const DAEMON_AT_GATE: Duration = Duration::from_millis(200);
const COMMAND_AT_GATE: Duration = Duration::from_millis(10);
/// A gate that has stayed shut twice running is not waited at for this long.
const PASSED_BY_FOR: Duration = Duration::from_secs(2);
/// After one wait has run out, the lock's holder is unlikely to be about to let go.
const LITTLE_PATIENCE: Duration = Duration::from_secs(1);

/// Whoever waits for the write lock holds a gate, so a busy daemon cannot cut in.
pub(super) struct Turnstile {
    gate: File,
    gate_patience: Duration,
    was_shut: bool,
    passed_by_until: Option<Instant>,
    pub patience: Duration,
    has_given_up: bool,
}

impl Turnstile {
    pub fn new(home: &Home, role: Bell) -> Result<Self> {
        let gate = home.lock_file("gate")?;
        Ok(Self {
            gate,
            gate_patience: if role == Bell::Daemon { DAEMON_AT_GATE } else { COMMAND_AT_GATE },
            was_shut: false,
            passed_by_until: None,
            patience: crate::home::LONGEST_WAIT,
            has_given_up: false,
        })
    }

    /// Begins a write transaction. The guard must outlive it.
    pub fn begin(
        &mut self,
        connection: &mut Connection,
        home: &Home,
    ) -> Result<RwLockReadGuard<'static, ()>> {
        // The waiting is done here, where Ctrl-Z is harmless.
        connection.busy_handler(None::<fn(i32) -> bool>).map_err(failure)?;
        let begun = self.wait_in_turn(&Db(connection, home));
        let _ = FileExt::unlock(self.gate.file());
        connection.busy_handler(Some(super::wait_a_moment)).map_err(failure)?;
        self.has_given_up = begun.is_err();
        begun
    }

    fn wait_in_turn(&mut self, db: &Db<'_>) -> Result<RwLockReadGuard<'static, ()>> {
        let patience = if self.has_given_up { self.patience.min(LITTLE_PATIENCE) } else { self.patience };
        let (started, mut has_gate) = (Instant::now(), false);
        let is_passed_by = self.passed_by_until.is_some_and(|until| started < until);
        for tries in 0.. {
            has_gate = has_gate || FileExt::try_lock_exclusive(self.gate.file()).is_ok();
            if has_gate || is_passed_by || started.elapsed() >= self.gate_patience {
                let not_stopped = pause::put_off();
                match db.run("BEGIN IMMEDIATE", []) {
                    Err(error) if error.cause == Some(Cause::Busy) && started.elapsed() >= patience => break,
                    Err(error) if error.cause == Some(Cause::Busy) => {}
                    begun => {
                        if !has_gate && self.was_shut && !is_passed_by {
                            self.passed_by_until = Some(Instant::now() + PASSED_BY_FOR);
                        }
                        self.was_shut = !has_gate;
                        return begun.map(|_| not_stopped);
                    }
                }
            }
            super::wait_a_moment(tries);
        }
        Err(Cause::Busy
            .because(format!("the store is locked by {}", describe_process(files::writer_of(db.1))))
            .owner_hint("let that process go on (`fg`) or end it"))
    }
}
