//! The one way in: admit, deduplicate, decide the wake, store.

mod arrival;

pub use arrival::Arrival;
pub(crate) use arrival::{Door, wrong_sender};

use tailpost_config::wake::Decision;
use tailpost_config::{Config, Time, WakeLevel};
use tailpost_protocol::envelope::same_value;
use tailpost_protocol::prune::fingerprint;
use tailpost_protocol::wake::{WakeReport, rate_key};
use tailpost_protocol::work::{Authority, State};
use tailpost_protocol::{Code, Envelope, Error, MessageId, Result};

use crate::Tx;
use crate::account::{Charge, file_cost, signed};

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
            self.finish(config, &self.message_at(seq)?, &Authority::Token(None), &refusal, now)?;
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
        tailpost_protocol::envelope::check_total(config, arrival.envelope.file_bytes())?;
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
        let tray = self.tray_row(arrival.to.agent.as_ref(), state, wake.effective)?;
        let inserted = self.run(
            "INSERT OR IGNORE INTO messages
                 (id, lane, wake_reason, wake_rule, agent_status, origin, received_at, envelope, reply_port, held_back)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)",
            (
                &arrival.envelope.id,
                tray,
                Some(&*wake.reason).filter(|reason| *reason != Decision::AS_REQUESTED),
                &arrival.rule,
                <&str>::from(arrival.to.status),
                origin,
                now.millis(),
                &arrival.json, arrival.reply_port, wake.held_back.map(<&str>::from),
            ),
        )?;
        if inserted == 0 {
            return Ok(None);
        }
        let seq = self.last_row();
        self.count(tray, 1);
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
            State::Pruned => first.envelope.text() == fingerprint(&arrival.json),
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
            (Some(Err(stop)), _)
                if stop.is_own_fault() || matches!(stop.code, Code::OverQuota | Code::DiskFull) =>
            {
                Err(stop.clone())
            }
            (_, Err(refusal)) => Err(refusal.clone()),
            (_, Ok(arrival)) => take(arrival)?,
        };
        results.push(result);
    }
    Ok(results)
}

pub(crate) fn conflict() -> Error {
    Code::Conflict.because("message ID conflicts with existing message")
}
