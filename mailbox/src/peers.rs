//! What the store remembers of other nodes: the last known list, and who was refused.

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
        self.all("SELECT json FROM peers WHERE label = ?1 ORDER BY name", [label(name)], |row| row.json(0))
    }

    pub fn all_peers<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.all("SELECT json FROM peers ORDER BY name", [], |row| row.json(0))
    }

    /// Newest first.
    pub fn refusals(&self) -> Result<Vec<Refusal>> {
        self.all("SELECT json FROM refusals ORDER BY at DESC", [], |row| row.json(0))
    }
}

fn label(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

impl Tx<'_> {
    /// Makes the list match `nodes`, and writes only what has changed.
    pub fn remember_peers<T: Serialize>(&mut self, nodes: &[Known<T>]) -> Result<()> {
        let keys: Vec<String> = nodes.iter().map(|known| known.id.stable_name()).collect();
        self.run("DELETE FROM peers WHERE node NOT IN (SELECT value FROM json_each(?1))", [Json(&keys)])?;
        for (key, known) in keys.iter().zip(nodes) {
            self.run(
                "INSERT INTO peers VALUES (?1, ?2, ?3, ?4)
                ON CONFLICT DO UPDATE SET name = ?2, label = ?3, json = ?4 WHERE json != ?4",
                (key, &known.name, label(&known.name), Json(&known.node)),
            )?;
        }
        Ok(())
    }

    pub fn note_refusal(&mut self, refusal: &Refusal) -> Result<()> {
        let row = (refusal.peer.id.stable_name(), refusal.at.millis(), Json(refusal));
        self.run("INSERT OR REPLACE INTO refusals VALUES (?1, ?2, ?3)", row)?;
        let trim =
            "DELETE FROM refusals WHERE node NOT IN (SELECT node FROM refusals ORDER BY at DESC LIMIT ?1)";
        self.run(trim, [REFUSALS_KEPT]).map(drop)
    }
}
