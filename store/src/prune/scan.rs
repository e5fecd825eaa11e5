//! Finding what may be pruned. SQL picks candidates by their age and fetches facts; the rules decide.

use std::sync::LazyLock;

use tailpost_config::Time;
use tailpost_protocol::Result;
use tailpost_protocol::prune::{AskedFacts, EventFacts, FilesOnOffer, ReceivedFacts, SentFacts};

use super::{AT_ONCE, Old, Shelf};
use crate::Db;
use crate::db::Row;

// Each query takes the cutoff and a range of `seq`, and starts with `seq`, the id and the size.
// None may need a sort, since reading stops when a page is full.

const RECEIVED: &str = "
    SELECT m.seq, m.id, octet_length(m.envelope), l.state, coalesce(m.acked_at, m.received_at),
        asked.due_at IS NOT NULL,
        EXISTS (SELECT 1 FROM json_each(iif(json_valid(asked.notes), asked.notes, '{}'), '$.queued') q
                JOIN outbox o ON o.id = q.value WHERE o.state = 'queued'),
        OWN_REQUEST
    FROM lanes l CROSS JOIN messages m INDEXED BY messages_by_lane ON m.lane = l.id
    LEFT JOIN requests asked ON asked.id = m.id AND asked.direction = 'incoming'
    LEFT JOIN requests r ON r.direction = 'outgoing'
        AND r.id = iif(l.state = 'response' AND json_valid(m.envelope), m.envelope ->> 'reply_to', NULL)
    WHERE l.id = ?4 AND m.seq > ?2 AND m.seq <= ?3 AND coalesce(m.acked_at, m.received_at) < ?1
    ORDER BY m.seq";

const SENT: &str = "
    SELECT o.seq, o.id, octet_length(o.envelope), o.state, o.ended_at, l.kind, f.id IS NOT NULL, f.expires_at,
        OWN_REQUEST
    FROM outbox o LEFT JOIN lines l ON l.id = o.line LEFT JOIN offers f ON f.id = o.id
    LEFT JOIN requests r ON r.id = o.id AND r.direction = 'outgoing'
    WHERE o.seq > ?2 AND o.seq <= ?3 AND o.ended_at < ?1 AND NOT o.pruned
    ORDER BY o.seq";

const EVENTS: &str = "
    SELECT p.seq, e.id, octet_length(p.payload), e.state, e.received_at
    FROM event_payloads p CROSS JOIN events e USING (seq)
    WHERE p.seq > ?2 AND p.seq <= ?3 AND e.received_at < ?1
    ORDER BY p.seq";

/// The four columns of the request `r` that [`read_asked`] takes.
const OWN_REQUEST: &str = "
    r.deadline, r.due_at IS NOT NULL,
    (SELECT received_at FROM messages WHERE id = iif(json_valid(r.progress), r.progress ->> 'final_response_id', NULL)),
    EXISTS (SELECT 1 FROM messages n JOIN lanes nl ON nl.id = n.lane
            WHERE n.id = iif(json_valid(r.notes), r.notes ->> 'notice', NULL)
            AND nl.state IN ('ready', 'claimed', 'held'))";

fn query(shelf: Shelf) -> &'static str {
    static WITH_REQUEST: LazyLock<[String; 2]> =
        LazyLock::new(|| [RECEIVED, SENT].map(|sql| sql.replace("OWN_REQUEST", OWN_REQUEST)));
    let [received, sent] = &*WITH_REQUEST;
    match shelf {
        Shelf::Received(_) => received,
        Shelf::Sent => sent,
        Shelf::Events => EVENTS,
    }
}

fn read_received(row: &Row<'_>) -> Result<ReceivedFacts> {
    Ok(ReceivedFacts {
        state: row.parse(3)?,
        settled_at: row.time(4)?,
        is_open_request: row.get(5)?,
        has_queued_response: row.get(6)?,
        answers: read_asked(row, 7)?,
    })
}

fn read_sent(row: &Row<'_>) -> Result<SentFacts> {
    let files = match (row.get(6)?, row.maybe_time(7)?) {
        (false, _) => FilesOnOffer::None,
        (true, Some(end)) => FilesOnOffer::Until(end),
        (true, None) => FilesOnOffer::WithoutEnd,
    };
    Ok(SentFacts {
        state: row.parse(3)?,
        ended_at: row.time(4)?,
        line: row.maybe(5)?,
        files,
        request: read_asked(row, 8)?,
    })
}

fn read_event(row: &Row<'_>) -> Result<EventFacts> {
    Ok(EventFacts { state: row.parse(3)?, received_at: row.time(4)? })
}

fn read_asked(row: &Row<'_>, first: usize) -> Result<Option<AskedFacts>> {
    let Some(deadline) = row.maybe_time(first)? else { return Ok(None) };
    Ok(Some(AskedFacts {
        deadline,
        is_open: row.get(first + 1)?,
        result_came_at: row.maybe_time(first + 2)?,
        has_pending_notice: row.get(first + 3)?,
    }))
}

impl Db<'_> {
    pub fn shelves(&self) -> Result<Vec<Shelf>> {
        let trays = self.all(
            "SELECT id FROM lanes WHERE state IN ('done', 'archived', 'response') AND count > 0",
            [],
            |row| row.get(0).map(Shelf::Received),
        )?;
        Ok([vec![Shelf::Sent], trays, vec![Shelf::Events]].concat())
    }

    /// The next things after the cursor that ended before `cutoff`. An empty page is the end.
    pub fn prunable(&self, shelf: Shelf, after: i64, cutoff: Time, now: Time) -> Result<Vec<Old>> {
        self.prunable_within(shelf, (after, i64::MAX), cutoff, now)
    }

    pub(super) fn prunable_within(
        &self,
        shelf: Shelf,
        (after, last): (i64, i64),
        cutoff: Time,
        now: Time,
    ) -> Result<Vec<Old>> {
        let mut params = vec![cutoff.millis(), after, last];
        if let Shelf::Received(tray) = shelf {
            params.push(tray);
        }
        self.first_wanted(query(shelf), params, AT_ONCE, |row| {
            let may_go = match shelf {
                Shelf::Received(_) => read_received(&row)?.may_go(cutoff),
                Shelf::Sent => read_sent(&row)?.may_go(cutoff, now),
                Shelf::Events => read_event(&row)?.may_go(cutoff),
            };
            if !may_go {
                return Ok(None);
            }
            Ok(Some(Old { shelf, seq: row.get(0)?, id: row.parse(1)?, bytes: row.count(2)? }))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tailpost_config::{Config, NodeId};
    use tailpost_protocol::Envelope;
    use tailpost_protocol::outbox::{Route, Target};

    use super::*;
    use crate::home::Bell;
    use crate::{Home, Store};

    fn scratch() -> (tempfile::TempDir, Store) {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&Home::open(Some(folder.path()), true).unwrap(), Bell::Command).unwrap();
        (folder, store)
    }

    #[test]
    fn no_scan_sorts_or_reads_a_whole_table() {
        let (_folder, mut store) = scratch();
        let tx = store.rehearse();
        for (shelf, params) in [(Shelf::Received(1), 4), (Shelf::Sent, 3), (Shelf::Events, 3)] {
            let sql = format!("EXPLAIN QUERY PLAN {}", query(shelf));
            for step in tx.all(&sql, vec![0; params], |row| row.get::<String>(3)).unwrap() {
                let is_scan = step.starts_with("SCAN") && !step.contains("VIRTUAL TABLE");
                assert!(
                    !is_scan && !step.contains("TEMP") && !step.contains("AUTOMATIC"),
                    "{shelf:?}: {step}"
                );
            }
        }
    }

    #[test]
    fn more_than_a_page_that_must_stay_hides_nothing_behind_it() -> Result<()> {
        let (_folder, mut store) = scratch();
        let (mut tx, config, then) =
            (store.rehearse(), Config::default(), Time::from_millis(1_798_903_296_000));
        let route = Route { target: Target::Node(NodeId("nA".into())), port: 7766 };
        for _ in 0..=AT_ONCE {
            tx.post(&config, &route, Envelope::new(then).into(), then)?;
        }
        let cancelled = tx.post(&config, &route, Envelope::new(then).into(), then)?;
        tx.cancel(&cancelled, then)?;
        tx.expire_outbox(then + config.outbox_give_up.0)?;
        let now = then + config.outbox_give_up.0 + Duration::from_secs(1);
        let page = tx.prunable(Shelf::Sent, 0, now, now)?;
        assert_eq!(page.iter().map(|old| old.seq).collect::<Vec<_>>(), [cancelled.seq]);
        assert!(tx.prunable(Shelf::Sent, cancelled.seq, now, now)?.is_empty());
        Ok(())
    }
}
