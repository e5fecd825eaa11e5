//! Removing what is finished. An id or a request key stays known, so a repeat is still a repeat.

mod scan;

use serde::Serialize;
use tailpost_config::{Time, WakeLevel};
use tailpost_protocol::outbox::LineKind;
use tailpost_protocol::prune::fingerprint;
use tailpost_protocol::work::State;
use tailpost_protocol::{Envelope, MessageId, Result};

use crate::account::{Charge, signed};
use crate::inbox::Message;
use crate::{Db, Tx};

/// How much one transaction takes on, so that mail keeps flowing meanwhile.
pub const AT_ONCE: usize = 500;

/// One thing that may go.
#[derive(Clone, Debug)]
pub struct Old {
    pub shelf: Shelf,
    pub seq: i64,
    pub id: MessageId,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shelf {
    Sent,
    /// One tray of the inbox.
    Received(i64),
    Events,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Pruned {
    pub received: u64,
    pub sent: u64,
    pub events: u64,
    /// Of texts and files.
    pub bytes: u64,
    pub applied: bool,
}

impl Pruned {
    pub fn count(&mut self, old: &Old) {
        match old.shelf {
            Shelf::Received(_) => self.received += 1,
            Shelf::Sent => self.sent += 1,
            Shelf::Events => self.events += 1,
        }
        self.bytes += old.bytes;
    }
}

/// The least that still reads as an envelope.
fn stub(envelope: &Envelope) -> Envelope {
    Envelope { id: envelope.id.clone(), from: String::new(), to: String::new(), ..Envelope::new(envelope.ts) }
}

impl Db<'_> {
    /// Messages that have gone, and whose files may still be there.
    pub fn litter(&self) -> Result<Vec<MessageId>> {
        self.all_readable(&format!("SELECT id FROM litter LIMIT {AT_ONCE}"), [], |row| row.parse(0))
    }
}

impl Tx<'_> {
    /// Removes one thing from [`Db::prunable`], if it still is. Gives the snapshots that it referred to.
    pub fn prune(&mut self, old: &Old, cutoff: Time, now: Time) -> Result<Option<Vec<String>>> {
        let still = self.prunable_within(old.shelf, (old.seq - 1, old.seq), cutoff, now)?;
        if still.first().is_none_or(|still| still.id != old.id) {
            return Ok(None);
        }
        match old.shelf {
            Shelf::Events => self.prune_event(old).map(|()| Vec::new()),
            Shelf::Sent => self.prune_sent(old),
            Shelf::Received(_) => self.prune_received(old),
        }
        .map(Some)
    }

    fn prune_event(&mut self, Old { seq, bytes, .. }: &Old) -> Result<()> {
        self.run("DELETE FROM event_payloads WHERE seq = ?1", [seq])?;
        self.run(
            "UPDATE events SET event = json_remove(json_set(event, '$.text', ''), '$.extra') WHERE seq = ?1 AND json_valid(event)",
            [seq],
        )?;
        let sql = "SELECT 'source:' || source FROM events WHERE seq = ?1";
        for sender in self.all_readable(sql, [seq], |row| row.get::<String>(0))? {
            self.account(&sender)?.kept -= signed(*bytes);
        }
        Ok(())
    }

    fn prune_sent(&mut self, Old { seq, id, .. }: &Old) -> Result<Vec<String>> {
        let snapshots =
            self.all("DELETE FROM offers WHERE id = ?1 RETURNING snapshot", [id], |row| row.get(0))?;
        self.run("DELETE FROM requests WHERE id = ?1 AND direction = 'outgoing'", [id])?;
        if self.run("DELETE FROM outbox WHERE seq = ?1 AND NOT keyed", [seq])? == 0 {
            let envelope = self.entry_at(*seq)?.envelope;
            let receipt = Envelope { agent: envelope.agent.clone(), ..stub(&envelope) };
            self.run("UPDATE outbox SET pruned = 1, envelope = ?2 WHERE seq = ?1", (seq, receipt.to_json()))?;
        }
        self.run("DELETE FROM set_aside WHERE id = ?1 AND kind IN ('sent', 'request')", [id])?;
        self.forget_history(id).map(|()| snapshots)
    }

    fn prune_received(&mut self, Old { seq, id, .. }: &Old) -> Result<Vec<String>> {
        let message = self.message_at(*seq)?;
        // A pull result's files have no outbox entry, and go with their request.
        let sql = "DELETE FROM offers WHERE expires_at IS NULL
            AND id = (SELECT progress ->> 'final_response_id' FROM requests WHERE id = ?1 AND direction = 'incoming' AND json_valid(progress))
            RETURNING snapshot";
        let mut snapshots = self.all(sql, [id], |row| row.get(0))?;
        self.run("DELETE FROM requests WHERE id = ?1 AND direction = 'incoming'", [id])?;
        let tombstone =
            Envelope { text: Some(fingerprint(&self.stored_text(*seq)?)), ..stub(&message.envelope) };
        let origin =
            self.one("SELECT origin FROM messages WHERE seq = ?1", [seq], |row| row.get::<i64>(0))?;
        // Deleting and inserting, unlike an update, lets SQLite merge the emptied pages.
        snapshots.extend(self.delete_message(&message)?);
        self.add_tombstone(*seq, origin, &message.charge.sender, &tombstone)?;
        self.forget_history(id).map(|()| snapshots)
    }

    pub(crate) fn add_tombstone(
        &mut self,
        seq: i64,
        origin: Option<i64>,
        sender: &str,
        stub: &Envelope,
    ) -> Result<()> {
        let tray = self.tray_row(None, State::Pruned, WakeLevel::None)?;
        self.run(
            "INSERT INTO messages (seq, id, lane, agent_status, origin, received_at, envelope)
             VALUES (?1, ?2, ?3, 'default', ?4, 0, ?5)",
            (seq, &stub.id, tray, origin, stub.to_json()),
        )?;
        self.count(tray, 1);
        self.book(&Charge { sender, bytes: 0, files: 0, unheeded: false }, State::Pruned, 1)
    }

    /// Removes a response without a trace. A newer message must be stored, or its `seq` would be used again.
    pub(crate) fn forget_response(&mut self, id: &MessageId) -> Result<()> {
        if let Some(response) = self.message(id)?.filter(|message| message.state == State::Response) {
            self.delete_message(&response)?;
        }
        self.forget_history(id)
    }

    /// Gives the snapshot that it was to be copied from, if it came from this machine.
    fn delete_message(&mut self, message: &Message) -> Result<Vec<String>> {
        let (seq, id) = (message.seq, message.id());
        for table in ["messages", "wakes", "work", "downloads"] {
            self.run(&format!("DELETE FROM {table} WHERE seq = ?1"), [seq])?;
        }
        self.run("DELETE FROM set_aside WHERE id = ?1 AND kind IN ('message', 'request')", [id])?;
        self.run("INSERT OR IGNORE INTO litter VALUES (?1)", [id])?;
        self.effects.litter = true;
        self.feed_removal(id, message.to.agent.as_ref())?;
        let tray = self.tray_row(message.to.agent.as_ref(), message.state, message.wake.effective)?;
        self.count(tray, -1);
        self.book(&message.charge, message.state, -1)?;
        // A peer may have used the id of something that we sent.
        self.all(
            "DELETE FROM offers WHERE id = ?1 AND target = 'localhost' RETURNING snapshot",
            [id],
            |row| row.get(0),
        )
    }

    /// One id may stand for something sent and something received, and then they share their history.
    fn forget_history(&mut self, id: &MessageId) -> Result<()> {
        self.run(
            "DELETE FROM history WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM outbox WHERE id = ?1 AND NOT pruned)
             AND NOT EXISTS (SELECT 1 FROM messages m JOIN lanes l ON l.id = m.lane WHERE m.id = ?1 AND l.state != 'pruned')",
            [id],
        )
        .map(drop)
    }

    /// The files of these messages have been removed.
    pub fn clear_litter(&mut self, ids: &[MessageId]) -> Result<()> {
        ids.iter().try_for_each(|id| self.run("DELETE FROM litter WHERE id = ?1", [id]).map(drop))
    }

    /// Lets go of the trays and the reply ports that nothing uses any more.
    pub fn drop_unused(&mut self) -> Result<()> {
        self.flush()?;
        self.run(
            "DELETE FROM lanes WHERE count = 0 AND NOT EXISTS (SELECT 1 FROM messages WHERE lane = lanes.id)",
            [],
        )?;
        // A line's row stays, since a courier that still has its id must never find another peer's mail there.
        self.run(
            "UPDATE lines SET retired = 1 WHERE kind = ?1 AND NOT retired AND id NOT IN (SELECT line FROM outbox)",
            [<&str>::from(LineKind::Responses)],
        )
        .map(drop)
    }

    /// Gives some free pages back to the file system, and says whether any are left.
    pub fn give_space_back(&mut self) -> Result<bool> {
        let free = |tx: &Self| tx.number("PRAGMA freelist_count");
        let before = free(self)?;
        self.all("PRAGMA incremental_vacuum(2000)", [], |_| Ok(()))?;
        Ok((1..before).contains(&free(self)?))
    }
}
