//! Removing what is finished. An id or a request key stays known, so a repeat is still a repeat.

use serde::Serialize;
use sha2::{Digest, Sha256};
use tailpost_config::{Time, WakeLevel};

use crate::inbox::State;
use crate::{Db, Envelope, MessageId, Result, Tx};

/// How much one transaction takes on, so that mail keeps flowing meanwhile.
const AT_ONCE: u32 = 500;

/// A received message that is done, and owes its asker nothing; or a response whose request has gone.
const RECEIVED: &str = "FROM lanes l CROSS JOIN messages m INDEXED BY messages_by_lane ON m.lane = l.id
    WHERE l.id = ?3 AND m.seq > ?2 AND iif(l.state = 'done',
        m.acked_at < ?1 AND NOT EXISTS (SELECT 1 FROM requests r, json_each(r.notes, '$.queued') q JOIN outbox o ON o.id = q.value
            WHERE r.id = m.id AND r.direction = 'incoming' AND o.state = 'queued'),
        m.received_at < ?1 AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.id = m.envelope ->> 'reply_to' AND r.direction = 'outgoing'
            AND NOT (coalesce(unixepoch(r.progress ->> 'final_at') * 1000 < ?1, 0) AND NOTICE_IS_READ)))";

/// A sent message that is over, and whose files nobody may still come for. Refused and expired ones stay listed.
const SENT: &str = "FROM outbox o WHERE o.seq > ?2 AND o.state IN ('delivered', 'cancelled') AND o.ended_at < ?1 AND NOT o.pruned
    AND NOT EXISTS (SELECT 1 FROM offers f WHERE f.id = o.id AND o.state = 'delivered' AND coalesce(f.expires_at > ?3, 1))
    AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.id = o.id AND r.direction = 'outgoing'
        AND NOT (coalesce(unixepoch(r.progress ->> 'final_at') * 1000 < ?1, r.due_at IS NULL AND r.deadline < ?1) AND NOTICE_IS_READ))";

/// The request `r` has no pending notice that points to it.
const NOTICE_IS_READ: &str = "NOT EXISTS (SELECT 1 FROM messages n JOIN lanes nl ON nl.id = n.lane
    WHERE n.id = r.notes ->> 'notice' AND nl.state IN ('ready', 'claimed', 'held'))";

const EVENTS: &str = "FROM event_payloads p CROSS JOIN events e USING (seq)
    WHERE p.seq > ?2 AND e.received_at < ?1 AND e.state IN ('routed', 'dropped', 'unmatched')";

/// One thing that may go.
#[derive(Clone, Debug)]
pub struct Old {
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
        let lanes = self.all("SELECT id FROM lanes WHERE state IN ('done', 'response')", [], |row| {
            row.get(0).map(Shelf::Received)
        })?;
        Ok([vec![Shelf::Sent], lanes, vec![Shelf::Events]].concat())
    }

    /// The next things after the cursor that ended before `cutoff`. An empty page is the end.
    pub fn prunable(&self, shelf: Shelf, after: i64, cutoff: Time, now: Time) -> Result<Vec<Old>> {
        let (columns, rows, third) = match shelf {
            Shelf::Received(lane) => ("m.seq, m.id, octet_length(m.envelope)", RECEIVED, lane),
            Shelf::Sent => ("o.seq, o.id, octet_length(o.envelope)", SENT, now.millis()),
            Shelf::Events => ("p.seq, e.id, octet_length(p.payload) + 0 * ?3", EVENTS, 0),
        };
        let rows = rows.replace("NOTICE_IS_READ", NOTICE_IS_READ);
        self.all(
            &format!("SELECT {columns} {rows} ORDER BY 1 LIMIT {AT_ONCE}"),
            (cutoff.millis(), after, third),
            |row| Ok(Old { seq: row.get(0)?, id: row.parse(1)?, bytes: row.count(2)? }),
        )
    }
}

impl Tx<'_> {
    /// Removes one thing from [`Db::prunable`]. Gives the snapshots that it referred to.
    pub fn prune(&mut self, shelf: Shelf, old: &Old) -> Result<Vec<String>> {
        let Old { seq, id, .. } = old;
        if shelf == Shelf::Events {
            self.run("DELETE FROM event_payloads WHERE seq = ?1", [seq])?;
            self.run("UPDATE events SET event = json_remove(json_set(event, '$.text', ''), '$.extra') WHERE seq = ?1", [seq])?;
            return Ok(Vec::new());
        }
        let direction = if shelf == Shelf::Sent { "outgoing" } else { "incoming" };
        // A pull result's files have no outbox entry, and go with their request.
        let offers = "DELETE FROM offers WHERE id = ?1 OR expires_at IS NULL AND id IN
            (SELECT progress ->> 'final_response_id' FROM requests WHERE id = ?1 AND direction = 'incoming' AND ?2 = 'incoming')
            RETURNING snapshot";
        let snapshots = self.all(offers, (id, direction), |row| row.get(0))?;
        self.run("DELETE FROM requests WHERE id = ?1 AND direction = ?2", (id, direction))?;
        if shelf == Shelf::Sent {
            let entry = self.find_entry(id.as_str())?;
            let receipt = Envelope { agent: entry.envelope.agent.clone(), ..stub(&entry.envelope) };
            self.run("DELETE FROM outbox WHERE seq = ?1 AND NOT keyed", [seq])?;
            self.run("UPDATE outbox SET pruned = 1, envelope = ?2 WHERE seq = ?1", (seq, receipt.to_json()))?;
            self.run(
                "DELETE FROM history WHERE id = ?1 AND ?1 NOT IN (SELECT id FROM messages WHERE id = ?1)",
                [id],
            )?;
            return Ok(snapshots);
        }
        let message = self.message_at(*seq)?;
        let tombstone = Envelope { text: Some(fingerprint(message.json.get())), ..stub(&message.envelope) };
        let from = self.lane_row(message.to.agent.as_ref(), message.state, message.wake.effective)?;
        let to = self.lane_row(None, State::Pruned, WakeLevel::None)?;
        // Deleting and inserting, unlike an update, lets SQLite merge the emptied pages.
        let origin =
            self.one("DELETE FROM messages WHERE seq = ?1 RETURNING origin", [seq], |row| row.get::<i64>(0))?;
        self.run(
            "INSERT INTO messages VALUES (?1, ?2, ?3, NULL, NULL, 'default', ?4, 0, NULL, ?5)",
            (seq, id, to, origin, tombstone.to_json()),
        )?;
        self.count("", from, 0, -1).and_then(|()| self.count("", to, 0, 1))?;
        for table in ["wakes", "work", "downloads"] {
            self.run(&format!("DELETE FROM {table} WHERE seq = ?1"), [seq])?;
        }
        self.run("DELETE FROM history WHERE id = ?1", [id]).map(|_| snapshots)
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
