//! Running totals. A transaction adds them up in memory, and writes each once before it commits.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use tailpost_config::{AgentName, Time, WakeLevel};
use tailpost_protocol::work::{State, Worker};
use tailpost_protocol::{Origin, Result};

use super::params::Params;
use crate::Tx;

#[derive(Default)]
pub(crate) struct Tally {
    trays: Vec<Tray>,
    /// The accounts that have been looked at: as they are stored, and as they now stand.
    accounts: BTreeMap<String, (Account, Account)>,
    /// The origin that was used last: its identity, its receiver and its row.
    origin: Option<(String, String, i64)>,
    /// When the store last went back, once that has been looked up.
    pub restored_at: OnceCell<Option<Time>>,
    /// The workers that are running, once they have been looked up.
    pub workers: Option<Vec<Worker>>,
}

/// One sender's totals, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Account {
    /// Envelopes that nobody here has dealt with.
    pub waiting: i64,
    /// Their files.
    pub files: i64,
    /// Everything, until it is pruned.
    pub kept: i64,
}

/// The messages of one agent, in one state, at one wake level. In SQL it is a row of `lanes`.
/// `change` is what this transaction has done to its count.
struct Tray {
    agent: Option<AgentName>,
    state: State,
    wake: WakeLevel,
    row: i64,
    change: i64,
}

impl Tx<'_> {
    /// The row that stands for a tray, made if it is new.
    pub(crate) fn tray_row(
        &mut self,
        agent: Option<&AgentName>,
        state: State,
        wake: WakeLevel,
    ) -> Result<i64> {
        let is_it = |tray: &&Tray| (tray.state, tray.wake) == (state, wake) && tray.agent.as_ref() == agent;
        if let Some(tray) = self.tally.trays.iter().find(is_it) {
            return Ok(tray.row);
        }
        let key = (agent.map_or("", AgentName::as_str), <&str>::from(state), <&str>::from(wake));
        let sql = "SELECT id FROM lanes WHERE (agent, state, wake) = (?1, ?2, ?3)";
        let row = match self.one(sql, key, |row| row.get(0))? {
            Some(row) => row,
            None => self.add_shared_row("INSERT INTO lanes VALUES (NULL, ?1, ?2, ?3, 0)", key)?,
        };
        Ok(self.tally.trays.push_mut(Tray { agent: agent.cloned(), state, wake, row, change: 0 }).row)
    }

    /// Counts a message into (`sign` 1) or out of (`sign` -1) a tray from [`Self::tray_row`].
    pub(crate) fn count(&mut self, tray: i64, sign: i64) {
        if let Some(tray) = self.tally.trays.iter_mut().find(|used| used.row == tray) {
            tray.change += sign;
        }
    }

    pub(crate) fn account(&mut self, sender: &str) -> Result<&mut Account> {
        if !self.tally.accounts.contains_key(sender) {
            let stored = self.stored_account(sender)?;
            self.tally.accounts.insert(sender.into(), (stored, stored));
        }
        Ok(&mut self.tally.accounts.get_mut(sender).expect("it has just been added").1)
    }

    /// The row that stands for an origin, made if it is new.
    pub(crate) fn origin_row(&mut self, origin: &Origin) -> Result<i64> {
        match &self.tally.origin {
            Some((json, receiver, row)) if *json == origin.json && *receiver == origin.receiver => {
                return Ok(*row);
            }
            _ => {}
        }
        let (json, receiver) = (&origin.json, &origin.receiver);
        let sql = "SELECT id FROM origins WHERE identity = ?1 AND receiver = ?2";
        let row = match self.one(sql, (json, receiver), |row| row.get(0))? {
            Some(row) => row,
            None => self.add_shared_row(
                "INSERT INTO origins VALUES (NULL, ?1, ?2, ?3)",
                (&origin.key, json, receiver),
            )?,
        };
        self.tally.origin = Some((json.clone(), receiver.clone(), row));
        Ok(row)
    }

    /// Such a row is harmless if the message that it was made for is then refused.
    fn add_shared_row(&mut self, sql: &str, params: impl Params) -> Result<i64> {
        self.harmless += self.run(sql, params)? as u64;
        Ok(self.last_row())
    }

    /// Writes the totals. A query over `lanes` in the same transaction needs this first.
    pub fn flush(&mut self) -> Result<()> {
        let Tally { trays, accounts, .. } = std::mem::take(&mut self.tally);
        for tray in trays.iter().filter(|tray| tray.change != 0) {
            self.run("UPDATE lanes SET count = count + ?2 WHERE id = ?1", (tray.row, tray.change))?;
        }
        for (sender, (_, now)) in accounts.iter().filter(|(_, (stored, now))| stored != now) {
            self.run(
                "INSERT INTO accounts VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET waiting = ?2, files = ?3, kept = ?4",
                (sender, now.waiting, now.files, now.kept),
            )?;
        }
        Ok(())
    }
}
