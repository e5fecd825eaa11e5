//! The `work` processes of this home. Each holds a lock, which ends however the process does.

use tailpost_config::{Agent, AgentName, Config, Time, WakeLevel, text};
use tailpost_protocol::work::{Bar, Run, RunStatus, Worker};
use tailpost_protocol::{MessageId, Result, Sender};

use crate::aside::Kind;
use crate::db::{Json, Meta};
use crate::intake::Arrival;
use crate::{Db, Tx};

/// One sender's ready mail that an agent's workers leave alone.
#[derive(Clone, Debug)]
pub struct PassedOver {
    pub agent: AgentName,
    pub sender: Sender,
    pub bar: Bar,
    pub oldest: MessageId,
    pub count: u64,
}

impl std::fmt::Display for PassedOver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let more = match self.count - 1 {
            0 => String::new(),
            more => format!(" and {}", text::count(more, "later message")),
        };
        write!(
            f,
            "{}{more} from {}, because {}",
            self.oldest,
            self.sender.name(),
            self.bar.cause(&self.agent)
        )
    }
}

impl Db<'_> {
    /// Some may have died since.
    pub fn workers(&self) -> Result<Vec<Worker>> {
        self.all_readable("SELECT json FROM workers", [], |row| row.json(0))
    }

    /// Those whose processes still live. It changes nothing.
    pub fn running_workers(&self) -> Result<Vec<Worker>> {
        let mut workers = self.workers()?;
        workers.retain(|worker| self.1.is_locked(&worker.lock_name()) == Ok(true));
        Ok(workers)
    }

    /// The agents whose mail is left to a worker: one runs, or one has run and nothing else wakes them.
    pub fn worked_agents(&self, config: &Config) -> Result<Vec<AgentName>> {
        let mut agents: Vec<AgentName> = self.meta(Meta::WorkedFor)?.unwrap_or_default();
        agents.retain(|agent| config.knows(agent) && config.adapter_for(Some(agent)).is_none());
        agents.extend(self.running_workers()?.into_iter().map(|worker| worker.agent));
        agents.sort();
        agents.dedup();
        Ok(agents)
    }

    /// The ready mail after the cursor that no worker of `agent` may take.
    pub fn passed_over(&self, config: &Config, agent: &AgentName, after: i64) -> Result<Vec<PassedOver>> {
        // With min(), SQLite takes the other columns from the row that has it.
        let sql = "SELECT (SELECT identity FROM origins WHERE id = m.origin), m.id, count(*), min(m.seq)
            FROM lanes l CROSS JOIN messages m INDEXED BY messages_by_lane ON m.lane = l.id
            WHERE l.agent = ?1 AND l.state = 'ready' AND m.seq > ?2 GROUP BY m.origin ORDER BY 4";
        let groups = self.all_readable(sql, (agent.as_str(), after), |row| {
            Ok((row.json::<Sender>(0)?, row.parse(1)?, row.count(2)?))
        })?;
        let barred = |(sender, oldest, count)| {
            let bar = Bar::against(config, Some(agent), &sender)?;
            Some(PassedOver { agent: agent.clone(), sender, bar, oldest, count })
        };
        Ok(groups.into_iter().filter_map(barred).collect())
    }
}

impl Tx<'_> {
    pub fn add_worker(&mut self, worker: &Worker) -> Result<()> {
        let mut agents: Vec<AgentName> = self.meta(Meta::WorkedFor)?.unwrap_or_default();
        if !agents.contains(&worker.agent) {
            agents.push(worker.agent.clone());
            self.set_meta(Meta::WorkedFor, &agents)?;
        }
        self.run("INSERT INTO workers VALUES (?1, ?2)", (&worker.id, Json(worker))).map(drop)
    }

    /// Whether a worker that is running now will take a message that has just been stored.
    pub(crate) fn worker_takes(
        &mut self,
        config: &Config,
        arrival: &Arrival,
        level: WakeLevel,
    ) -> Result<bool> {
        let (sender, agent) = (&arrival.origin.sender, arrival.to.agent.as_ref());
        // Most mail from peers is settled by the config alone, and pays for no look at the store.
        let is_open = |name| config.agents.get(name).is_some_and(|agent: &Agent| agent.accept_from.is_some());
        if sender.peer().is_some() && !agent.is_some_and(is_open) {
            return Ok(false);
        }
        if self.tally.workers.is_none() {
            self.tally.workers = Some(self.running_workers()?);
        }
        Ok(self.tally.workers.iter().flatten().any(|worker| worker.takes(config, sender, agent, level)))
    }

    /// Forgets a worker that has ended. Whatever it was still running may or may not have been done.
    pub fn remove_worker(&mut self, config: &Config, id: &str, now: Time) -> Result<()> {
        const WHY: &str = "its worker died";
        for seq in self.all("SELECT seq FROM work WHERE worker = ?1", [id], |row| row.get(0))? {
            let lapse = |work: &mut tailpost_protocol::work::Work, state, agent: &Agent| {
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
