//! Which session an agent is. It is only shown, and decides nothing.

use serde_json::{Value, json};
use tailpost_config::{AgentName, Time};
use tailpost_protocol::Result;
use tailpost_store::Mailbox;
use tailpost_store::db::Meta;

use crate::agents::{bound_sessions, require_agent};

pub struct Session {
    pub runtime: String,
    pub id: String,
    pub name: Option<String>,
}

impl Session {
    /// In the shape that Yobiru reads.
    pub fn shown(&self) -> Value {
        json!({
            "runtime": self.runtime, "id": self.id, "id_source": "configured", "display_name": self.name,
            "confirmed_title": null, "confirmed_at": null, "native_name": null, "native_name_status": "not_supported",
            "native_name_checked_at": null, "native_name_cached": false, "native_name_stale": false, "activity": "unknown",
        })
    }
}

/// Gives the session as `/info` shows it.
pub async fn bind_session(mailbox: &Mailbox, agent: AgentName, session: Session) -> Result<Value> {
    require_agent(&mailbox.config(), &agent)?;
    let mut shown = session.shown();
    shown["confirmed_at"] = json!(Time::now());
    mailbox
        .write(move |tx| {
            let mut all = bound_sessions(tx)?;
            all.insert(agent.clone(), shown.clone());
            tx.set_meta(Meta::Sessions, &all).map(|()| shown.clone())
        })
        .await
}
