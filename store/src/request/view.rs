//! A request as `request status` and `GET /requests/ID` show it.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use tailpost_config::{Time, WakeLevel};
use tailpost_protocol::clock::Skew;
use tailpost_protocol::envelope::{RequestState, Transport};
use tailpost_protocol::outbox::Delivery;
use tailpost_protocol::request::{Direction, Request, ResultRefusal};
use tailpost_protocol::wake::WakeReport;
use tailpost_protocol::{Cause, Envelope, MessageId, Result};

use crate::Db;
use crate::outbox::Entry;

/// Whether the peer has taken an outgoing request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Submission {
    /// It has certainly not arrived.
    Prepared,
    Accepted,
    Rejected,
    /// It may have arrived.
    Unknown,
}

impl Entry {
    pub fn submission(&self) -> Submission {
        match self.state {
            Delivery::Delivered => Submission::Accepted,
            _ if self.maybe_delivered => Submission::Unknown,
            Delivery::Refused => Submission::Rejected,
            _ => Submission::Prepared,
        }
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct View {
    pub id: MessageId,
    pub direction: Direction,
    pub peer: String,
    pub transport: Transport,
    pub agent: Option<String>,
    pub from_agent: Option<String>,
    pub port: u16,
    /// `last_state`, or `timed_out` while it is overdue.
    pub state: RequestState,
    pub last_state: RequestState,
    pub deadline: Time,
    pub overdue: bool,
    pub outcome_known: bool,
    pub timed_out_at: Option<Time>,
    pub late: bool,
    pub seq: i64,
    pub submission: Option<Submission>,
    pub response: Option<Box<RawValue>>,
    pub received_at: Option<Time>,
    pub started_at: Option<Time>,
    pub progress_at: Option<Time>,
    pub final_at: Option<Time>,
    pub final_response_id: Option<MessageId>,
    pub start_confirmed: bool,
    pub timeout_persisted: bool,
    /// It has left the outbox without any attempt that could have arrived.
    pub never_ran: bool,
    pub wake: Option<WakeReport>,
    pub wake_requested: WakeLevel,
    /// Why it has not been delivered.
    pub error: Option<String>,
    /// How far the peer's clock is known to be ahead of this machine's.
    pub peer_clock_ahead_seconds: Option<u64>,
    /// By how much its times were moved to fit the peer's clock.
    #[serde(skip_serializing_if = "Skew::is_zero")]
    pub clock_shift_seconds: Skew,
    /// The asker has refused its result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<ResultRefusal>,
}

impl View {
    /// Why the asker has refused its result, unless it has taken that since.
    pub fn refused_for(&self) -> Option<&str> {
        self.refusal.as_ref().filter(|refusal| !refusal.overcome).map(|refusal| refusal.reason.as_str())
    }

    /// The latest response.
    pub fn answer(&self) -> Option<Envelope> {
        serde_json::from_str(self.response.as_ref()?.get()).ok()
    }
}

impl Db<'_> {
    pub fn view(&self, request: Request, now: Time) -> Result<View> {
        let missing = || Cause::Row.because(format!("the request {} has lost its message", request.id));
        let (entry, envelope, peer, port, wake) = if request.direction == Direction::Outgoing {
            let entry = self.entry(&request.id)?.ok_or_else(missing)?;
            let Entry { envelope, line, wake, .. } = entry.clone();
            (Some(entry), envelope, line.name, line.route.port, wake)
        } else {
            let message = self.message(&request.id)?.ok_or_else(missing)?;
            let port = message.envelope.request.as_ref().map_or(0, |asking| asking.reply_port.get());
            let (peer, wake) = (message.sender_name(), message.wake_report());
            (None, message.envelope, peer, port, Some(wake))
        };
        let refusal = self.refusal(&request)?;
        let (overdue, progress) = (request.is_overdue(now), request.progress);
        Ok(View {
            id: request.id,
            direction: request.direction,
            peer,
            transport: envelope.transport(),
            port,
            state: if overdue { RequestState::TimedOut } else { progress.state },
            last_state: progress.state,
            deadline: request.deadline,
            overdue,
            outcome_known: progress.state.is_final(),
            timed_out_at: progress.timed_out_at,
            late: progress.is_late(request.deadline),
            seq: progress.seq,
            submission: entry.as_ref().map(Entry::submission),
            response: request.latest,
            received_at: progress.received_at,
            started_at: progress.started_at,
            progress_at: progress.progress_at,
            final_at: progress.final_at,
            final_response_id: progress.final_response_id,
            start_confirmed: progress.started_at.is_some(),
            timeout_persisted: progress.timed_out_at.is_some(),
            never_ran: entry
                .as_ref()
                .is_some_and(|entry| entry.never_arrived() || (overdue && !entry.may_have_arrived())),
            wake,
            wake_requested: envelope.wake.unwrap_or_default(),
            error: entry.and_then(|entry| entry.error),
            peer_clock_ahead_seconds: request.notes.seconds_ahead,
            clock_shift_seconds: request.notes.skew,
            refusal,
            agent: envelope.agent,
            from_agent: envelope.from_agent,
        })
    }
}
