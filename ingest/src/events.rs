//! Stored events: looking at them, and routing one again.

use serde::Serialize;
use serde_json::value::RawValue;
use tailpost_node::LocalNode;
use tailpost_node::api::page::{Cursor, Page};
use tailpost_protocol::event::EventState;
use tailpost_protocol::{Code, Result};
use tailpost_store::Mailbox;
use tailpost_store::ingest::Stored;

use crate::switchboard::{self, Switchboard};

#[derive(Serialize)]
pub struct EventDetail {
    #[serde(flatten)]
    pub stored: Stored,
    pub payload: Option<Box<RawValue>>,
}

/// Newest first. `limit` is for the whole listing.
pub fn events(
    mailbox: &Mailbox,
    state: Option<EventState>,
    limit: Option<u32>,
    cursor: Option<Cursor>,
) -> Result<Page<Stored>> {
    cursor.unwrap_or(Cursor::start(i64::MAX, limit)).read(|before, _| {
        let events = mailbox.read(|db| db.event_page(state, before))?;
        Ok(events.into_iter().map(|event| (event.seq, event)).collect())
    })
}

pub fn event(mailbox: &Mailbox, id: &str) -> Result<EventDetail> {
    let stored = mailbox.read(|db| db.find_event(id))?;
    let payload = mailbox
        .read(|db| db.event_payload(stored.seq))
        .ok()
        .and_then(|json| RawValue::from_string(json).ok());
    Ok(EventDetail { stored, payload })
}

/// Routes an event by today's rules, whoever wrote it. One that has made messages needs `again`.
pub async fn replay(here: &LocalNode, id: &str, again: bool) -> Result<Stored> {
    let stored = here.read(|db| db.find_event(id))?;
    if !stored.routing.messages.is_empty() && !again {
        return Err(Code::WrongState
            .because(format!("{} has been routed already", stored.id))
            .hint("--again makes its messages a second time"));
    }
    let payload = here.read(|db| db.event_payload(stored.seq))?;
    let mut board = Switchboard::new(here);
    let trace = board.trace([(&stored.event, payload.as_str())]).await?.remove(0);
    if let Some((_, error)) =
        switchboard::store_decided(here, vec![board.decide(stored, payload, trace, true).await?]).await?.pop()
    {
        return Err(error);
    }
    here.read(|db| db.find_event(id))
}
