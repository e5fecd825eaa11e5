//! The `work` processes of this home. Each holds a lock, which ends however the process does.

use serde::{Deserialize, Serialize};
use tailpost_config::{Agent, AgentName, Config, Period, Time};

use super::{Run, RunStatus};
use crate::aside::Kind;
use crate::store::Json;
use crate::{Db, Result, Tx};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    pub id: String,
    pub agent: AgentName,
    pub pid: u32,
    pub lease: Period,
}

impl Worker {
    pub fn lock_name(&self) -> String {
        format!("worker-{}", self.id)
    }
}

impl Db<'_> {
    /// Some may have died since.
    pub fn workers(&self) -> Result<Vec<Worker>> {
        self.all_readable("SELECT json FROM workers", [], |row| row.json(0))
    }
}

impl Tx<'_> {
    pub fn add_worker(&mut self, worker: &Worker) -> Result<()> {
        self.run("INSERT INTO workers VALUES (?1, ?2)", (&worker.id, Json(worker))).map(drop)
    }

    /// Forgets a worker that has ended. Whatever it was still running may or may not have been done.
    pub fn remove_worker(&mut self, config: &Config, id: &str, now: Time) -> Result<()> {
        const WHY: &str = "its worker died";
        for seq in self.all("SELECT seq FROM work WHERE worker = ?1", [id], |row| row.get(0))? {
            let lapse = |work: &mut super::Work, state, agent: &Agent| {
                if let Some(run) = work.attempts.last_mut().and_then(|attempt| attempt.run.as_mut()) {
                    *run = Run {
                        status: RunStatus::Interrupted,
                        ended_at: Some(now),
                        error: Some(WHY.into()),
                        ..run.clone()
                    };
                }
                Ok(work.handle_lapse(state, WHY, agent, now))
            };
            self.advance((Kind::Message, seq), now, |tx| tx.step(config, &tx.message_at(seq)?, now, lapse))?;
        }
        self.run("DELETE FROM workers WHERE id = ?1", [id]).map(drop)
    }
}
