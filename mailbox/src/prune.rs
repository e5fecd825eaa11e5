//! Removing what is finished. An id or a request key stays known, so a repeat is still a repeat.

use std::sync::LazyLock;

use serde::Serialize;
use sha2::{Digest, Sha256};
use tailpost_config::{Time, WakeLevel};

use crate::account::{Charge, signed};
use crate::inbox::{Message, State};
use crate::{Db, Envelope, MessageId, Result, Tx};

/// How much one transaction takes on, so that mail keeps flowing meanwhile.
pub const AT_ONCE: usize = 500;

/// A message that is done or archived, and owes its asker nothing; or a response whose request is over.
const RECEIVED: &str = "FROM lanes l CROSS JOIN messages m INDEXED BY messages_by_lane ON m.lane = l.id
    WHERE l.id = ?3 AND m.seq > ?2 AND m.seq <= ?4 AND iif(l.state = 'response',
        m.received_at < ?1 AND NOT EXISTS (SELECT 1 FROM requests r
            WHERE r.id = iif(json_valid(m.envelope), m.envelope ->> 'reply_to', '') AND r.direction = 'outgoing'
            AND NOT (coalesce(RESULT_CAME_AT < ?1, 0) AND NOTICE_IS_READ)),
        l.state IN ('done', 'archived') AND coalesce(m.acked_at, m.received_at) < ?1
        AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.id = m.id AND r.direction = 'incoming' AND (
            l.state = 'archived' AND r.due_at IS NOT NULL
            OR EXISTS (SELECT 1 FROM json_each(NOTES, '$.queued') q JOIN outbox o ON o.id = q.value WHERE o.state = 'queued'))))";

/// A sent message that is over, and whose files nobody may still come for. One that was refused or has
/// expired stays listed, unless it is a response: a peer can cause any number of those.
const SENT: &str = "FROM outbox o WHERE o.seq > ?2 AND o.seq <= ?4 AND o.ended_at < ?1 AND NOT o.pruned
    AND (o.state IN ('delivered', 'cancelled')
        OR o.state != 'queued' AND (SELECT lane FROM lines WHERE id = o.line) = 'responses')
    AND NOT EXISTS (SELECT 1 FROM offers f WHERE f.id = o.id AND o.state != 'cancelled' AND coalesce(f.expires_at > ?3, 1))
    AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.id = o.id AND r.direction = 'outgoing'
        AND NOT (coalesce(RESULT_CAME_AT < ?1, r.due_at IS NULL AND r.deadline < ?1) AND NOTICE_IS_READ))";

const EVENTS: &str = "FROM event_payloads p CROSS JOIN events e USING (seq)
    WHERE p.seq > ?2 AND p.seq <= ?4 AND e.received_at < ?1 AND e.state IN ('routed', 'dropped', 'unmatched')";

/// Parts of those queries, about the request `r`. Each may use those after it.
const TERMS: [(&str, &str); 4] = [
    // It has no pending notice that points to it.
    (
        "NOTICE_IS_READ",
        "NOT EXISTS (SELECT 1 FROM messages n JOIN lanes nl ON nl.id = n.lane
            WHERE n.id = NOTES ->> 'notice' AND nl.state IN ('ready', 'claimed', 'held'))",
    ),
    // By our clock. The result's own time is whatever the peer says.
    ("RESULT_CAME_AT", "(SELECT received_at FROM messages WHERE id = PROGRESS ->> 'final_response_id')"),
    ("NOTES", "iif(json_valid(r.notes), r.notes, '{}')"),
    ("PROGRESS", "iif(json_valid(r.progress), r.progress, '{}')"),
];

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
    /// One lane of the inbox.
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

/// A hash of an envelope that does not depend on the order of its keys.
pub(crate) fn fingerprint(json: &str) -> String {
    let mut value: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
    value.sort_all_objects();
    data_encoding::HEXLOWER.encode(&Sha256::digest(value.to_string())[..16])
}

/// The least that still reads as an envelope.
fn stub(envelope: &Envelope) -> Envelope {
    Envelope { id: envelope.id.clone(), from: String::new(), to: String::new(), ..Envelope::new(envelope.ts) }
}

impl Db<'_> {
    pub fn shelves(&self) -> Result<Vec<Shelf>> {
        let lanes = self.all(
            "SELECT id FROM lanes WHERE state IN ('done', 'archived', 'response') AND count > 0",
            [],
            |row| row.get(0).map(Shelf::Received),
        )?;
        Ok([vec![Shelf::Sent], lanes, vec![Shelf::Events]].concat())
    }

    /// The next things after the cursor that ended before `cutoff`. An empty page is the end.
    pub fn prunable(&self, shelf: Shelf, after: i64, cutoff: Time, now: Time) -> Result<Vec<Old>> {
        self.prunable_within(shelf, (after, i64::MAX), cutoff, now)
    }

    fn prunable_within(
        &self,
        shelf: Shelf,
        (after, last): (i64, i64),
        cutoff: Time,
        now: Time,
    ) -> Result<Vec<Old>> {
        static QUERIES: LazyLock<[String; 3]> = LazyLock::new(|| {
            [
                ("m.seq, m.id, octet_length(m.envelope)", RECEIVED),
                ("o.seq, o.id, octet_length(o.envelope)", SENT),
                ("p.seq, e.id, octet_length(p.payload) + 0 * ?3", EVENTS),
            ]
            .map(|(columns, rows)| {
                let sql = format!("SELECT {columns} {rows} ORDER BY 1 LIMIT {AT_ONCE}");
                TERMS.iter().fold(sql, |sql, (name, meaning)| sql.replace(name, meaning))
            })
        });
        let [received, sent, events] = &*QUERIES;
        let (sql, third) = match shelf {
            Shelf::Received(lane) => (received, lane),
            Shelf::Sent => (sent, now.millis()),
            Shelf::Events => (events, 0),
        };
        self.all_readable(sql, (cutoff.millis(), after, third, last), |row| {
            Ok(Old { shelf, seq: row.get(0)?, id: row.parse(1)?, bytes: row.count(2)? })
        })
    }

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
        let lane = self.lane_row(None, State::Pruned, WakeLevel::None)?;
        self.run(
            "INSERT INTO messages VALUES (?1, ?2, ?3, NULL, NULL, 'default', ?4, 0, NULL, ?5, NULL, NULL)",
            (seq, &stub.id, lane, origin, stub.to_json()),
        )?;
        self.count(lane, 1);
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
        let lane = self.lane_row(message.to.agent.as_ref(), message.state, message.wake.effective)?;
        self.count(lane, -1);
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

    /// Lets go of the lanes and the reply ports that nothing uses any more.
    pub fn drop_unused(&mut self) -> Result<()> {
        self.flush()?;
        self.run(
            "DELETE FROM lanes WHERE count = 0 AND NOT EXISTS (SELECT 1 FROM messages WHERE lane = lanes.id)",
            [],
        )?;
        // A line's row stays, since a courier that still has its id must never find another peer's mail there.
        self.run(
            "UPDATE lines SET retired = 1 WHERE lane = 'responses' AND NOT retired AND id NOT IN (SELECT line FROM outbox)",
            [],
        )
        .map(drop)
    }

    /// Gives some free pages back to the file system, and says whether any are left.
    pub fn give_space_back(&mut self) -> Result<bool> {
        let free = |tx: &Self| {
            Ok::<_, crate::Error>(tx.one("PRAGMA freelist_count", [], |row| row.count(0))?.unwrap_or(0))
        };
        let before = free(self)?;
        self.all("PRAGMA incremental_vacuum(2000)", [], |_| Ok(()))?;
        Ok((1..before).contains(&free(self)?))
    }
}
