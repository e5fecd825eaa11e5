//! Which session an agent is. It is only shown, and decides nothing.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tailpost_config::{AgentName, Time};
use tailpost_mailbox::store::Meta;
use tailpost_mailbox::{Db, Result};

use super::send::require_agent;
use crate::App;

pub struct Session {
    pub runtime: String,
    pub id: String,
    pub name: Option<String>,
}

pub(crate) fn bound(db: &Db<'_>) -> Result<BTreeMap<AgentName, Value>> {
    Ok(db.meta(Meta::Sessions)?.unwrap_or_default())
}

impl App {
    /// Gives the session as `/info` shows it, which is in the shape that Yobiru reads.
    pub async fn bind_session(&self, agent: AgentName, session: Session) -> Result<Value> {
        require_agent(&self.config(), &agent)?;
        let shown = json!({
            "runtime": session.runtime, "id": session.id, "id_source": "configured", "display_name": session.name,
            "confirmed_title": null, "confirmed_at": Time::now(), "native_name": null, "native_name_status": "not_supported",
            "native_name_checked_at": null, "native_name_cached": false, "native_name_stale": false, "activity": "unknown",
        });
        self.write(move |tx| {
            let mut all = bound(tx)?;
            all.insert(agent.clone(), shown.clone());
            tx.set_meta(Meta::Sessions, &all).map(|()| shown.clone())
        })
        .await
    }
}
