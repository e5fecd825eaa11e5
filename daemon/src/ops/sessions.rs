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

impl Session {
    /// In the shape that Yobiru reads.
    pub(crate) fn shown(&self) -> Value {
        json!({
            "runtime": self.runtime, "id": self.id, "id_source": "configured", "display_name": self.name,
            "confirmed_title": null, "confirmed_at": null, "native_name": null, "native_name_status": "not_supported",
            "native_name_checked_at": null, "native_name_cached": false, "native_name_stale": false, "activity": "unknown",
        })
    }
}

pub(crate) fn bound(db: &Db<'_>) -> Result<BTreeMap<AgentName, Value>> {
    Ok(db.meta(Meta::Sessions)?.unwrap_or_default())
}

impl App {
    /// Gives the session as `/info` shows it.
    pub async fn bind_session(&self, agent: AgentName, session: Session) -> Result<Value> {
        require_agent(&self.config(), &agent)?;
        let mut shown = session.shown();
        shown["confirmed_at"] = json!(Time::now());
        self.write(move |tx| {
            let mut all = bound(tx)?;
            all.insert(agent.clone(), shown.clone());
            tx.set_meta(Meta::Sessions, &all).map(|()| shown.clone())
        })
        .await
    }
}
