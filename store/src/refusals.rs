//! The callers that were refused lately, for `policy show`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tailpost_config::{Principal, Rule, Time};
use tailpost_protocol::Result;

use crate::db::Json;
use crate::{Db, Tx};

/// Of each of the two kinds, so that nameless callers cannot push the peers out.
const KEPT: u32 = 100;

/// The last time that one peer was refused with one status.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefusedPeer {
    pub at: Time,
    pub peer: Principal,
    pub reason: String,
    /// The rule that would admit it, if the access policy refused it and does not deny it.
    pub admitted_by: Option<Rule>,
}

/// The same for a caller that WhoIs did not identify.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unidentified {
    pub at: Time,
    pub ip: IpAddr,
    pub reason: String,
}

impl Db<'_> {
    /// Newest first.
    pub fn refusals(&self) -> Result<Vec<RefusedPeer>> {
        self.all_readable(NEWEST, ["node:%"], |row| row.json(0))
    }

    /// Newest first.
    pub fn unidentified_callers(&self) -> Result<Vec<Unidentified>> {
        self.all_readable(NEWEST, ["ip:%"], |row| row.json(0))
    }
}

const NEWEST: &str = "SELECT json FROM refusals WHERE node LIKE ?1 ORDER BY at DESC";

impl Tx<'_> {
    pub fn note_refusal(&mut self, refusal: &RefusedPeer, status: u16) -> Result<()> {
        self.keep_refusal(
            "node:%",
            &format!("{} {status}", refusal.peer.id.stable_name()),
            refusal.at,
            refusal,
        )
    }

    pub fn note_unidentified(&mut self, refusal: &Unidentified, status: u16) -> Result<()> {
        self.keep_refusal("ip:%", &format!("ip:{} {status}", refusal.ip), refusal.at, refusal)
    }

    fn keep_refusal(&mut self, kind: &str, key: &str, at: Time, refusal: &impl Serialize) -> Result<()> {
        self.run("INSERT OR REPLACE INTO refusals VALUES (?1, ?2, ?3)", (key, at.millis(), Json(refusal)))?;
        let trim = "DELETE FROM refusals WHERE node IN
            (SELECT node FROM refusals WHERE node LIKE ?1 ORDER BY at DESC LIMIT -1 OFFSET ?2)";
        self.run(trim, (kind, KEPT)).map(drop)
    }
}
