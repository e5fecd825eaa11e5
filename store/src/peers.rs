//! What the store remembers of other nodes: the last known list, and every node that has been behind each id.

use std::collections::HashMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tailpost_config::{Holder, NodeId, Time};
use tailpost_protocol::{Cause, Result, bug};

use crate::db::{Json, Row};
use crate::{Db, Tx};

const HOLDERS: &str = "SELECT node, dns_name, user, tags, created, machine, met_at FROM holders";
/// The stable name ?1, and each that adds a mark to it.
const OF_ID: &str = "node >= ?1 AND node < ?1 || '.'";

/// A node, with the keys that it is looked up by.
pub struct KnownPeer<T> {
    pub id: NodeId,
    pub name: String,
    pub node: T,
}

fn read_holder(row: &Row<'_>) -> Result<Holder> {
    let id = NodeId::from_hex(row.str(0)?.trim_start_matches("node:"));
    Ok(Holder {
        id: id.map_err(|error| Cause::Row.because(error))?,
        dns_name: row.get(1)?,
        user: row.get(2)?,
        tags: row.json(3)?,
        created: row.maybe_time(4)?,
        machine: row.get(5)?,
        met_at: row.maybe_time(6)?,
    })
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

    /// The nodes that have had the same id from Tailscale as this one, itself included. The latest comes first.
    pub fn holders_of(&self, id: &NodeId) -> Result<Vec<Holder>> {
        let sql = format!("{HOLDERS} WHERE {OF_ID} ORDER BY turn DESC");
        self.all_readable(&sql, [id.wire_name()], |row| read_holder(&row))
    }

    /// The node that has had this one's id since, if any has.
    pub fn successor(&self, id: &NodeId) -> Result<Option<Holder>> {
        Ok(self.holders_of(id)?.into_iter().next().filter(|latest| latest.id != *id))
    }

    /// Of those that have had one id, the latest comes first.
    pub fn all_holders(&self) -> Result<Vec<Holder>> {
        self.all_readable(&format!("{HOLDERS} ORDER BY turn DESC"), [], |row| read_holder(&row))
    }
}

fn label(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

impl Tx<'_> {
    /// Makes the list match `nodes`, and writes only what has changed.
    pub fn remember_peers<T: Serialize>(&mut self, nodes: &[KnownPeer<T>]) -> Result<()> {
        let stored = self.all("SELECT node, json FROM peers", [], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let mut stored: HashMap<String, String> = stored.into_iter().collect();
        for known in nodes {
            let (key, json) = (known.id.stable_name(), serde_json::to_string(&known.node).map_err(bug)?);
            if stored.remove(&key).is_none_or(|old| old != json) {
                let row = (key, &known.name, label(&known.name), json);
                self.run("INSERT OR REPLACE INTO peers VALUES (?1, ?2, ?3, ?4)", row)?;
            }
        }
        stored.keys().try_for_each(|gone| self.run("DELETE FROM peers WHERE node = ?1", [gone]).map(drop))
    }

    /// Records a node as the latest behind its id.
    pub fn remember_holder(&mut self, holder: &Holder) -> Result<()> {
        let sql = format!(
            "INSERT OR REPLACE INTO holders SELECT ?2, coalesce(max(turn), 0) + 1, ?3, ?4, ?5, ?6, ?7, ?8
            FROM holders WHERE {OF_ID}"
        );
        let Holder { id, dns_name, user, tags, created, machine, met_at } = holder;
        let (created, met_at) = (created.map(Time::millis), met_at.map(Time::millis));
        self.run(
            &sql,
            (id.wire_name(), id.stable_name(), dns_name, user, Json(tags), created, machine, met_at),
        )
        .map(drop)
    }
}
