//! Running totals. A transaction adds them up in memory, and writes each once before it commits.

use std::collections::BTreeMap;

use tailpost_config::WakeLevel;

use crate::inbox::State;
use crate::{Origin, Result, Tx};

#[derive(Default)]
pub(crate) struct Tally {
    /// Changes to the number of messages in each of an agent's lanes.
    lanes: BTreeMap<String, BTreeMap<(State, WakeLevel), i64>>,
    /// Each sender's pending bytes, as they now stand.
    backlogs: BTreeMap<String, i64>,
    /// The origin that was used last: its identity, its receiver and its row.
    origin: Option<(String, String, i64)>,
}

impl Tx<'_> {
    /// Counts a message of `bytes` into (`sign` 1) or out of (`sign` -1) a lane.
    pub(crate) fn count(
        &mut self,
        sender: &str,
        lane: (&str, State, WakeLevel),
        bytes: usize,
        sign: i64,
    ) -> Result<()> {
        let (agent, state, wake) = lane;
        let lanes = &mut self.tally.lanes;
        let lanes = match lanes.get_mut(agent) {
            Some(known) => known,
            None => lanes.entry(agent.into()).or_default(),
        };
        *lanes.entry((state, wake)).or_default() += sign;
        if state.is_pending() {
            self.backlog(sender)?;
            if let Some(total) = self.tally.backlogs.get_mut(sender) {
                *total += sign * i64::try_from(bytes).unwrap_or(0);
            }
        }
        Ok(())
    }

    /// Bytes of a sender's mail that are pending.
    pub(crate) fn backlog(&mut self, sender: &str) -> Result<u64> {
        let bytes = if let Some(bytes) = self.tally.backlogs.get(sender) {
            *bytes
        } else {
            let stored =
                self.one("SELECT bytes FROM backlogs WHERE sender = ?1", [sender], |row| row.get(0))?;
            *self.tally.backlogs.entry(sender.into()).or_insert(stored.unwrap_or(0))
        };
        Ok(bytes.try_into().unwrap_or(0))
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
        let row = if let Some(row) = self.one(sql, (json, receiver), |row| row.get(0))? {
            row
        } else {
            self.run("INSERT INTO origins VALUES (NULL, ?1, ?2, ?3)", (&origin.key, json, receiver))?;
            self.harmless += 1;
            self.last_row()
        };
        self.tally.origin = Some((json.clone(), receiver.clone(), row));
        Ok(row)
    }

    /// Writes the totals. A query over `lanes` in the same transaction needs this first.
    pub(crate) fn flush(&mut self) -> Result<()> {
        let Tally { lanes, backlogs, .. } = std::mem::take(&mut self.tally);
        for (agent, lanes) in lanes {
            for ((state, wake), change) in lanes {
                let lane = (&agent, <&str>::from(state), <&str>::from(wake));
                self.run(
                    "INSERT INTO lanes VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET count = count + ?4",
                    (lane.0, lane.1, lane.2, change),
                )?;
                if change <= 0 {
                    self.run("DELETE FROM lanes WHERE (agent, state, wake, count) = (?1, ?2, ?3, 0)", lane)?;
                }
            }
        }
        for backlog in backlogs {
            self.run(
                "INSERT INTO backlogs VALUES (?1, ?2) ON CONFLICT DO UPDATE SET bytes = ?2 WHERE bytes != ?2",
                backlog,
            )?;
        }
        Ok(())
    }
}
