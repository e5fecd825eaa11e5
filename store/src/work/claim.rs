//! Choosing the next message for an agent, and claiming it.

use std::collections::hash_map::{Entry, HashMap};

use tailpost_config::{AgentName, Config, Period, Time};
use tailpost_protocol::work::{Attempt, Bar, Run};
use tailpost_protocol::{Cause, Code, Result, Sender, new_token};

use crate::aside::Kind;
use crate::db::Row;
use crate::inbox::Message;
use crate::{Db, Tx};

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

/// How far a claimant has looked in vain, so that it need not read the same mail after every commit.
/// It holds for one claimant under one config.
#[derive(Clone, Copy, Debug, Default)]
pub struct Search {
    returns: i64,
    /// For `now` and for `batch`.
    after: [i64; 2],
}

impl Db<'_> {
    /// The message that a claim would get: `now` first, then the oldest.
    pub fn next_claimable(
        &self,
        config: &Config,
        claimant: &Claimant,
        search: &mut Search,
        now: Time,
    ) -> Result<Option<i64>> {
        let agent = claimant.agent.as_ref().map_or("", AgentName::as_str);
        let returns =
            self.one("SELECT count FROM returns WHERE agent = ?1", [agent], |row| row.get(0))?.unwrap_or(0);
        if returns != search.returns {
            *search = Search { returns, ..Search::default() };
        }
        let sql = "SELECT m.seq, m.origin FROM messages m INDEXED BY messages_by_lane
            WHERE m.lane = (SELECT id FROM lanes WHERE (agent, state, wake) = (?1, 'ready', ?2)) AND m.seq > ?3
            AND NOT EXISTS (SELECT 1 FROM work w WHERE w.seq = m.seq AND w.due_at > ?4)
            AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.id = m.id AND r.direction = 'incoming'
                AND (r.deadline <= ?4 OR r.due_at IS NULL
                    -- Someone has said that it is running, without having claimed it.
                    OR iif(json_valid(r.progress), r.progress ->> 'state', '') = 'running'
                        AND m.seq NOT IN (SELECT seq FROM work))
                AND NOT EXISTS (SELECT 1 FROM work w WHERE w.seq = m.seq
                    AND iif(json_valid(w.record), w.record ->> 'outlasts_deadline', 0)))
            ORDER BY m.seq";
        let mut barred = HashMap::new();
        let mut unless_barred = |row: Row<'_>| {
            let is_barred = match barred.entry(row.get(1)?) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    let is_barred = claimant.run.is_some()
                        && self.is_barred(config, claimant.agent.as_ref(), *new.key())?;
                    *new.insert(is_barred)
                }
            };
            Ok((!is_barred).then_some(row.get::<i64>(0)?))
        };
        let levels = if claimant.wake_only { &["now"][..] } else { &["now", "batch"] };
        for (level, after) in levels.iter().zip(&mut search.after) {
            let params = (agent, level, *after, now.millis());
            if let Some(Some(seq)) = self.until(sql, params, &mut unless_barred, Option::is_some)?.pop() {
                *after = seq - 1;
                return Ok(Some(seq));
            }
            *after = self.last_seq()?;
        }
        Ok(None)
    }

    fn is_barred(&self, config: &Config, agent: Option<&AgentName>, origin: i64) -> Result<bool> {
        let sql = "SELECT identity FROM origins WHERE id = ?1";
        // Mail whose origin cannot be read is not claimed either, but set aside.
        let sender = self.all_readable(sql, [origin], |row| row.json::<Sender>(0))?.pop();
        Ok(sender.is_some_and(|sender| Bar::against(config, agent, &sender).is_some()))
    }

    /// Fails if a message other than `own` has the resource.
    pub fn check_resource(&self, key: &str, own: i64) -> Result<()> {
        let sql = "SELECT m.id FROM work w JOIN messages m USING (seq) WHERE w.resource = ?1 AND seq != ?2";
        self.one(sql, (key, own), |row| row.get::<String>(0))?.map_or(Ok(()), |holder| {
            Err(Code::NothingToClaim
                .because(format!("the resource '{key}' is taken by {holder}"))
                .owner_hint(format!("see `tailpost why {holder}`"))
                .details(serde_json::json!({"resource_key": key, "holder": holder})))
        })
    }
}

impl Tx<'_> {
    /// Claims the agent's next message, going on from where `search` has got to.
    pub fn claim_next(
        &mut self,
        config: &Config,
        claimant: &Claimant,
        mut search: Search,
        now: Time,
    ) -> Result<Option<Claim>> {
        while let Some(seq) = self.next_claimable(config, claimant, &mut search, now)? {
            match self.attempt(|tx| tx.claim(config, &tx.message_at(seq)?, claimant, now))? {
                Err(error) if error.cause == Some(Cause::Row) => {
                    self.put_aside(Kind::Message, seq, &error, now)?
                }
                claimed => return claimed.map(Some),
            }
        }
        Ok(None)
    }

    /// A message is ready again, which a [`Search`] that has passed it must learn.
    pub(super) fn note_return(&mut self, message: &Message) -> Result<()> {
        let sql = "INSERT INTO returns VALUES (?1, 1) ON CONFLICT DO UPDATE SET count = count + 1";
        self.run(sql, [message.agent()]).map(drop)
    }

    pub fn claim(
        &mut self,
        config: &Config,
        message: &Message,
        claimant: &Claimant,
        now: Time,
    ) -> Result<Claim> {
        if claimant.agent.is_some() && message.to.agent.is_some() && message.to.agent != claimant.agent {
            return Err(Code::WrongState.because(format!("{} is for @{}", message.id(), message.agent())));
        }
        if let Some(request) = self.incoming(message)? {
            let id = message.id();
            if request.progress.state.is_final() {
                return Err(Code::NothingToClaim.because(format!("{id} is a request that is finished")));
            }
            if (request.progress.has_ended() || now >= request.deadline) && !message.outlasts_deadline() {
                return Err(Code::NothingToClaim
                    .because(format!("{id} is a request that is overdue"))
                    .owner_hint(format!("`tailpost resolve {id} --requeue` has it done late")));
            }
        }
        let token = new_token();
        let attempt = Attempt::new(claimant.lease, claimant.resource_key.clone(), claimant.run.clone(), now);
        let message = self.step(config, message, now, |work, state, _| {
            work.handle_claim(state, token.clone(), attempt, now)
        })?;
        Ok(Claim { message, token })
    }
}
