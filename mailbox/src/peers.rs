//! What the store remembers of other nodes: the last known list, and who was refused.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tailpost_config::{NodeId, Principal, Rule, Time};

use crate::store::Json;
use crate::{Db, Result, Tx};

const REFUSALS_KEPT: u32 = 100;

/// A node, with the keys that it is looked up by.
pub struct Known<T> {
    pub id: NodeId,
    pub name: String,
    pub node: T,
}

/// The last time that the access policy refused one peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub at: Time,
    pub peer: Principal,
    pub reason: String,
    /// The rule that would admit it, unless it is denied.
    pub admitted_by: Option<Rule>,
}

impl Db<'_> {
    pub fn peer<T: DeserializeOwned>(&self, id: &NodeId) -> Result<Option<T>> {
        self.one("SELECT json FROM peers WHERE node = ?1", [id.stable_name()], |row| row.json(0))
    }

    /// The nodes whose names start with the same label as `name`.
    pub fn peers_like<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>> {
        self.all_readable("SELECT json FROM peers WHERE label = ?1 ORDER BY name", [label(name)], |row| {
            row.json(0)
        })
    }

    pub fn all_peers<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.all_readable("SELECT json FROM peers ORDER BY name", [], |row| row.json(0))
    }

    /// Newest first.
    pub fn refusals(&self) -> Result<Vec<Refusal>> {
        self.all_readable("SELECT json FROM refusals ORDER BY at DESC", [], |row| row.json(0))
    }
}

fn label(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

impl Tx<'_> {
    /// Makes the list match `nodes`, and writes only what has changed.
    pub fn remember_peers<T: Serialize>(&mut self, nodes: &[Known<T>]) -> Result<()> {
        let stored = self.all("SELECT node, json FROM peers", [], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let mut stored: HashMap<String, String> = stored.into_iter().collect();
        for known in nodes {
            let (key, json) = (known.id.stable_name(), serde_json::to_string(&known.node)?);
            if stored.remove(&key).is_none_or(|old| old != json) {
                let row = (key, &known.name, label(&known.name), json);
                self.run("INSERT OR REPLACE INTO peers VALUES (?1, ?2, ?3, ?4)", row)?;
            }
        }
        stored.keys().try_for_each(|gone| self.run("DELETE FROM peers WHERE node = ?1", [gone]).map(drop))
    }

    pub fn note_refusal(&mut self, refusal: &Refusal) -> Result<()> {
        let row = (refusal.peer.id.stable_name(), refusal.at.millis(), Json(refusal));
        self.run("INSERT OR REPLACE INTO refusals VALUES (?1, ?2, ?3)", row)?;
        let trim =
            "DELETE FROM refusals WHERE node NOT IN (SELECT node FROM refusals ORDER BY at DESC LIMIT ?1)";
        self.run(trim, [REFUSALS_KEPT]).map(drop)
    }
}
