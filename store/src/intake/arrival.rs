//! The checks and the wake decision that need no store.

use std::sync::Arc;

use tailpost_config::wake::{AgentStatus, Decision, PeerCap, Recipient};
use tailpost_config::{AgentName, Config, Time, WakeLevel, access};
use tailpost_protocol::envelope::too_large;
use tailpost_protocol::wake::{WakeReport, nearest_agent};
use tailpost_protocol::{Code, Envelope, Error, MessageId, Origin, Result};

/// How a message came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Door {
    /// Its sender brought it.
    Sent,
    /// A response that we went and asked for.
    Polled,
    /// tailpost made it, as part of a change that must not fail for lack of room.
    Own,
}

/// A message that has passed every check that needs no store.
pub struct Arrival {
    pub(crate) origin: Arc<Origin>,
    pub(crate) envelope: Envelope,
    pub(crate) json: String,
    pub(crate) to: Recipient,
    /// If its agent does not exist, the one that was likely meant.
    pub(crate) nearest_agent: Option<AgentName>,
    pub(super) wake: Decision,
    pub(super) rule: Option<String>,
    pub(crate) door: Door,
    /// The port of the sender's own daemon, if it said.
    pub reply_port: Option<u16>,
    /// Its sender says that it has never sent it before.
    pub is_first_try: bool,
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
        // A response is checked against its request instead.
        if envelope.response.is_none() {
            if !origin.is_sender(&envelope.from) || (envelope.is_pull() && envelope.from != origin.wire_key) {
                return Err(wrong_sender(origin));
            }
            if !origin.is_receiver(&envelope.to) {
                return Err(Code::Misdirected.because(format!("misdirected: I am {}", origin.receiver)));
            }
        }
        let arrival = Self::judged(config, origin, cap, envelope, json, now);
        if let Some(peer) = origin.sender.peer().filter(|_| arrival.envelope.response.is_none()) {
            let agent = arrival.to.agent.as_ref();
            access::accept(config, peer, agent)
                .map_err(|refused| Code::Forbidden.because(refused.explain(peer)).refused_by(refused))?;
        }
        Ok(arrival)
    }

    /// A message from this machine, which has no peer cap.
    pub fn local(config: &Config, envelope: &Envelope, now: Time) -> Result<Self> {
        Self::new(config, &Arc::new(Origin::local()), PeerCap::UNCAPPED, envelope.to_json().as_bytes(), now)
    }

    /// A response that a poll of `origin` brought.
    pub fn polled(origin: Origin, json: &str, config: &Config, now: Time) -> Result<Self> {
        let (envelope, json) = Envelope::parse(json.as_bytes())?;
        if envelope.response.is_none() {
            return Err(Code::BadEnvelope.because("the peer's latest response is not a response"));
        }
        Ok(Self {
            door: Door::Polled,
            ..Self::judged(config, &Arc::new(origin), PeerCap::UNCAPPED, envelope, json, now)
        })
    }

    /// A notice or a local response, which tailpost itself has made.
    pub(crate) fn own(config: &Config, envelope: &Envelope, now: Time) -> Self {
        let origin = Arc::new(Origin::local());
        Self {
            door: Door::Own,
            ..Self::judged(config, &origin, PeerCap::UNCAPPED, envelope.clone(), envelope.to_json(), now)
        }
    }

    pub(crate) fn judged(
        config: &Config,
        origin: &Arc<Origin>,
        cap: PeerCap<'_>,
        envelope: Envelope,
        json: String,
        now: Time,
    ) -> Self {
        let to = Recipient::find(config, envelope.agent_name());
        let mut wake = Decision::new(config, cap, &to, envelope.wake.unwrap_or_default(), now);
        if envelope.request.is_some() && !config.agent(to.agent.as_ref()).allow_replies {
            wake.lower(WakeLevel::Batch, || "the agent does not answer requests".into());
        }
        let unknown = to.agent.as_ref().filter(|_| to.status == AgentStatus::Unknown);
        Self {
            nearest_agent: unknown.and_then(|name| nearest_agent(name, config.agent_names())),
            origin: origin.clone(),
            envelope,
            json,
            to,
            wake,
            rule: cap.rule.map(ToString::to_string),
            door: Door::Sent,
            reply_port: None,
            is_first_try: false,
        }
    }

    pub fn id(&self) -> &MessageId {
        &self.envelope.id
    }

    pub(crate) fn agent(&self) -> &str {
        self.to.agent.as_ref().map_or("", AgentName::as_str)
    }

    /// Adds to a report what the sender must know of its agent.
    pub(super) fn report(&self, wake: WakeReport) -> WakeReport {
        match self.to.agent.as_ref().filter(|_| self.to.status == AgentStatus::Unknown) {
            Some(agent) => wake.for_unknown(agent, self.nearest_agent.clone()),
            None => wake,
        }
    }
}

pub(crate) fn wrong_sender(origin: &Origin) -> Error {
    Code::WrongSender.because(format!("'from' does not match tailscale identity {}", origin.sender.name()))
}
