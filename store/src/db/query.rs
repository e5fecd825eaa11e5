//! Running SQL, and turning columns into our types.

use std::fmt::Display;
use std::str::FromStr;

use rusqlite::Connection;
use rusqlite::types::FromSql;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tailpost_config::{Time, text};
use tailpost_protocol::{Cause, Code, MessageId, Result, unreadable_json};

use super::errors::failure;
use super::params::{Json, Params};
use crate::Tx;

/// Bounds on what one read holds in memory.
pub(crate) const PAGE_ROWS: u32 = 256;
pub(crate) const PAGE_BYTES: usize = 2 << 20;

/// The store, inside a transaction. Each module adds its own queries.
pub struct Db<'a>(pub(super) &'a Connection, pub(crate) &'a crate::Home);

pub(crate) struct Row<'a>(&'a rusqlite::Row<'a>);

impl Row<'_> {
    pub fn get<T: FromSql>(&self, column: usize) -> Result<T> {
        self.0.get(column).map_err(failure)
    }

    /// Text, which is empty for NULL.
    pub fn str(&self, column: usize) -> Result<&str> {
        let text = self
            .0
            .get_ref(column)
            .map_err(failure)?
            .as_str_or_null()
            .map_err(|_| Cause::Row.because("bad text in the store"))?;
        Ok(text.unwrap_or_default())
    }

    pub fn parse<T: FromStr<Err: Display>>(&self, column: usize) -> Result<T> {
        self.str(column)?
            .parse()
            .map_err(|error| Cause::Row.because(format!("bad value in the store: {error}")))
    }

    /// `None` for NULL or empty text.
    pub fn maybe<T: FromStr<Err: Display>>(&self, column: usize) -> Result<Option<T>> {
        (!self.str(column)?.is_empty()).then(|| self.parse(column)).transpose()
    }

    /// NULL reads as JSON's null.
    pub fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        serde_json::from_str(Some(self.str(column)?).filter(|json| !json.is_empty()).unwrap_or("null"))
            .map_err(unreadable_json)
    }

    pub fn time(&self, column: usize) -> Result<Time> {
        self.get(column).map(Time::from_millis)
    }

    pub fn maybe_time(&self, column: usize) -> Result<Option<Time>> {
        Ok(self.get::<Option<i64>>(column)?.map(Time::from_millis))
    }

    pub fn count(&self, column: usize) -> Result<u64> {
        Ok(self.get::<Option<i64>>(column)?.unwrap_or(0).try_into().unwrap_or(0))
    }
}

/// Single values that the store remembers.
#[derive(Clone, Copy, Debug, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Meta {
    /// The text of the last config that was valid.
    GoodConfig,
    /// The tailnet that the rules were written for.
    Tailnet,
    /// This node, as last seen.
    Me,
    /// Which session each agent is.
    Sessions,
    /// The agents that have ever had a worker.
    WorkedFor,
    /// What agents had before their bridges were installed.
    BeforeBridges,
    /// Yobiru's settings as the last import found them.
    Imported,
    /// When the store was copied for a backup. Only the copy has it, until that is first opened.
    CopiedAt,
    /// The last time that the store was found to have gone back.
    Restored,
}

impl<'a> Db<'a> {
    /// Another program's database.
    pub(crate) fn of(connection: &'a Connection, home: &'a crate::Home) -> Self {
        Self(connection, home)
    }

    fn statement(&self, sql: &str, params: impl Params) -> Result<rusqlite::CachedStatement<'a>> {
        let mut statement = self.0.prepare_cached(sql).map_err(failure)?;
        params.bind_all(&mut statement).map_err(failure)?;
        Ok(statement)
    }

    /// Runs statements that take no values and give no rows.
    pub(crate) fn run_script(&self, sql: &str) -> Result<()> {
        self.0.execute_batch(sql).map_err(failure)
    }

    /// Gives the number of rows changed.
    pub(crate) fn run(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.statement(sql, params)?.raw_execute().map_err(failure)
    }

    pub(crate) fn last_row(&self) -> i64 {
        self.0.last_insert_rowid()
    }

    pub(crate) fn one<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(Row<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.statement(sql, params)?
            .raw_query()
            .next()
            .map_err(failure)?
            .map(|row| read(Row(row)))
            .transpose()
    }

    /// The number that a query without values gives, or 0 if it gives none.
    pub(crate) fn number(&self, sql: &str) -> Result<u64> {
        Ok(self.one(sql, [], |row| row.count(0))?.unwrap_or(0))
    }

    pub(crate) fn all<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.until(sql, params, read, |_| false)
    }

    /// Like [`Self::all`], but it goes on past a row that cannot be read.
    pub(crate) fn all_readable<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.readable_until(sql, params, read, |_| false)
    }

    /// Like [`Self::until`], but it goes on past a row that cannot be read.
    pub(crate) fn readable_until<T>(
        &self,
        sql: &str,
        params: impl Params,
        mut read: impl FnMut(Row<'_>) -> Result<T>,
        mut enough: impl FnMut(&T) -> bool,
    ) -> Result<Vec<T>> {
        let read = |row: Row<'_>| match read(row) {
            Err(error) if error.is_isolated() => Ok(None),
            read => read.map(Some),
        };
        let rows = self.until(sql, params, read, |row| row.as_ref().is_some_and(&mut enough))?;
        Ok(rows.into_iter().flatten().collect())
    }

    /// The first `most` rows that `read` makes something of. It goes on past a row that cannot be read.
    pub(crate) fn first_wanted<T>(
        &self,
        sql: &str,
        params: impl Params,
        most: usize,
        mut read: impl FnMut(Row<'_>) -> Result<Option<T>>,
    ) -> Result<Vec<T>> {
        let mut statement = self.statement(sql, params)?;
        let mut rows = statement.raw_query();
        let mut found = Vec::new();
        while found.len() < most
            && let Some(row) = rows.next().map_err(failure)?
        {
            match read(Row(row)) {
                Err(error) if error.is_isolated() => {}
                wanted => found.extend(wanted?),
            }
        }
        Ok(found)
    }

    /// Reads rows up to and including the first for which `enough` holds.
    pub(crate) fn until<T>(
        &self,
        sql: &str,
        params: impl Params,
        mut read: impl FnMut(Row<'_>) -> Result<T>,
        mut enough: impl FnMut(&T) -> bool,
    ) -> Result<Vec<T>> {
        let mut statement = self.statement(sql, params)?;
        let mut rows = statement.raw_query();
        let mut found = Vec::new();
        while let Some(row) = rows.next().map_err(failure)? {
            if enough(found.push_mut(read(Row(row))?)) {
                break;
            }
        }
        Ok(found)
    }

    /// The id in `table` that is `typed`, or else the only one that starts with it.
    pub(crate) fn complete_id(&self, table: &str, typed: &str) -> Result<Option<MessageId>> {
        let sql = format!(
            "SELECT DISTINCT id FROM {table} WHERE id >= ?1 AND id < ?1 || '~' AND ?1 != '' ORDER BY id LIMIT 5"
        );
        let ids: Vec<MessageId> = self.all_readable(&sql, [typed], |row| row.parse(0))?;
        match ids.as_slice() {
            [first, _, ..] if first.as_str() != typed => Err(Code::Ambiguous
                .because(format!("several ids start with '{typed}', such as {}", text::list(&ids)))
                .hint("give more of the id")
                .details(serde_json::json!({"candidates": ids}))),
            _ => Ok(ids.into_iter().next()),
        }
    }

    pub fn meta<T: DeserializeOwned>(&self, key: Meta) -> Result<Option<T>> {
        self.one("SELECT value FROM meta WHERE key = ?1", [<&str>::from(key)], |row| row.json(0))
    }
}

impl Tx<'_> {
    pub fn set_meta(&mut self, key: Meta, value: &impl Serialize) -> Result<()> {
        let sql = "INSERT INTO meta VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2 WHERE value != ?2";
        self.run(sql, (<&str>::from(key), Json(value))).map(drop)
    }

    pub(crate) fn remove_meta(&mut self, key: Meta) -> Result<()> {
        self.run("DELETE FROM meta WHERE key = ?1", [<&str>::from(key)]).map(drop)
    }
}
