//! The store's versions, and the way from each to the next.

use rusqlite::Connection;
use tailpost_config::Time;
use tailpost_protocol::{Code, Result};

use super::Db;
use super::errors::failure;
use crate::home::{Bell, Lock};
use crate::{Home, pause};

/// A released migration is never edited. The store's version is how many of them it has had.
const MIGRATIONS: &[&str] = &[include_str!("001.sql"), include_str!("002.sql"), include_str!("003.sql")];

/// What must be set before a store has its first table.
const LAYOUT: &str = "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL";

pub(super) fn version(db: &Db<'_>) -> Result<usize> {
    let version = db.one("PRAGMA user_version", [], |row| row.get::<u32>(0))?.unwrap_or(0) as usize;
    if version > MIGRATIONS.len() {
        return Err(Code::StoreTooNew
            .because(format!(
                "the store has format {version}, and this tailpost knows only up to {}",
                MIGRATIONS.len()
            ))
            .hint("upgrade tailpost; the store has not been touched"));
    }
    Ok(version)
}

/// Stops a process that a newer one has migrated the store under.
pub(super) fn check(db: &Db<'_>) -> Result<()> {
    version(db).map(drop)
}

pub(super) fn prepare(connection: &Connection, home: &Home, role: Bell, gate: Option<Lock>) -> Result<()> {
    if version(&Db(connection, home))? == MIGRATIONS.len() {
        return Ok(());
    }
    let _alone = gate.map_or_else(|| home.lock("gate"), Ok)?;
    let from = version(&Db(connection, home))?;
    // An older daemon must not find the tables changed under it.
    let migrating = (1..MIGRATIONS.len()).contains(&from) && role == Bell::Command;
    let _no_daemon = migrating.then(|| home.lock_daemon()).transpose().map_err(|running| {
        running.hint("it is older than this command, and must be restarted so that the store can be upgraded")
    })?;
    if from == 0 {
        connection.execute_batch(LAYOUT).map_err(failure)?;
    }
    // A backup of format 1 has no mark. But only a copy has a schema that was changed just once, and no bell.
    let schema_changes = Db(connection, home).one("PRAGMA schema_version", [], |row| row.count(0))?;
    if from == 1 && schema_changes == Some(1) && !super::commits::has_rung(home) {
        super::copy::mark(&Db(connection, home), Time::from_millis(0))?;
    }
    migrate(connection, home, from)
}

/// Makes an empty store of some format.
pub(super) fn create(connection: &Connection, format: usize) -> Result<()> {
    connection.execute_batch(LAYOUT).map_err(failure)?;
    MIGRATIONS[..format].iter().try_for_each(|sql| connection.execute_batch(sql)).map_err(failure)?;
    connection.execute_batch(&format!("PRAGMA user_version = {format}")).map_err(failure)
}

/// Brings a store of the format `from` up to date, in one transaction.
pub(super) fn migrate(connection: &Connection, home: &Home, from: usize) -> Result<()> {
    if from == MIGRATIONS.len() {
        return Ok(());
    }
    let (db, _not_stopped) = (Db(connection, home), pause::put_off());
    db.run("BEGIN IMMEDIATE", [])?;
    let _end = super::Rollback(Db(connection, home));
    MIGRATIONS[from..].iter().try_for_each(|sql| connection.execute_batch(sql)).map_err(failure)?;
    db.recount_accounts()?;
    connection.execute_batch(&format!("PRAGMA user_version = {}; COMMIT", MIGRATIONS.len())).map_err(failure)
}

#[cfg(test)]
mod tests {
    use tailpost_config::Config;
    use tailpost_config::wake::HeldBack;
    use tailpost_protocol::outbox::{Addressing, LineId};

    use super::*;
    use crate::Store;
    use crate::outbox::Pick;

    /// Rows as both earlier formats wrote them.
    const OLD_ROWS: &str = r#"
        INSERT INTO origins VALUES (1, 'localhost', '"local"', 'localhost');
        INSERT INTO lanes VALUES (1, 'a', 'ready', 'batch', 3);
        INSERT INTO messages (seq, id, lane, wake_reason, agent_status, origin, received_at, envelope)
        SELECT key + 1, 'message-' || key, 1, value, 'known', 1, 0, json_object(
            'v', 1, 'id', 'message-' || key, 'from', 'localhost', 'to', 'localhost', 'ts', '2027-01-02T15:21:36Z')
        FROM json_each('["quiet hours", "rate limit (6 now/hour)", "capped by wake_policy (max batch)"]');
        INSERT INTO wakes (seq, agent, state, adapter, tries_left, due_at, at, error) VALUES
            (4, 'quiet', 'retry', 'claude', 1, 5000, 0, 'quiet hours'),
            (5, 'failed', 'retry', 'claude', 1, 5000, 0, 'it exited 1'),
            (6, 'a', 'enqueued', 'codex', 1, -1, 0, NULL);
        INSERT INTO lines (id, target, port, lane, queued) VALUES (1, 'source:bot', 0, 'responses', 1);
        INSERT INTO outbox (id, line, state, created_at, envelope) VALUES ('greeting', 1, 'queued', 0,
            '{"v":1,"id":"greeting","from":"localhost","to":"localhost","ts":"2027-01-02T15:21:36Z",
              "kind":"greeting","text":"hello","agent":"-1001234567890"}');"#;

    #[test]
    fn what_earlier_formats_kept_in_words_becomes_facts() -> Result<()> {
        for format in [1, 2] {
            let folder = tempfile::tempdir()?;
            let home = Home::open(Some(folder.path()), true)?;
            let old = Connection::open(home.database()).unwrap();
            create(&old, format)?;
            old.execute_batch(OLD_ROWS).unwrap();
            drop(old);

            let mut store = Store::open(&home, Bell::Command)?;
            let (mut tx, now) = (store.rehearse(), Time::from_millis(1000));
            assert_eq!(tx.census()?.wakes_held_back, 2);
            assert_eq!(tx.message_at(1)?.wake.held_back, Some(HeldBack::QuietHours));
            assert_eq!(tx.message_at(2)?.wake.held_back, Some(HeldBack::RateLimit));
            assert_eq!(tx.next_for_monitor("quiet")?, Some((4, Time::from_millis(5000))));
            assert_eq!(tx.next_for_monitor("failed")?, Some((5, Time::from_millis(0))));
            assert_eq!(tx.next_unsighted()?, None);

            tx.greet_stranger(&Config::default(), "bot", &serde_json::json!({"chat": {"id": 7}}), now)?;
            let mut pick = Pick::default();
            for chat in [-1_001_234_567_890, 7] {
                let parcel = tx.take_parcels(LineId(1), &Addressing::of_chat(), &pick, now)?.remove(0);
                assert_eq!((parcel.chat, &parcel.strand), (Some(chat), &chat.to_string()));
                assert_eq!(tx.find_entry(parcel.id.as_str())?.envelope.agent, None);
                pick.except.push(parcel.strand);
            }
        }
        Ok(())
    }
}
