//! The one way in: admit, deduplicate, decide the wake, store.

use std::sync::Arc;

use rusqlite::params;

use tailpost_config::wake::{AgentStatus, Decision, PeerCap, Recipient};
use tailpost_config::{AgentName, Config, Time, WakeLevel, access};

use crate::account::{Charge, file_cost, signed};
use crate::envelope::same_value;
use crate::inbox::State;
pub use crate::wakes::WakeReport;
use crate::wakes::{nearest_agent, rate_key};
use crate::{Code, Envelope, Error, MessageId, Origin, Result, Tx};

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
    wake: Decision,
    rule: Option<String>,
    pub(crate) door: Door,
    /// The port of the sender's own daemon, if it said.
    pub reply_port: Option<u16>,
    /// Its sender says that it has never sent it before.
    pub is_first_try: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Accepted {
    pub id: MessageId,
    pub duplicate: bool,
    /// `None` for a response.
    pub wake: Option<WakeReport>,
}

impl Accepted {
    pub(crate) fn quiet(id: MessageId) -> Self {
        Self { id, duplicate: false, wake: None }
    }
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
            access::accept(config, peer, agent).map_err(|refused| {
                Code::Forbidden.because(refused.explain(peer)).details(serde_json::json!({"agent": agent}))
            })?;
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
    fn report(&self, wake: WakeReport) -> WakeReport {
        match self.to.agent.as_ref().filter(|_| self.to.status == AgentStatus::Unknown) {
            Some(agent) => wake.for_unknown(agent, self.nearest_agent.clone()),
            None => wake,
        }
    }
}

impl Tx<'_> {
    /// Stores a message, with the duty to wake its agent.
    pub fn accept(&mut self, config: &Config, arrival: &Arrival, now: Time) -> Result<Accepted> {
        if let Some(answering) = arrival.envelope.response {
            return self.accept_response(config, arrival, answering, now);
        }
        if let Err(refusal) = self.check_room(config, arrival, now) {
            return self.repeat_of(arrival)?.ok_or(refusal);
        }
        let mut wake = arrival.wake.clone();
        let (agent, deadline) = (arrival.to.agent.as_ref(), arrival.deadline(now));
        let mut is_claimable = deadline.is_none_or(|deadline| now < deadline);
        if !is_claimable {
            wake.lower(WakeLevel::Batch, || "the request is overdue".into());
        }
        if wake.effective == WakeLevel::Now {
            let per_hour = config.wake_rate_for(arrival.origin.sender.source(), agent);
            if self
                .next_wake_allowed(
                    &rate_key(&arrival.origin.sender, &arrival.envelope),
                    arrival.agent(),
                    per_hour,
                )?
                .is_none_or(|at| at > now)
            {
                wake.rate_limit(per_hour);
            }
        }
        let state = if wake.effective == WakeLevel::None { State::Archived } else { State::Ready };
        let Some(seq) = self.insert(arrival, state, &wake, now)? else {
            return self.repeat_of(arrival)?.ok_or_else(conflict);
        };
        let adapter = config.adapter_for_kind(agent, arrival.envelope.kind());
        if wake.effective == WakeLevel::Now {
            self.grant_wake(&rate_key(&arrival.origin.sender, &arrival.envelope), arrival.agent(), now)?;
            if let Some(adapter) = adapter {
                self.owe_wake(seq, arrival.agent(), adapter, config.wake_attempts.get(), now)?;
            }
        }
        if let Some(adapter) = adapter.filter(|_| config.wake_policy.catch_up && wake.was_held_back()) {
            self.owe_wake(seq, arrival.agent(), adapter, config.wake_attempts.get(), now)?;
            self.defer_wake(config, &self.message_at(seq)?, now)?;
        }
        let may_be_repeat = !arrival.is_first_try
            && arrival.origin.sender.peer().is_some()
            && self.may_have_had(arrival.envelope.ts)?;
        if may_be_repeat {
            is_claimable = false;
            self.hold_arrival(seq, now)?;
            wake.lower(WakeLevel::Batch, || {
                "the receiver's store was restored, so this is held as a possible repeat".into()
            });
        }
        if arrival.envelope.is_pull() {
            self.unstage(arrival.id())?;
        }
        if let Some(deadline) = deadline
            && let Some(refusal) = self.open_incoming(config, arrival, deadline, may_be_repeat, now)?
        {
            is_claimable = false;
            self.leave_unheeded(seq)?;
            self.respond(config, &self.message_at(seq)?, None, &refusal, now)?;
        }
        let wake = WakeReport {
            no_adapter: wake.effective == WakeLevel::Now && adapter.is_none(),
            worker: is_claimable && self.worker_takes(config, arrival, wake.effective)?,

            ..wake.into()
        };
        Ok(Accepted { id: arrival.envelope.id.clone(), duplicate: false, wake: Some(arrival.report(wake)) })
    }

    /// Puts a few words of tailpost's own about the message `about` in an agent's inbox. They may wake it.
    pub(crate) fn give_notice(
        &mut self,
        config: &Config,
        agent: Option<String>,
        about: &MessageId,
        text: String,
        now: Time,
    ) -> Result<MessageId> {
        let (kind, reply_to) = (Some("notice".into()), Some(about.clone()));
        let notice = Envelope {
            kind,
            text: Some(text),
            reply_to,
            wake: Some(WakeLevel::Now),
            agent,
            ..Envelope::new(now)
        };
        self.accept(config, &Arrival::own(config, &notice, now), now).map(|accepted| accepted.id)
    }

    /// Takes messages in order, and stops at the first that its sender should try again later.
    pub fn accept_all(
        &mut self,
        config: &Config,
        arrivals: &[Result<Arrival>],
        now: Time,
    ) -> Result<Vec<Result<Accepted>>> {
        let together = |tx: &mut Self| {
            take_in_turn(arrivals, |arrival| {
                let before = tx.changes();
                match tx.accept(config, arrival, now) {
                    Err(error) if tx.is_spoiled(&error, before) => Err(error),
                    result => Ok(result),
                }
            })
        };
        if arrivals.len() == 1 {
            return together(self);
        }
        // Being ready to undo each one would slow every batch, and is rarely needed.
        self.attempt(together)?
            .or_else(|_| take_in_turn(arrivals, |arrival| self.attempt(|tx| tx.accept(config, arrival, now))))
    }

    fn check_room(&mut self, config: &Config, arrival: &Arrival, now: Time) -> Result<()> {
        if arrival.door == Door::Own {
            return Ok(());
        }
        if arrival.envelope.is_pull() {
            self.check_staged(arrival, now)?;
        }
        crate::files::check_total(config, arrival.envelope.file_bytes())?;
        let (sender, size) = (&arrival.origin.key, arrival.json.len() as u64);
        self.check_mail(config, sender, size)?;
        if arrival.origin.sender.peer().is_some() {
            self.check_share(config, sender, size)?;
            self.check_reply_port(config, sender, &arrival.envelope)?;
        }
        Ok(())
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
            "INSERT OR IGNORE INTO messages VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, NULL, ?8, ?9, NULL)",
            params![
                arrival.envelope.id,
                lane,
                Some(&*wake.reason).filter(|reason| *reason != Decision::AS_REQUESTED),
                arrival.rule,
                <&str>::from(arrival.to.status),
                origin,
                now.millis(),
                arrival.json,
                arrival.reply_port,
            ],
        )?;
        if inserted == 0 {
            return Ok(None);
        }
        let seq = self.last_row();
        self.count(lane, 1);
        // Uploads are here already. Offered files count once they are fetched.
        let envelope = &arrival.envelope;
        let files = if envelope.is_pull() {
            signed(file_cost(envelope.file_count(), envelope.file_bytes()))
        } else {
            0
        };
        let sender = &arrival.origin.key;
        self.book(&Charge { sender, bytes: signed(arrival.json.len()), files, unheeded: false }, state, 1)?;
        if envelope.file_count() > 0 {
            self.expect_files(seq, &arrival.origin.key, files)?;
        }
        Ok(Some(seq))
    }

    /// The first acceptance, if this is a repeat; an error, if the id is taken by something else.
    pub(crate) fn repeat_of(&self, arrival: &Arrival) -> Result<Option<Accepted>> {
        let Some(first) = self.message(&arrival.envelope.id)? else { return Ok(None) };
        let is_same = match first.state {
            State::Pruned => first.envelope.text() == crate::prune::fingerprint(&arrival.json),
            _ => same_value(&self.stored_text(first.seq)?, &arrival.json),
        };
        if first.charge.sender != arrival.origin.key || !is_same {
            return Err(conflict());
        }
        let wake = (first.envelope.response.is_none() && first.state != State::Pruned)
            .then(|| arrival.report(first.wake_report()));
        Ok(Some(Accepted { wake, id: first.envelope.id, duplicate: true }))
    }
}

/// Whatever follows a message that will be sent again must not overtake it.
fn take_in_turn(
    arrivals: &[Result<Arrival>],
    mut take: impl FnMut(&Arrival) -> Result<Result<Accepted>>,
) -> Result<Vec<Result<Accepted>>> {
    let mut results: Vec<Result<Accepted>> = Vec::with_capacity(arrivals.len());
    for arrival in arrivals {
        let result = match (results.last(), arrival) {
            (Some(Err(stop)), _) if matches!(stop.code, Code::OverQuota | Code::DiskFull | Code::Storage) => {
                Err(stop.clone())
            }
            (_, Err(refusal)) => Err(refusal.clone()),
            (_, Ok(arrival)) => take(arrival)?,
        };
        results.push(result);
    }
    Ok(results)
}

pub(crate) fn wrong_sender(origin: &Origin) -> Error {
    Code::WrongSender.because(format!("'from' does not match tailscale identity {}", origin.sender.name()))
}

pub(crate) fn conflict() -> Error {
    Code::Conflict.because("message ID conflicts with existing message")
}
