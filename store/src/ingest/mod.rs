//! Events from outside: stored before they are answered, and routed exactly once.

mod chat;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tailpost_config::wake::PeerCap;
use tailpost_config::{Config, Time};
use tailpost_protocol::event::{Event, EventState};
use tailpost_protocol::outbox::{Route, Target};
use tailpost_protocol::{Cause, Code, Envelope, Error, LOCALHOST, MessageId, Origin, Result, Sender};

use crate::account::signed;
use crate::aside::Kind;
use crate::db::{Json, PAGE_BYTES, PAGE_ROWS, Row};
use crate::intake::{Arrival, Door};
use crate::outbox::Letter;
use crate::{Db, Tx, history};

/// How many of the latest events say who is known.
const RECENT: u32 = 2000;

/// What routing made of an event.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Routing {
    /// The rule that matched or failed.
    pub route: Option<String>,
    pub reason: Option<String>,
    pub messages: Vec<MessageId>,
    /// A person has replayed it, which vouches for it.
    pub released: bool,
    /// It is quarantined only because the store has been restored.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub restored: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Stored {
    #[serde(skip)]
    pub seq: i64,
    pub id: MessageId,
    pub received_at: Time,
    pub state: EventState,
    #[serde(flatten)]
    pub routing: Routing,
    #[serde(flatten)]
    pub event: Event,
}

/// What is to become of one event.
pub struct Fate {
    /// The event, as it was when this was decided.
    pub stored: Stored,
    pub state: EventState,
    pub routing: Routing,
    pub letters: Vec<(Route, Letter)>,
}

/// A row, and its event and payload, unless they cannot be read.
pub type NewEvent = (i64, Result<(Stored, String)>);

const SELECT: &str = "SELECT seq, id, received_at, state, routing, event FROM events";

fn read(row: &Row<'_>) -> Result<Stored> {
    Ok(Stored {
        seq: row.get(0)?,
        id: row.parse(1)?,
        received_at: row.time(2)?,
        state: row.parse(3)?,
        routing: row.json(4)?,
        event: row.json(5)?,
    })
}

impl Db<'_> {
    pub fn find_event(&self, typed: &str) -> Result<Stored> {
        let id = self.complete_id("events", typed)?;
        let found = self.one(&format!("{SELECT} WHERE id = ?1"), [id], |row| read(&row))?;
        found.ok_or_else(|| {
            Code::NotFound
                .because(format!("no event has the id '{typed}'"))
                .owner_hint("see `tailpost events`")
        })
    }

    pub(crate) fn event_at(&self, seq: i64) -> Result<Stored> {
        self.one(&format!("{SELECT} WHERE seq = ?1"), [seq], |row| read(&row))?
            .ok_or_else(|| Cause::Row.because("the event is missing from the store"))
    }

    /// The provider's own JSON.
    pub fn event_payload(&self, seq: i64) -> Result<String> {
        let payload =
            self.one("SELECT payload FROM event_payloads WHERE seq = ?1", [seq], |row| row.get(0))?;
        payload.ok_or_else(|| Code::NotFound.because("the event's payload has been pruned"))
    }

    /// The logins that have acted or written in a source's latest events.
    pub fn seen_logins(&self, source: &str) -> Result<Vec<String>> {
        let sql = "WITH recent AS (SELECT source, event FROM events ORDER BY seq DESC LIMIT ?2)
            SELECT DISTINCT login.value FROM recent, json_each(iif(json_valid(event), event, '{}')) login
            WHERE source = ?1 AND login.key IN ('author', 'writer') AND login.value != ''";
        self.all_readable(sql, (source, RECENT), |row| row.get(0))
    }

    /// The next events before the cursor, newest first. An empty page is the end.
    pub fn event_page(&self, state: Option<EventState>, before: i64) -> Result<Vec<Stored>> {
        let sql = format!(
            "{SELECT} WHERE {} AND seq < ?2 ORDER BY seq DESC",
            if state.is_some() { "state = ?1" } else { "?1 IS NULL" }
        );
        let mut room = 64;
        self.readable_until(
            &sql,
            (state.map(<&str>::from), before),
            |row| read(&row),
            |_| {
                room -= 1;
                room == 0
            },
        )
    }

    /// The oldest events that wait to be routed, but for those in `resting`, with their payloads.
    pub fn new_events(&self, resting: &[i64]) -> Result<Vec<NewEvent>> {
        let sql = format!(
            "{SELECT} WHERE state = 'new' AND seq NOT IN (SELECT value FROM json_each(?1)) ORDER BY seq LIMIT {PAGE_ROWS}"
        );
        let mut bytes = 0;
        let with_payload = |row: Row<'_>| {
            let seq = row.get(0)?;
            Ok((seq, read(&row).and_then(|stored| Ok((stored, self.event_payload(seq)?)))))
        };
        self.until(&sql, [Json(resting)], with_payload, |(_, event)| {
            bytes += event.as_ref().map_or(0, |(_, payload)| payload.len());
            bytes > PAGE_BYTES
        })
    }
}

impl Tx<'_> {
    /// Stores an event, unless its source has sent that key before. Gives its id, and whether it is a repeat.
    pub fn receive_event(
        &mut self,
        config: &Config,
        key: &str,
        event: &Event,
        payload: &str,
        now: Time,
    ) -> Result<(MessageId, bool)> {
        if let Some(id) =
            self.one("SELECT id FROM events WHERE source = ?1 AND key = ?2", (&event.source, key), |row| {
                row.parse(0)
            })?
        {
            return Ok((id, true));
        }
        // A forge never tries again, so it may use half of the disk's reserve.
        self.check_space(payload.len() as u64, config.min_free_bytes / 2)?;
        let sender = Sender::Source(event.source.clone()).key();
        self.check_share(config, &sender, payload.len() as u64)?;
        self.account(&sender)?.kept += signed(payload.len());
        let id = MessageId::new(now);
        self.run(
            "INSERT INTO events VALUES (NULL, ?1, ?2, ?3, ?4, 'new', '{}', ?5)",
            (&id, &event.source, key, now.millis(), Json(event)),
        )?;
        self.run("INSERT INTO event_payloads VALUES (?1, ?2)", (self.last_row(), payload))?;
        self.effects.events = true;
        Ok((id, false))
    }

    /// Records what became of events, and makes their messages. If one of those is refused, its event fails.
    /// Gives the rows that are unchanged because of an error that may pass.
    pub fn route_events(
        &mut self,
        config: &Config,
        outcomes: &[Fate],
        now: Time,
    ) -> Result<Vec<(i64, Error)>> {
        let settle = |tx: &mut Self, it: &Fate| {
            tx.settle_event(config, &it.stored, it.state, it.routing.clone(), &it.letters, now)
        };
        let mut put_off = Vec::new();
        // Being ready to undo each one is slow, and is rarely needed.
        if self.attempt(|tx| outcomes.iter().try_for_each(|outcome| settle(tx, outcome)))?.is_ok() {
            return Ok(put_off);
        }
        for outcome @ Fate { stored, routing, .. } in outcomes {
            match self.attempt(|tx| settle(tx, outcome))? {
                Ok(()) => {}
                Err(refusal) if refusal.is_isolated() => {
                    let routing = Routing { reason: Some(refusal.to_string()), ..routing.clone() };
                    let fail = |tx: &mut Self| {
                        tx.settle_event(config, stored, EventState::Failed, routing, &[], now)
                    };
                    self.advance((Kind::Event, stored.seq), now, fail)?;
                }
                Err(error) => put_off.push((stored.seq, error)),
            }
        }
        Ok(put_off)
    }

    /// Nothing happens if another has just settled it.
    fn settle_event(
        &mut self,
        config: &Config,
        before: &Stored,
        state: EventState,
        mut routing: Routing,
        letters: &[(Route, Letter)],
        now: Time,
    ) -> Result<()> {
        let sql = "SELECT state, routing FROM events WHERE seq = ?1";
        let current =
            self.one(sql, [before.seq], |row| Ok((row.parse(0)?, row.json::<Routing>(1)?.messages)))?;
        routing.messages.clone_from(&before.routing.messages);
        if current.is_none_or(|(state, messages)| before.state != state || messages != routing.messages) {
            return Ok(());
        }
        let event = &before.event;
        for (route, letter) in letters.iter().cloned() {
            let id = routing.messages.push_mut(letter.envelope.id.clone()).clone();
            if route == Route::LOCAL {
                self.accept_from_source(config, &event.source, letter, now)?;
            } else {
                self.post(config, &route, letter, now)?;
            }
            let rule = routing.route.as_deref().unwrap_or_default();
            self.note(
                &id,
                history::Occurrence::Route,
                &format!("\"{rule}\" matched the event {} from source:{}", before.id, event.source),
                now,
            )?;
        }
        self.run(
            "UPDATE events SET state = ?2, routing = ?3 WHERE seq = ?1",
            (before.seq, <&str>::from(state), Json(routing)),
        )
        .map(drop)
    }

    /// The routing rule has set the level, so there is no peer cap.
    fn accept_from_source(&mut self, config: &Config, source: &str, letter: Letter, now: Time) -> Result<()> {
        let origin = Arc::new(Origin::new(Sender::Source(source.into()), LOCALHOST.into(), LOCALHOST.into()));
        let envelope = Envelope {
            from: origin.key.clone(),
            fetch: letter.files.as_ref().map(tailpost_protocol::envelope::Attached::offered),
            ..letter.envelope
        };
        if let Some(files) = &letter.files {
            self.offer(&envelope.id, &Target::Local, files, false)?;
        }
        let json = envelope.to_json();
        tailpost_protocol::envelope::check_shape(&json)?;
        let mut arrival = Arrival::judged(config, &origin, PeerCap::UNCAPPED, envelope, json, now);
        arrival.door = Door::Own;
        self.accept(config, &arrival, now).map(drop)
    }
}
