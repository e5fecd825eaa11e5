//! A received message as users and adapters see it.

use std::net::IpAddr;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use tailpost_config::wake::{AgentStatus, Decision};
use tailpost_config::{AgentName, Membership, NodeId, Time, WakeLevel, text};
use tailpost_protocol::wake::{Wake, WakeState};
use tailpost_protocol::work::{HoldReason, Outcome, RunStatus, State, Work};
use tailpost_protocol::{MessageId, Sender};

use crate::inbox::Message;

/// What `show --json` prints and `inbox/ID.json` holds.
#[derive(Serialize, JsonSchema)]
pub struct Record<'a> {
    envelope: &'a RawValue,
    received: Received<'a>,
    state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    wake_delivery: Option<WakeDelivery<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    acked_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    work: Option<&'a Work>,
    #[serde(skip_serializing_if = "Option::is_none")]
    set_aside: Option<&'a str>,
}

#[derive(Serialize, JsonSchema)]
struct Received<'a> {
    at: Time,
    node: &'a str,
    agent: Option<&'a AgentName>,
    agent_status: AgentStatus,
    peer: VerifiedSender<'a>,
    wake: &'a Decision,
    #[serde(skip_serializing_if = "Option::is_none")]
    wake_rule: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_port: Option<u16>,
}

/// The verified sender.
#[derive(Default, Serialize, JsonSchema)]
pub struct VerifiedSender<'a> {
    ip: Option<IpAddr>,
    node: String,
    host: String,
    tags: &'a [String],
    user: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stable_id: Option<&'a NodeId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dns_name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    membership: Option<Membership>,
}

impl<'a> From<&'a Sender> for VerifiedSender<'a> {
    fn from(sender: &'a Sender) -> Self {
        let Some(peer) = sender.peer() else {
            return Self { node: sender.name(), host: sender.name(), ..Self::default() };
        };
        Self {
            ip: Some(peer.ip),
            node: peer.name(),
            host: peer.label().into(),
            tags: &peer.tags,
            user: Some(&peer.user),
            stable_id: Some(&peer.id),
            dns_name: Some(&peer.dns_name),
            membership: Some(peer.membership),
        }
    }
}

#[derive(Serialize, JsonSchema)]
struct WakeDelivery<'a> {
    agent: Option<&'a AgentName>,
    ok: bool,
    #[serde(flatten)]
    wake: &'a Wake,
}

/// A row of `inbox --json`.
#[derive(Serialize, JsonSchema)]
pub struct InboxRow<'a> {
    pub id: &'a MessageId,
    pub received_at: Time,
    pub from: String,
    pub from_agent: Option<&'a str>,
    pub agent: Option<&'a AgentName>,
    pub agent_known: bool,
    pub kind: &'a str,
    pub tracked_request: bool,
    pub wake: WakeLevel,
    pub state: State,
    pub acked: bool,
    pub wake_failed: bool,
    pub files: usize,
    /// How many of them are here.
    pub files_fetched: usize,
    /// Some are missing, and the sender no longer offers them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub files_lapsed: bool,
    /// Why it cannot be read or advanced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub set_aside: Option<&'a str>,
    pub reply_to: Option<&'a MessageId>,
    pub title: Option<&'a str>,
    pub tags: &'a [String],
    pub text_preview: &'a str,
    /// What `watch --after` goes on from.
    pub cursor: i64,
    #[serde(flatten)]
    pub work: Option<WorkRow<'a>>,
}

/// What a row adds once its message has been worked on.
#[derive(Serialize, JsonSchema)]
pub struct WorkRow<'a> {
    pub reason: Option<HoldReason>,
    pub attempts: usize,
    pub last_error: Option<&'a str>,
    pub run_id: Option<&'a str>,
    pub run_status: Option<RunStatus>,
    pub artifacts: &'a [PathBuf],
    pub retry_at: Option<Time>,
    pub outcome: Option<&'a Outcome>,
}

impl<'a> From<&'a Work> for WorkRow<'a> {
    fn from(work: &'a Work) -> Self {
        let run = work.attempt().and_then(|attempt| attempt.run.as_ref());
        let attempt_error = || work.attempts.iter().rev().find_map(|attempt| attempt.error.as_deref());
        Self {
            reason: work.hold.as_ref().map(|hold| hold.reason),
            attempts: work.attempts.len(),
            last_error: work.hold.as_ref().map(|hold| hold.error.as_str()).or_else(attempt_error),
            run_id: run.map(|run| run.id.as_str()),
            run_status: run.map(|run| run.status),
            artifacts: run.map_or(&[], |run| &run.artifacts),
            retry_at: work.retry_at,
            outcome: work.outcome.as_ref(),
        }
    }
}

impl Message {
    pub fn record(&self) -> Record<'_> {
        let agent = self.to.agent.as_ref();
        Record {
            envelope: &self.json,
            received: Received {
                at: self.received_at,
                node: &self.receiver,
                agent,
                agent_status: self.to.status,
                peer: VerifiedSender { node: self.sender_name(), ..(&self.sender).into() },
                wake: &self.wake,
                wake_rule: self.wake_rule.as_deref(),
                reply_port: self.reply_port,
            },
            state: self.state,
            wake_delivery: (self.wake_delivery.as_ref()).map(|wake| WakeDelivery {
                agent,
                ok: wake.state == WakeState::Delivered,
                wake,
            }),
            acked_at: self.acked_at,
            work: self.work.as_ref(),
            set_aside: self.set_aside(),
        }
    }

    pub fn row(&self, now: Time) -> InboxRow<'_> {
        let envelope = &self.envelope;
        InboxRow {
            id: &envelope.id,
            received_at: self.received_at,
            from: self.sender.name(),
            from_agent: envelope.from_agent.as_deref(),
            agent: self.to.agent.as_ref(),
            agent_known: self.to.status != AgentStatus::Unknown,
            kind: envelope.kind(),
            tracked_request: envelope.request.is_some(),
            wake: self.wake.effective,
            state: self.state,
            acked: self.acked_at.is_some(),
            wake_failed: self.wake_delivery.as_ref().is_some_and(|wake| wake.state.is_trouble()),
            files: envelope.file_count(),
            files_fetched: self.files_here(),
            files_lapsed: self.files_lapsed(now),
            set_aside: self.set_aside(),
            reply_to: envelope.reply_to.as_ref(),
            title: envelope.title(),
            tags: envelope.ext.as_ref().map_or(&[], |ext| &ext.tags),
            cursor: self.seq,
            work: self.work.as_ref().map(Into::into),
            text_preview: text::prefix(envelope.text(), 500),
        }
    }
}

/// A message serialises as its record.
impl Serialize for Message {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.record().serialize(serializer)
    }
}

impl JsonSchema for Message {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        Record::schema_name()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        Record::json_schema(generator)
    }
}
