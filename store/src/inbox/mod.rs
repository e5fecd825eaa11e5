//! Received messages: finding them, listing them, and moving them between states.

mod message;

pub use message::Message;
pub(crate) use message::read_wake;

use serde::Serialize;
use tailpost_config::{AgentName, Time, WakeLevel};
use tailpost_protocol::request::Direction;
use tailpost_protocol::work::State;
use tailpost_protocol::{Cause, Code, Hint, MessageId, Result};

use self::message::SELECT;
use crate::account::Charge;
use crate::db::{Json, PAGE_BYTES, PAGE_ROWS};
use crate::{Db, Tx};

/// Which messages a listing wants.
#[derive(Clone, Debug)]
pub struct Filter {
    pub agent: Option<AgentName>,
    pub states: Vec<State>,
}

/// How many of an agent's messages are in one state.
#[derive(Clone, Debug, Serialize)]
pub struct Count {
    pub agent: Option<AgentName>,
    pub state: State,
    pub count: u64,
}

/// Senders choose agents' names, and so the number of trays. Past this many, a listing reads in order instead.
const MOST_MERGED: u32 = 64;

impl Db<'_> {
    pub fn message(&self, id: &MessageId) -> Result<Option<Message>> {
        self.one(&format!("{SELECT} WHERE m.id = ?1"), [id], |row| Message::read(&row, self.1))
    }

    pub fn message_at(&self, seq: i64) -> Result<Message> {
        self.one(&format!("{SELECT} WHERE m.seq = ?1"), [seq], |row| Message::read(&row, self.1))?
            .ok_or_else(|| Cause::Row.because(format!("message {seq} is missing from the store")))
    }

    /// A message's envelope as it is stored, whether or not that can be read.
    pub(crate) fn stored_text(&self, seq: i64) -> Result<String> {
        let sql = "SELECT CAST(envelope AS BLOB) FROM messages WHERE seq = ?1";
        let bytes = self.one(sql, [seq], |row| row.get::<Vec<u8>>(0))?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// The message whose id is `typed`, or starts with it.
    pub fn find_message(&self, typed: &str) -> Result<Message> {
        let found = self.complete_id("messages", typed)?.map(|id| self.message(&id)).transpose()?.flatten();
        if let Some(gone) = found.as_ref().filter(|message| message.state == State::Pruned) {
            return Err(Code::NotFound.because(format!("{} has been pruned", gone.id())));
        }
        if found.is_none()
            && let Ok(sent) = self.find_entry(typed)
        {
            let (id, request) = (sent.id(), self.request(sent.id(), Direction::Outgoing).ok().flatten());
            let hint = match request.and_then(|request| request.progress.final_response_id) {
                Some(result) => Hint::UseResultId(Some(result)),
                None => Hint::Why(id.clone()),
            };
            return Err(Code::NotFound.because(format!("{id} was sent from here, not received")).hint(hint));
        }
        found.ok_or_else(|| {
            Code::NotFound.because(format!("no message here has the id '{typed}'")).hint(Hint::ListMail)
        })
    }

    /// The next messages after the cursor, oldest first. An empty page is the end.
    pub fn inbox_page(&self, filter: &Filter, after: i64, limit: u32) -> Result<Vec<Message>> {
        let sql = format!("{SELECT} WHERE m.seq IN ({}) ORDER BY m.seq", self.selection(filter, "ASC")?);
        let params =
            (filter.agent.as_ref().map(AgentName::as_str), Json(&filter.states), after, limit.min(PAGE_ROWS));
        let mut bytes = 0;
        self.readable_until(
            &sql,
            params,
            |row| Message::read(&row, self.1),
            |message| {
                bytes += message.json.get().len();
                bytes > PAGE_BYTES
            },
        )
    }

    /// The cursor from which a listing shows only the newest `count`.
    pub fn inbox_tail(&self, filter: &Filter, count: u32) -> Result<i64> {
        let sql = format!("SELECT coalesce(min(seq), 1) - 1 FROM ({})", self.selection(filter, "DESC")?);
        let params = (filter.agent.as_ref().map(AgentName::as_str), Json(&filter.states), 0, count);
        Ok(self.one(&sql, params, |row| row.get(0))?.unwrap_or(0))
    }

    /// The cursor of the newest message.
    pub fn last_seq(&self) -> Result<i64> {
        Ok(self.one("SELECT coalesce(max(seq), 0) FROM messages", [], |row| row.get(0))?.unwrap_or(0))
    }

    pub fn inbox_counts(&self) -> Result<Vec<Count>> {
        self.all_readable(
            "SELECT agent, state, sum(count) FROM lanes WHERE count > 0 GROUP BY agent, state",
            [],
            |row| Ok(Count { agent: row.maybe(0)?, state: row.parse(1)?, count: row.count(2)? }),
        )
    }

    /// A query for the first ?4 messages of agent ?1 in the states ?2, after ?3.
    fn selection(&self, filter: &Filter, order: &str) -> Result<String> {
        let trays = format!(
            "{} AND l.state IN (SELECT value FROM json_each(?2))",
            if filter.agent.is_some() { "l.agent = ?1" } else { "?1 IS NULL" }
        );
        let sql = format!("SELECT 1 FROM lanes l WHERE {trays} AND l.count > 0 LIMIT 1 OFFSET {MOST_MERGED}");
        let params = (filter.agent.as_ref().map(AgentName::as_str), Json(&filter.states));
        Ok(if self.one(&sql, params, |_| Ok(()))?.is_some() {
            format!(
                "SELECT hit.seq FROM messages hit NOT INDEXED CROSS JOIN lanes l NOT INDEXED ON l.id = hit.lane
                WHERE hit.seq > ?3 AND {trays} ORDER BY hit.seq {order} LIMIT ?4"
            )
        } else {
            // This reads no more than ?4 from each tray.
            format!(
                "SELECT hit.seq FROM lanes l CROSS JOIN messages hit ON hit.seq IN (
                    SELECT seq FROM messages INDEXED BY messages_by_lane WHERE lane = l.id AND seq > ?3 ORDER BY seq {order} LIMIT ?4)
                WHERE l.count > 0 AND {trays} ORDER BY hit.seq {order} LIMIT ?4"
            )
        })
    }
}

impl Tx<'_> {
    /// Changes a message's state. `message` must have been read in this transaction.
    pub(crate) fn move_to(&mut self, message: &Message, state: State, now: Time) -> Result<()> {
        let whose = (message.to.agent.as_ref(), message.wake.effective);
        self.change_tray(message.seq, whose, (message.state, state), (state == State::Done).then_some(now))?;
        self.book(&message.charge, message.state, -1)?;
        self.book(&message.charge, state, 1)
    }

    /// The part of a move that leaves the sender's account alone.
    pub(crate) fn change_tray(
        &mut self,
        seq: i64,
        (agent, wake): (Option<&AgentName>, WakeLevel),
        (from, to): (State, State),
        acked_at: Option<Time>,
    ) -> Result<()> {
        let (from, to) = (self.tray_row(agent, from, wake)?, self.tray_row(agent, to, wake)?);
        self.run(
            "UPDATE messages SET lane = ?2, acked_at = ?3 WHERE seq = ?1",
            (seq, to, acked_at.map(Time::millis)),
        )?;
        self.count(from, -1);
        self.count(to, 1);
        Ok(())
    }

    /// Changes what a message counts for, in the state that it is in.
    pub(crate) fn recharge(&mut self, message: &Message, charge: &Charge) -> Result<()> {
        self.run(
            "UPDATE messages SET unheeded = 1 WHERE seq = ?1 AND ?2",
            (message.seq, charge.unheeded && !message.charge.unheeded),
        )?;
        self.run("UPDATE downloads SET charged = ?2 WHERE seq = ?1", (message.seq, charge.files))?;
        self.book(&message.charge, message.state, -1)?;
        self.book(charge, message.state, 1)
    }

    /// Keeps a message counting as pending, though tailpost itself has finished with it.
    pub(crate) fn leave_unheeded(&mut self, seq: i64) -> Result<()> {
        let message = self.message_at(seq)?;
        self.recharge(&message, &Charge { unheeded: true, ..message.charge.clone() })
    }
}
