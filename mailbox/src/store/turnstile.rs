//! Taking the write lock: in turn, and without waiting for ever on a process that has been stopped.

use std::sync::RwLockReadGuard;
use std::time::{Duration, Instant};

use fs_err::File;
use fs2::FileExt;
use rusqlite::Connection;

use super::{Db, files, pause};
use crate::home::describe_process;
use crate::{Cause, Home, Result};

/// The gate only makes for fairness, so one that stays shut for this long is passed by for a while.
const GATE_PATIENCE: Duration = Duration::from_millis(50);
const PASSED_BY_FOR: Duration = Duration::from_secs(1);
/// After one wait has run out, the lock's holder is unlikely to be about to let go.
const LITTLE_PATIENCE: Duration = Duration::from_secs(1);

/// Whoever waits for the write lock holds a gate, so a busy daemon cannot cut in.
pub(super) struct Turnstile {
    gate: File,
    passed_by_until: Option<Instant>,
    pub patience: Duration,
    has_given_up: bool,
}

impl Turnstile {
    pub fn new(home: &Home) -> Result<Self> {
        let gate = home.lock_file("gate")?;
        Ok(Self { gate, passed_by_until: None, patience: crate::home::LONGEST_WAIT, has_given_up: false })
    }

    /// Begins a write transaction. The guard must outlive it.
    pub fn begin(
        &mut self,
        connection: &mut Connection,
        home: &Home,
    ) -> Result<RwLockReadGuard<'static, ()>> {
        // The waiting is done here, where Ctrl-Z is harmless.
        connection.busy_handler(None::<fn(i32) -> bool>)?;
        let begun = self.wait_in_turn(&Db(connection, home));
        let _ = FileExt::unlock(self.gate.file());
        connection.busy_handler(Some(super::wait_a_moment))?;
        self.has_given_up = begun.is_err();
        begun
    }

    fn wait_in_turn(&mut self, db: &Db<'_>) -> Result<RwLockReadGuard<'static, ()>> {
        let patience = if self.has_given_up { self.patience.min(LITTLE_PATIENCE) } else { self.patience };
        let (started, mut has_turn) = (Instant::now(), false);
        for tries in 0.. {
            has_turn = has_turn || self.has_turn(started);
            if has_turn {
                let not_stopped = pause::put_off();
                match db.run("BEGIN IMMEDIATE", []) {
                    Err(error) if error.cause == Some(Cause::Busy) && started.elapsed() >= patience => break,
                    Err(error) if error.cause == Some(Cause::Busy) => {}
                    begun => return begun.map(|_| not_stopped),
                }
            }
            super::wait_a_moment(tries);
        }
        Err(Cause::Busy
            .because(format!("the store is locked by {}", describe_process(files::writer_of(db.1))))
            .hint("let that process go on (`fg`) or end it"))
    }

    fn has_turn(&mut self, waiting_since: Instant) -> bool {
        let now = Instant::now();
        if FileExt::try_lock_exclusive(self.gate.file()).is_ok() {
            return true;
        }
        if now - waiting_since >= GATE_PATIENCE {
            self.passed_by_until = Some(now + PASSED_BY_FOR);
        }
        self.passed_by_until.is_some_and(|until| now < until)
    }
}
