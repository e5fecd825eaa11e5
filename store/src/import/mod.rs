//! Yobiru's records and ledger, stored as ours. Nothing that is imported wakes anyone.

mod ledger;
mod request;

use std::net::IpAddr;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;
use tailpost_config::wake::{AgentStatus, Decision, HeldBack, PeerCap, Recipient};
use tailpost_config::{AgentName, Config, NodeId, Principal, Time, WakeLevel};
use tailpost_protocol::deadline::Due;
use tailpost_protocol::envelope::Attached;
use tailpost_protocol::outbox::Target;
use tailpost_protocol::work::State;
use tailpost_protocol::{Code, Envelope, MessageId, Origin, Result, Sender};

use crate::Tx;
use crate::inbox::Message;
use crate::intake::Arrival;

pub use ledger::{Ledger, OldRequest};
pub use request::ImportedRequest;

/// An `inbox/ID.json`. Old ones lack the keys that are optional here.
#[derive(Deserialize)]
pub struct OldRecord {
    envelope: Box<RawValue>,
    pub received: OldReceived,
    wake_delivery: Option<OldWake>,
    pub acked_at: Option<Time>,
}

#[derive(Deserialize)]
pub struct OldReceived {
    pub at: Time,
    node: Option<String>,
    agent: Option<AgentName>,
    agent_status: Option<AgentStatus>,
    pub peer: OldPeer,
    pub wake: Option<Decision>,
}

#[derive(Deserialize)]
pub struct OldPeer {
    pub ip: IpAddr,
    pub node: String,
    #[serde(default)]
    pub tags: Vec<String>,
    pub user: Option<String>,
    pub stable_id: Option<NodeId>,
    pub dns_name: Option<String>,
}

#[derive(Deserialize)]
struct OldWake {
    adapter: String,
    ok: bool,
    attempts: u32,
    at: Time,
    error: Option<String>,
}

impl OldRecord {
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json)
            .map_err(|error| Code::BadEnvelope.because(format!("it is not an inbox record: {error}")))
    }

    pub fn receiver(&self) -> String {
        let to =
            || Envelope::parse(self.envelope.get().as_bytes()).map_or_default(|(envelope, _)| envelope.to);
        self.received.node.clone().unwrap_or_else(to)
    }
}

/// What an import has done with one thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Change {
    #[default]
    Nothing,
    Added,
    /// It was here, and has changed under Yobiru since.
    Updated,
}

impl Change {
    fn of(is_new: bool, differs: bool) -> Self {
        match (is_new, differs) {
            (true, _) => Self::Added,
            (false, true) => Self::Updated,
            (false, false) => Self::Nothing,
        }
    }
}

/// Yobiru records this only in words.
fn held_back_for(reason: &str) -> Option<HeldBack> {
    if reason == "quiet hours" {
        Some(HeldBack::QuietHours)
    } else {
        reason.starts_with("rate limit").then_some(HeldBack::RateLimit)
    }
}

fn arrival(config: &Config, peer: Principal, receiver: String, json: &str, at: Time) -> Result<Arrival> {
    let (envelope, json) = Envelope::parse(json.as_bytes())?;
    let origin = Arc::new(Origin::new(Sender::Peer(peer), receiver, String::new()));
    Ok(Arrival::judged(config, &origin, PeerCap::UNCAPPED, envelope, json, at))
}

impl Tx<'_> {
    /// An ack that is newer than the last import is left to [`Self::import_ack`].
    pub fn import_message(
        &mut self,
        config: &Config,
        record: &OldRecord,
        peer: Principal,
    ) -> Result<(Message, Change)> {
        let received = &record.received;
        let mut arrival = arrival(config, peer, record.receiver(), record.envelope.get(), received.at)?;
        if let Some(known) = self.message(arrival.id())? {
            let is_same = known.state == State::Pruned
                || tailpost_protocol::envelope::same_value(known.json.get(), &arrival.json);
            if !is_same {
                return Err(crate::intake::conflict());
            }
            let has_woken = known.state != State::Pruned && self.import_wake(&known, record)?;
            return Ok((known, Change::of(false, has_woken)));
        }
        if let Some(status) = received.agent_status {
            arrival.to = Recipient { agent: received.agent.clone(), status };
        }
        let mut wake = received.wake.clone().unwrap_or(Decision::as_requested(WakeLevel::Batch));
        wake.held_back = held_back_for(&wake.reason);
        let state = if wake.effective == WakeLevel::None { State::Archived } else { State::Ready };
        let seq = self.insert(&arrival, state, &wake, received.at)?.ok_or_else(crate::intake::conflict)?;
        if let Some(acked_at) = record.acked_at {
            self.move_to(&self.message_at(seq)?, State::Done, acked_at)?;
            self.run("UPDATE downloads SET due_at = ?2 WHERE seq = ?1", (seq, Due::Never))?;
        }
        let message = self.message_at(seq)?;
        message.require_whole()?;
        self.import_wake(&message, record)?;
        Ok((message, Change::Added))
    }

    /// Keeps the later of Yobiru's wake and a failed one here. Gives whether that changed anything.
    fn import_wake(&mut self, message: &Message, record: &OldRecord) -> Result<bool> {
        let Some(old) = &record.wake_delivery else { return Ok(false) };
        let (state, error) = if old.ok {
            ("delivered", None)
        } else {
            ("failed", Some(old.error.as_deref().unwrap_or("it failed under Yobiru")))
        };
        let sql = "INSERT INTO wakes (seq, agent, state, adapter, attempts, tries_left, due_at, at, error)
            VALUES (?1, ?2, ?3, ?4, ?5, 0, ?8, ?6, ?7)
            ON CONFLICT (seq) DO UPDATE SET state = ?3, adapter = ?4, attempts = ?5, at = ?6, error = ?7
            WHERE state = 'failed' AND (at < ?6 OR (at = ?6 AND ?3 = 'delivered'))";
        let agent = message.to.agent.as_ref().map_or("", AgentName::as_str);
        Ok(self.run(
            sql,
            (message.seq, agent, state, &old.adapter, old.attempts, old.at.millis(), error, Due::Now),
        )? > 0)
    }

    /// Ends a message that was dealt with under Yobiru. Gives whether it was still open here.
    pub fn import_ack(&mut self, config: &Config, message: &Message, at: Time) -> Result<bool> {
        match message.state {
            State::Done | State::Pruned => Ok(false),
            State::Claimed => Err(Code::WrongState.because("Yobiru has finished it, but it is claimed here")),
            _ => self.ack(config, message, None, at),
        }
    }

    pub fn import_offer(
        &mut self,
        id: &MessageId,
        target: &Target,
        files: &Attached,
        expires: Option<Time>,
    ) -> Result<()> {
        self.offer(id, target, files, expires.is_none())?;
        self.run("UPDATE offers SET expires_at = ?2 WHERE id = ?1", (id, expires.map(Time::millis))).map(drop)
    }
}
