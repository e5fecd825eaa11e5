//! Choosing the next message for an agent, and claiming it.

use rusqlite::params;
use tailpost_config::{AgentName, Config, Period, Time, access};

use super::{Attempt, Run};
use crate::files::new_token;
use crate::inbox::Message;
use crate::store::Json;
use crate::{Code, Db, Result, Sender, Tx};

/// Who asks for work, and on what terms.
#[derive(Clone, Debug)]
pub struct Claimant {
    /// `None` takes the mail that names no agent.
    pub agent: Option<AgentName>,
    pub lease: Period,
    pub resource_key: Option<String>,
    /// Only what may wake the agent.
    pub wake_only: bool,
    /// A worker's run. It takes a peer's message only if the agent's `accept_from` names that peer.
    pub run: Option<Run>,
}

#[derive(Clone, Debug)]
pub struct Claim {
    pub message: Message,
    pub token: String,
}

impl Db<'_> {
    /// The message that a claim would get: `now` first, then the oldest.
    pub fn next_claimable(&self, config: &Config, claimant: &Claimant, now: Time) -> Result<Option<i64>> {
        let barred = if claimant.run.is_some() {
            self.barred_origins(config, claimant.agent.as_ref())?
        } else {
            Vec::new()
        };
        let sql = "SELECT m.seq FROM messages m INDEXED BY messages_by_lane
            WHERE m.lane = (SELECT id FROM lanes WHERE (agent, state, wake) = (?1, 'ready', ?2))
                AND m.origin NOT IN (SELECT value FROM json_each(?3))
                AND NOT EXISTS (SELECT 1 FROM work w WHERE w.seq = m.seq AND w.due_at > ?4)
                AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.id = m.id AND r.direction = 'incoming'
                    AND (r.deadline <= ?4 OR r.due_at IS NULL
                        -- Someone has said that it is running, without having claimed it.
                        OR r.progress ->> 'state' = 'running' AND m.seq NOT IN (SELECT seq FROM work)))
            ORDER BY m.seq LIMIT 1";
        let agent = claimant.agent.as_ref().map_or("", AgentName::as_str);
        let levels = if claimant.wake_only { &["now"][..] } else { &["now", "batch"] };
        let first_in = |level| {
            self.one(sql, params![agent, level, Json(&barred), now.millis()], |row| row.get(0)).transpose()
        };
        levels.iter().find_map(first_in).transpose()
    }

    /// Running a command is more than storing a message, so the rules are applied again, as they are now.
    fn barred_origins(&self, config: &Config, agent: Option<&AgentName>) -> Result<Vec<i64>> {
        let is_open = config.agent(agent).accept_from.is_some();
        let origins = self
            .all("SELECT id, identity FROM origins", [], |row| Ok((row.get(0)?, row.json::<Sender>(1)?)))?;
        let is_barred = |peer| {
            !is_open || access::admit(config, peer).is_err() || access::accept(config, peer, agent).is_err()
        };
        Ok(origins
            .iter()
            .filter(|(_, sender)| sender.peer().is_some_and(is_barred))
            .map(|(id, _)| *id)
            .collect())
    }

    /// Fails if a message other than `own` has the resource.
    pub fn check_resource(&self, key: &str, own: i64) -> Result<()> {
        let sql = "SELECT m.id FROM work w JOIN messages m USING (seq) WHERE w.resource = ?1 AND seq != ?2";
        self.one(sql, (key, own), |row| row.get::<String>(0))?.map_or(Ok(()), |holder| {
            Err(Code::NothingToClaim
                .because(format!("the resource '{key}' is taken by {holder}"))
                .hint(format!("see `tailpost why {holder}`"))
                .details(serde_json::json!({"resource_key": key, "holder": holder})))
        })
    }
}

impl Tx<'_> {
    /// Claims the message `id`, or else the agent's next one.
    pub fn claim(
        &mut self,
        config: &Config,
        id: Option<&str>,
        claimant: &Claimant,
        now: Time,
    ) -> Result<Claim> {
        let message = match id {
            Some(id) => self.find_message(id)?,
            None => match self.next_claimable(config, claimant, now)? {
                Some(seq) => self.message_at(seq)?,
                None => return Err(Code::NothingToClaim.because("nothing to claim")),
            },
        };
        if claimant.agent.is_some() && message.to.agent.is_some() && message.to.agent != claimant.agent {
            return Err(Code::WrongState.because(format!("{} is for @{}", message.id(), message.agent())));
        }
        if self
            .incoming(&message)?
            .is_some_and(|request| request.progress.has_ended() || now >= request.deadline)
        {
            return Err(Code::NothingToClaim
                .because(format!("{} is a request that is overdue or finished", message.id())));
        }
        let token = new_token();
        let attempt = Attempt::new(claimant.lease, claimant.resource_key.clone(), claimant.run.clone(), now);
        let message = self.step(config, &message, now, |work, state, _| {
            work.handle_claim(state, token.clone(), attempt, now)
        })?;
        Ok(Claim { message, token })
    }
}
