//! Reading Yobiru's ledger of tracked requests.

use std::path::Path;

use tailpost_config::Time;
use tailpost_protocol::envelope::Snapped;
use tailpost_protocol::outbox::Delivery;
use tailpost_protocol::request::Progress;
use tailpost_protocol::{Envelope, MessageId, Result};

use crate::db::{Row, failure};
use crate::{Db, Home};

/// The tables that are brought over.
const TABLES: [&str; 3] = ["requests", "response_outbox", "response_events"];

/// A row of the ledger's `requests`, with its responses.
pub struct OldRequest {
    pub id: MessageId,
    pub incoming: bool,
    pub peer: String,
    pub(super) port: u16,
    pub(super) envelope: String,
    pub record: Option<String>,
    submission: Option<String>,
    timed_out_at: Option<Time>,
    received_at: Option<Time>,
    started_at: Option<Time>,
    progress_at: Option<Time>,
    pub(super) responses: Vec<OldResponse>,
}

pub(super) struct OldResponse {
    pub json: String,
    /// It still had to be pushed.
    pub is_unsent: bool,
    /// When it came, if it answers a request of ours.
    pub received_at: Option<Time>,
}

impl OldRequest {
    fn readable_responses(&self) -> impl Iterator<Item = Envelope> {
        self.responses.iter().filter_map(|old| Some(Envelope::parse(old.json.as_bytes()).ok()?.0))
    }

    pub fn responses_received(&self) -> Vec<MessageId> {
        self.readable_responses().filter(|_| !self.incoming).map(|response| response.id).collect()
    }

    /// The token of each offer that a response of ours made, with that response's id.
    pub fn offers(&self) -> Vec<(String, MessageId)> {
        let offer = |response: Envelope| {
            let token = response.offered().first()?.url.split_once("/f/")?.1.split_once('/')?.0;
            Some((token.into(), response.id.clone()))
        };
        self.readable_responses().filter(|_| self.incoming).filter_map(offer).collect()
    }

    /// Whether it is ours, and is not known to have arrived.
    pub fn is_unsent(&self) -> bool {
        !self.incoming && self.delivery() == Delivery::Queued
    }

    /// The tokens and files of a pull request of ours that was never committed.
    pub fn unsent_uploads(&self) -> Result<Vec<(String, Snapped)>> {
        let (envelope, _) = Envelope::parse(self.envelope.as_bytes())?;
        let unsent = self.is_unsent() && envelope.deadline().is_some();
        let uploads = envelope.uploads().iter().filter(|_| unsent).cloned();
        Ok(uploads
            .map(|u| (u.token, Snapped { name: u.name, size: u.size, sha256: u.sha256, mime: u.mime }))
            .collect())
    }

    pub(super) fn delivery(&self) -> Delivery {
        match self.submission.as_deref() {
            _ if !self.responses.is_empty() => Delivery::Delivered,
            Some("accepted") => Delivery::Delivered,
            Some("rejected") => Delivery::Refused,
            _ => Delivery::Queued,
        }
    }

    /// Of a pull request's responses Yobiru keeps only the latest, so only these tell of the earlier ones.
    pub(super) fn add_times_to(&self, progress: &mut Progress) {
        let earliest = |ours: Option<Time>, theirs| ours.into_iter().chain(theirs).min();
        progress.received_at = earliest(progress.received_at, self.received_at);
        progress.started_at = earliest(progress.started_at, self.started_at);
        progress.progress_at = progress.progress_at.max(self.progress_at);
        if let Some(at) = self.timed_out_at {
            progress.handle_timeout(at);
        }
    }
}

#[derive(Default)]
pub struct Ledger {
    pub requests: Vec<OldRequest>,
    /// The other tables that have rows, and how many.
    pub other_tables: Vec<(String, u64)>,
}

impl Ledger {
    /// Reads a copy made in our own home, because even a reader of a WAL database writes beside it.
    pub fn read(path: &Path, home: &Home) -> Result<Self> {
        if !path.exists() {
            return Ok(Self::default());
        }
        let folder = tempfile::tempdir_in(home.state())?;
        for (from, to) in [(path.to_owned(), "ledger"), (path.with_extension("sqlite3-wal"), "ledger-wal")] {
            if from.exists() {
                std::io::copy(
                    &mut fs_err::File::open(from)?,
                    &mut crate::home::private().open(folder.path().join(to))?,
                )?;
            }
        }
        let connection = rusqlite::Connection::open(folder.path().join("ledger")).map_err(failure)?;
        let db = Db::of(&connection, home);
        let sql = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT GLOB 'sqlite_*'";
        let mut ledger = Self::default();
        for table in db.all(sql, [], |row| row.get::<String>(0))? {
            let count = format!("SELECT count(*) FROM \"{}\"", table.replace('"', "\"\""));
            match db.one(&count, [], |row| row.count(0))?.unwrap_or(0) {
                1.. if table == "requests" => ledger.requests = requests(&db)?,
                rows @ 1.. if !TABLES.contains(&table.as_str()) => ledger.other_tables.push((table, rows)),
                _ => {}
            }
        }
        Ok(ledger)
    }
}

fn time(row: &Row<'_>, column: usize) -> Result<Option<Time>> {
    Ok(row.get::<Option<String>>(column)?.and_then(|at| at.parse().ok()))
}

fn requests(db: &Db<'_>) -> Result<Vec<OldRequest>> {
    let has_times = "SELECT 1 FROM pragma_table_info('requests') WHERE name = 'received_at'";
    let times = match db.one(has_times, [], |_| Ok(()))? {
        Some(()) => "received_at, started_at, progress_at",
        None => "iif(json_valid(record), record ->> '$.received.at', NULL), NULL, NULL",
    };
    let sql = format!(
        "SELECT id, direction = 'incoming', peer, port, envelope, record, submission, latest, timed_out_at, {times}
         FROM requests ORDER BY rowid"
    );
    // `latest` comes last, since it is usually one of the others again.
    let responses =
        "SELECT envelope, delivered_at IS NULL, NULL FROM response_outbox WHERE request_id = ?1 AND ?2
        UNION ALL SELECT envelope, 0, received_at FROM response_events WHERE request_id = ?1 AND NOT ?2
        UNION ALL SELECT ?3, 0, NULL WHERE ?3 != ''";
    db.all(&sql, [], |row| {
        let (id, incoming): (MessageId, bool) = (row.parse(0)?, row.get(1)?);
        let responses = db.all(responses, (&id, incoming, row.str(7)?), |row| {
            Ok(OldResponse { json: row.get(0)?, is_unsent: row.get(1)?, received_at: time(&row, 2)? })
        })?;
        Ok(OldRequest {
            id,
            incoming,
            peer: row.get(2)?,
            port: row.get(3)?,
            envelope: row.get(4)?,
            record: row.get(5)?,
            submission: row.get(6)?,
            timed_out_at: time(&row, 8)?,
            received_at: time(&row, 9)?,
            started_at: time(&row, 10)?,
            progress_at: time(&row, 11)?,
            responses,
        })
    })
}
