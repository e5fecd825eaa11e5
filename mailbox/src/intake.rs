//! The one way in: admit, deduplicate, decide the wake, store.

use std::borrow::Cow;
use std::sync::Arc;

use rusqlite::params;
use serde::{Deserialize, Serialize};
use tailpost_config::wake::{Decision, PeerCap, Recipient};
use tailpost_config::{AgentName, Config, Time, WakeLevel, access};

use crate::envelope::same_value;
use crate::inbox::State;
use crate::{Code, Envelope, Error, MessageId, Origin, Result, Tx};

/// A message that has passed every check that needs no store.
pub struct Arrival {
    pub(crate) origin: Arc<Origin>,
    pub(crate) envelope: Envelope,
    pub(crate) json: String,
    pub(crate) to: Recipient,
    wake: Decision,
    rule: Option<String>,
}

/// What a sender is told about waking.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WakeReport {
    pub effective: WakeLevel,
    pub reason: Cow<'static, str>,
    /// The level is `now`, but the agent has nothing to wake it with.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_adapter: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Accepted {
    pub id: MessageId,
    pub duplicate: bool,
    pub wake: WakeReport,
}

pub fn too_large(config: &Config) -> Error {
    Code::TooLarge.because(format!("message too large (max {} bytes)", config.max_msg_bytes))
}

impl Arrival {
    /// Checks an envelope against who really sent it. `cap` is [`PeerCap::of`] that sender.
    pub fn new(
        config: &Config,
        origin: &Arc<Origin>,
        cap: PeerCap<'_>,
        bytes: &[u8],
        now: Time,
    ) -> Result<Self> {
        if bytes.len() > config.max_msg_bytes {
            return Err(too_large(config));
        }
        let (envelope, json) = Envelope::parse(bytes)?;
        if !origin.is_sender(&envelope.from) {
            let name = origin.sender.name();
            return Err(Code::WrongSender.because(format!("'from' does not match tailscale identity {name}")));
        }
        if !origin.is_receiver(&envelope.to) {
            return Err(Code::Misdirected.because(format!("misdirected: I am {}", origin.receiver)));
        }
        let to = Recipient::find(config, envelope.agent_name());
        if let Some(peer) = origin.sender.peer() {
            access::accept(config, peer, to.agent.as_ref()).map_err(|refused| {
                Code::Forbidden.because(refused.explain(peer)).details(serde_json::json!({"agent": to.agent}))
            })?;
        }
        let wake = Decision::new(config, cap, &to, envelope.wake.unwrap_or_default(), now);
        Ok(Self { origin: origin.clone(), envelope, json, to, wake, rule: cap.rule.map(ToString::to_string) })
    }

    /// A message from this machine, which has no peer cap.
    pub fn local(config: &Config, envelope: &Envelope, now: Time) -> Result<Self> {
        Self::new(config, &Arc::new(Origin::local()), PeerCap::UNCAPPED, envelope.to_json().as_bytes(), now)
    }

    pub(crate) fn agent(&self) -> &str {
        self.to.agent.as_ref().map_or("", AgentName::as_str)
    }

    /// Whose wakes the rate limit counts together. A peer cannot earn more by changing `from_agent`.
    fn rate_key(&self) -> Cow<'_, str> {
        match (self.origin.sender.peer(), &self.envelope.from_agent) {
            (None, Some(agent)) => format!("{}/{agent}", self.origin.key).into(),
            _ => self.origin.key.as_str().into(),
        }
    }
}

impl Tx<'_> {
    /// Stores a message, with the duty to wake its agent.
    pub fn accept(&mut self, config: &Config, arrival: &Arrival, now: Time) -> Result<Accepted> {
        if let Err(no_room) = self.check_room(config, arrival) {
            return self.repeat_of(arrival)?.ok_or(no_room);
        }
        let mut wake = arrival.wake.clone();
        let agent = arrival.to.agent.as_ref();
        if wake.effective == WakeLevel::Now {
            let per_hour = config.wake_rate_for(agent);
            if self
                .next_wake_allowed(&arrival.rate_key(), arrival.agent(), per_hour)?
                .is_none_or(|at| at > now)
            {
                wake.rate_limit(per_hour);
            }
        }
        let state = if wake.effective == WakeLevel::None { State::Archived } else { State::Ready };
        let Some(seq) = self.insert(arrival, state, &wake, now)? else {
            return self.repeat_of(arrival)?.ok_or_else(conflict);
        };
        let adapter = config.adapter_for(agent);
        if wake.effective == WakeLevel::Now {
            self.grant_wake(&arrival.rate_key(), arrival.agent(), now)?;
            if let Some(adapter) = adapter {
                self.owe_wake(seq, arrival.agent(), adapter, config.wake_attempts.get(), now)?;
            }
        }
        let no_adapter = wake.effective == WakeLevel::Now && adapter.is_none();
        let wake = WakeReport { effective: wake.effective, reason: wake.reason, no_adapter };
        Ok(Accepted { id: arrival.envelope.id.clone(), duplicate: false, wake })
    }

    /// Takes messages in order, and stops at the first that its sender should try again later.
    pub fn accept_all(
        &mut self,
        config: &Config,
        arrivals: &[Result<Arrival>],
        now: Time,
    ) -> Result<Vec<Result<Accepted>>> {
        let mut results: Vec<Result<Accepted>> = Vec::with_capacity(arrivals.len());
        for arrival in arrivals {
            let before = self.changes();
            let result = match (results.last(), arrival) {
                (Some(Err(stop)), _) if matches!(stop.code, Code::OverQuota | Code::DiskFull) => {
                    Err(stop.clone())
                }
                (_, Err(refusal)) => Err(refusal.clone()),
                (_, Ok(arrival)) => self.accept(config, arrival, now),
            };
            match result {
                Err(error) if self.is_spoiled(&error, before) => return Err(error),
                result => results.push(result),
            }
        }
        Ok(results)
    }

    fn check_room(&mut self, config: &Config, arrival: &Arrival) -> Result<()> {
        let size = arrival.json.len() as u64;
        if self.backlog(&arrival.origin.key)? + size > config.max_pending_bytes {
            let limit = config.max_pending_bytes;
            return Err(Code::OverQuota
                .because(format!("too much of this sender's mail is pending (max_pending_bytes is {limit})"))
                .hint("the receiver must ack some of it"));
        }
        self.check_space(size, config.min_free_bytes)
    }

    /// Gives the new row, or `None` if the id is taken.
    pub(crate) fn insert(
        &mut self,
        arrival: &Arrival,
        state: State,
        wake: &Decision,
        now: Time,
    ) -> Result<Option<i64>> {
        let origin = self.origin_row(&arrival.origin)?;
        let lane = self.lane_row(arrival.to.agent.as_ref(), state, wake.effective)?;
        let inserted = self.run(
            "INSERT OR IGNORE INTO messages VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, NULL, ?8)",
            params![
                arrival.envelope.id,
                lane,
                Some(&*wake.reason).filter(|reason| *reason != Decision::AS_REQUESTED),
                arrival.rule,
                <&str>::from(arrival.to.status),
                origin,
                now.millis(),
                arrival.json,
            ],
        )?;
        if inserted == 0 {
            return Ok(None);
        }
        let seq = self.last_row();
        self.count(&arrival.origin.key, lane, arrival.json.len(), 1)?;
        Ok(Some(seq))
    }

    /// The first acceptance, if this is a repeat; an error, if the id is taken by something else.
    pub(crate) fn repeat_of(&self, arrival: &Arrival) -> Result<Option<Accepted>> {
        let Some(first) = self.message(&arrival.envelope.id)? else { return Ok(None) };
        if first.sender.key() != arrival.origin.key || !same_value(first.json.get(), &arrival.json) {
            return Err(conflict());
        }
        Ok(Some(Accepted { wake: first.wake_report(), id: first.envelope.id, duplicate: true }))
    }
}

fn conflict() -> Error {
    Code::Conflict.because("message ID conflicts with existing message")
}
