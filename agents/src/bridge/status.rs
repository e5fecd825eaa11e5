//! What is known of a bridge's wakes, with each piece of evidence kept apart. It changes nothing.

use std::time::Duration;

use serde::Serialize;
use tailpost_config::{Adapter, AgentName, Time};
use tailpost_protocol::envelope::RequestState;
use tailpost_protocol::outbox::Delivery;
use tailpost_protocol::request::Direction;
use tailpost_protocol::wake::WakeState;
use tailpost_protocol::work::State;
use tailpost_protocol::{MessageId, Result};
use tailpost_store::Mailbox;
use tailpost_store::inbox::Message;

use crate::check;

const SHOWN: u32 = 20;
const TIME_TO_START: Duration = Duration::from_mins(15);
const TIME_BETWEEN_PROGRESS: Duration = Duration::from_hours(1);

#[derive(Debug, Serialize)]
pub struct BridgeStatus {
    pub agent: AgentName,
    pub adapter: Adapter,
    pub allow_replies: bool,
    /// What the program itself reports.
    pub session: serde_json::Value,
    /// The latest, oldest first.
    pub wakes: Vec<Evidence>,
    pub hints: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Evidence {
    pub id: MessageId,
    pub state: WakeState,
    pub error: Option<String>,
    /// What the program gave when it took the marker.
    pub receipt: Option<String>,
    pub marker_seen: bool,
    pub running: bool,
    pub result: Option<RequestState>,
    /// Whether that result has been pushed to its asker.
    pub result_delivery: Option<Delivery>,
    pub done: bool,
    /// Why nobody can tell whether the work is being done.
    pub execution_unknown: Option<&'static str>,
}

pub(super) fn bridge_status(mailbox: &Mailbox, agent: &AgentName, adapter: Adapter) -> Result<BridgeStatus> {
    let messages = mailbox.read(|db| db.latest_wakes(agent.as_str(), SHOWN))?;
    let wakes = messages
        .iter()
        .rev()
        .filter_map(|message| evidence(mailbox, message).transpose())
        .collect::<Result<Vec<_>>>()?;
    let mut hints = check::adapter_faults(mailbox, &adapter);
    if !mailbox.home.daemon_runs()? {
        hints.push("no daemon runs, so nothing is dispatched; start `tailpost serve`".into());
    }
    if wakes.iter().any(|wake| wake.execution_unknown.is_some()) {
        hints.push(
            "look at the session before anything is repeated; `tailpost wake ID` dispatches again".into(),
        );
    }
    let allow_replies = mailbox.config().agent(Some(agent)).allow_replies;
    Ok(BridgeStatus {
        agent: agent.clone(),
        adapter,
        allow_replies,
        session: serde_json::Value::Null,
        wakes,
        hints,
    })
}

fn evidence(mailbox: &Mailbox, message: &Message) -> Result<Option<Evidence>> {
    let Some(wake) = message.wake_delivery.clone() else { return Ok(None) };
    let progress = mailbox
        .read(|db| db.request(message.id(), Direction::Incoming))?
        .map_or_default(|request| request.progress);
    let response =
        progress.final_response_id.as_ref().map(|id| mailbox.read(|db| db.entry(id))).transpose()?.flatten();
    let (now, is_request) = (Time::now(), message.envelope.request.is_some());
    let execution_unknown = match progress.progress_at {
        _ if message.state == State::Done
            || wake.state.is_under_way()
            || wake.state == WakeState::Skipped =>
        {
            None
        }
        _ if message.is_past_deadline(now) => Some("deadline_passed"),
        Some(at) => (now > at + TIME_BETWEEN_PROGRESS).then_some("stale_progress"),
        None if wake.state == WakeState::Uncertain => Some("uncertain_dispatch"),
        None => (is_request && now > wake.at + TIME_TO_START).then_some("no_start"),
    };
    Ok(Some(Evidence {
        id: message.id().clone(),
        state: wake.state,
        error: wake.error,
        receipt: wake.receipt,
        marker_seen: wake.state == WakeState::Delivered,
        running: progress.started_at.is_some(),
        result: progress.state.is_final().then_some(progress.state),
        result_delivery: response.map(|entry| entry.state),
        done: message.state == State::Done,
        execution_unknown,
    }))
}
