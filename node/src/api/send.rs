//! Sending a message or a request, and answering one.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::{AgentName, Dest, Period, Place, Time, WakeLevel};
use tailpost_protocol::envelope::{Asking, Transport};
use tailpost_protocol::outbox::{Delivery, Route, Target};
use tailpost_protocol::request::Direction;
use tailpost_protocol::work::Worker;
use tailpost_protocol::{Code, Error, Hint, MessageId, Result, Sender};
use tailpost_store::Mailbox;
use tailpost_store::inbox::Message;
use tailpost_store::outbox::Entry;
use tailpost_store::request::{Responded, Submission};
use tailpost_tailnet::Node;

use super::content::require_content;
use super::draft::{Draft, Tracking};
use super::order::Order;
use super::outbox::{self, OutboxRow};
use super::outcome::{GivenState, Respond};
use crate::agents::require_agent;
use crate::courier::{self, PATIENCE};
use crate::link::Failure;
use crate::{Api, clock, files};

/// How long a send waits for a first attempt that is unlikely to work.
const LITTLE_PATIENCE: Duration = Duration::from_millis(400);

/// A reply is a message, unless it completes a tracked request.
#[derive(Debug, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Replied {
    Sent(Box<Sent>),
    Responded(Responded),
}

/// What became of one message by the time that `send` returned.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Sent {
    #[serde(flatten)]
    pub row: OutboxRow,
    pub replayed: bool,
    #[serde(rename = "requestKey", skip_serializing_if = "Option::is_none")]
    pub request_key: Option<String>,
    /// The workers that were here before it was sent, if it is to be waited for.
    #[serde(skip)]
    pub(super) workers: Vec<Worker>,
    pub files: Vec<String>,
    #[serde(flatten)]
    pub request: Option<Submitted>,
    /// What still needs a daemon on this machine, when none is running.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_daemon: bool,
}

/// What `send` adds for a tracked request.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Submitted {
    pub transport: Transport,
    pub submission: Submission,
    pub deadline: Time,
}

/// Fails if any of the messages has left the outbox undelivered.
pub fn refusal(sent: &[Sent]) -> Option<Error> {
    // The first receipt of a key may be for a message that never got through.
    if let Some(lost) = sent
        .iter()
        .find(|sent| matches!(sent.row.state, Delivery::Expired | Delivery::Cancelled | Delivery::Held))
    {
        let OutboxRow { id, state, .. } = &lost.row;
        return Some(
            Code::WrongState
                .because(format!("{id} was {state}"))
                .owner_hint(format!("`tailpost outbox retry {id}` sends it again")),
        );
    }
    let refused: Vec<&OutboxRow> =
        sent.iter().map(|sent| &sent.row).filter(|row| row.state == Delivery::Refused).collect();
    let first = refused.first()?;
    let message = match refused.len() {
        1 => format!("{} refused the message: {}", first.to, first.error.as_deref().unwrap_or_default()),
        many => format!("{many} of {} machines refused the message", sent.len()),
    };
    Some(
        Code::Refused
            .because(message)
            .owner_hint(format!("once that is put right, run `tailpost outbox retry {}`", first.id)),
    )
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct SendMessage {
    pub to: Dest,
    #[serde(flatten)]
    pub draft: Draft,
    pub reply_to: Option<MessageId>,
    #[serde(flatten)]
    pub tracking: Tracking,
    /// What [`Api::await_sent`] will be given. Waiting for work on a peer makes the message a request.
    pub wait: Option<Wait>,
}

impl SendMessage {
    pub fn new(to: Dest, draft: Draft) -> Self {
        Self { to, draft, reply_to: None, tracking: Tracking::default(), wait: None }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
pub struct Wait {
    pub until: Until,
    pub timeout: Option<Period>,
}

/// How far a message has got. Each implies those before it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::Display,
    strum::EnumString,
    Deserialize,
    JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Until {
    Delivered,
    /// Claimed, or for a peer `running`.
    Injected,
    /// Its work has ended, or for a peer it has a final result. The wait fails unless that is a success.
    InvokeExit,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct Reply {
    pub id: String,
    #[serde(flatten)]
    pub draft: Draft,
    /// Another agent of the sender's machine.
    pub agent: Option<AgentName>,
    pub port: Option<u16>,
    /// The claim's, for a reply that completes a claimed request.
    pub token: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error(transparent)]
    NotStored(#[from] Error),
    /// The messages are stored, but one has left the outbox undelivered.
    #[error("{error}")]
    NotDelivered { error: Error, sent: Vec<Sent> },
}

impl From<SendError> for Error {
    fn from(error: SendError) -> Self {
        match error {
            SendError::NotStored(error) => error,
            SendError::NotDelivered { error, sent } => error.details(sent),
        }
    }
}

fn unless_undelivered(sent: Vec<Sent>) -> Result<Vec<Sent>, SendError> {
    match refusal(&sent) {
        Some(error) => Err(SendError::NotDelivered { error, sent }),
        None => Ok(sent),
    }
}

impl Api {
    /// Stores one message for each machine that the address names, then waits briefly for the first attempt.
    pub async fn send(&self, mut send: SendMessage) -> Result<Vec<Sent>, SendError> {
        let is_tag = matches!(send.to.place, Place::Tag(_));
        if is_tag && send.wait.is_some() {
            return Err(Code::Usage.because("--wait follows one message, and a tag makes several").into());
        }
        let waits_on_peer = send.wait.is_some() && !self.here.is_local(&send.to).await?;
        let tracking = tracking_of(&mut send, waits_on_peer)?;
        let routes = self.here.routes(&send.to).await?;
        let is_local = !is_tag && routes == [Route::LOCAL];
        if let Some(agent) = send.to.agent.as_ref().filter(|_| is_local) {
            require_agent(&self.here.config(), agent)?;
        }
        let workers = match send.wait {
            Some(_) => clock::live_workers(&self.here).await?,
            None => Vec::new(),
        };
        let SendMessage { to, draft, reply_to, .. } = send;
        let (tag, agent) = (is_tag.then(|| to.to_string()), to.agent.map(|agent| agent.to_string()));
        let mut sent =
            self.post(Order { routes, tag, agent, draft, reply_to, tracking, files: None }).await?;
        if let Some(only) = sent.first_mut() {
            only.workers = workers;
        }
        unless_undelivered(sent)
    }

    /// Sends a tracked request.
    pub async fn request(&self, mut send: SendMessage) -> Result<Vec<Sent>, SendError> {
        if send.draft.kind.get_or_insert_with(|| "request".into()) != "request" {
            return Err(Code::Usage.because("a request's kind is always request").into());
        }
        self.send(send).await
    }

    /// Answers a message's verified sender, whatever that node is called by now.
    pub async fn reply(&self, reply: Reply) -> Result<Replied, SendError> {
        let (config, message) = (self.here.config(), self.message(&reply.id)?);
        message.require_whole()?;
        self.require_replies(message.to.agent.as_ref())?;
        self.require_replies(self.run_agent())?;
        if message.envelope.response.is_some() {
            return Err(Code::WrongState
                .because("a response is not answered")
                .hint("send a new message or request")
                .into());
        }
        if message.envelope.request.is_some() {
            return Ok(Replied::Responded(self.respond(as_result(reply, &message)?).await?));
        }
        let Reply { mut draft, agent, port, .. } = reply;
        if draft.kind.as_deref() == Some("request") {
            return Err(Code::Usage
                .because("a reply cannot be a tracked request")
                .hint(Hint::SendRequest)
                .into());
        }
        let route = match &message.sender {
            Sender::Local => Route::LOCAL,
            Sender::Source(name) => Route { target: Target::Source(name.clone()), port: 0 },
            Sender::Peer(peer) => self.here.route_to(&peer.id, port.or(message.reply_port))?,
        };
        if let Some(agent) = agent.as_ref().filter(|_| route == Route::LOCAL) {
            require_agent(&config, agent)?;
        }
        let reply_to = Some(message.id().clone());
        let addressee = message.to.agent.filter(|agent| config.knows(agent));
        draft.from_agent = draft.from_agent.or_else(|| self.run_agent().cloned()).or(addressee);
        let agent = agent.map(|agent| agent.to_string()).or(message.envelope.from_agent);
        let order =
            Order { routes: vec![route], tag: None, agent, draft, reply_to, tracking: None, files: None };
        // A long text for a chat goes in parts, and the first stands for all.
        let mut sent = self.post(order).await?;
        sent.truncate(1);
        Ok(Replied::Sent(Box::new(unless_undelivered(sent)?.remove(0))))
    }

    /// Takes up a pull request whose submission was cut short.
    pub async fn resume(&self, id: &str) -> Result<Vec<Sent>, SendError> {
        let id = self.request_of(id, Some(Direction::Outgoing))?.id;
        let entry = || self.here.read(|db| db.find_entry(id.as_str()));
        let before = entry()?;
        if !before.envelope.is_pull() {
            let error = Code::WrongState.because("only a pull request is resumed");
            return Err(error.owner_hint("a push request has `tailpost outbox retry ID`").into());
        }
        if before.state == Delivery::Cancelled {
            let error = Code::WrongState.because(format!("{id} was cancelled"));
            return Err(error.owner_hint(format!("`tailpost outbox retry {id}` takes that back")).into());
        }
        if before.state != Delivery::Delivered {
            self.retry(id.as_str(), None).await?;
        }
        unless_undelivered(vec![receipt_of(&self.here, entry()?)])
    }

    async fn post(&self, mut order: Order) -> Result<Vec<Sent>> {
        let (here, draft) = (&self.here, &mut order.draft);
        draft.files = self.files(std::mem::take(&mut draft.files))?;
        draft.from_agent = self.sender(draft.from_agent.take())?;
        draft.key.take_if(|key| key.trim().is_empty());
        require_content(
            &draft.text,
            !draft.files.is_empty() || draft.title.is_some() || draft.payload.is_some(),
        )?;
        if draft.key.is_some() {
            // A repeat gets the first receipt, which must not say `queued` of what has expired.
            clock::catch_up_if_able(here).await;
        }
        let snapshot = files::snapshot(here, &draft.files, draft.ttl_hours).await?;
        let (request_key, since) = (draft.key.clone(), Time::now());
        order.files.clone_from(&snapshot.attached);
        let (entries, replayed) =
            snapshot.kept_for(here.change(move |tx, config, now| order.place(tx, config, now))).await?;
        let receipt = |entry| Sent { replayed, request_key: request_key.clone(), ..receipt_of(here, entry) };
        if replayed {
            return Ok(entries.into_iter().map(receipt).collect());
        }

        // The messages are stored, so their ids must be given whatever goes wrong from here on.
        let mut waits = Vec::new();
        for entry in &entries {
            if entry.state == Delivery::Queued {
                let is_hopeless = entry.line.failure.is_some() || absence(here, entry).is_some();
                let patience = if is_hopeless { LITTLE_PATIENCE } else { PATIENCE };
                waits.push(courier::await_attempt(here, &entry.line, Some(entry.id()), since, patience));
            } else if entry.line.route == Route::LOCAL
                && entry.envelope.file_count() > 0
                && let Ok(Some(message)) = here.read(|db| db.message(entry.id()))
            {
                // If this fails, `fetch` tries again and says why.
                let _ = files::fetch(here, &message, &|_| {}).await;
            }
        }
        futures_util::future::join_all(waits).await;
        let latest = |entry: Entry| here.read(|db| db.entry(entry.id())).ok().flatten().unwrap_or(entry);
        Ok(entries.into_iter().map(|entry| receipt(latest(entry))).collect())
    }
}

/// The terms on which a message is tracked, if it is.
fn tracking_of(send: &mut SendMessage, waits_on_peer: bool) -> Result<Option<Tracking>> {
    let (kind, mut tracking) = (&mut send.draft.kind, send.tracking);
    if let Some(wait) = send.wait.filter(|wait| wait.until > Until::Delivered && waits_on_peer) {
        if kind.get_or_insert_with(|| "request".into()) != "request" || tracking.legacy_request {
            return Err(Code::Usage
                .because("waiting on a peer makes this a tracked request, so its kind must be request"));
        }
        // The deadline must not end the wait before its own timeout does.
        let seconds = wait.timeout.map(|limit| u32::try_from(limit.0.as_secs()).unwrap_or(u32::MAX));
        let seconds = seconds.map(|seconds| seconds.clamp(Tracking::USUAL_SECONDS, Asking::LONGEST_SECONDS));
        tracking.timeout_seconds = tracking.timeout_seconds.or(seconds);
    }
    let is_request = kind.as_deref() == Some("request");
    if !is_request && tracking != Tracking::default() {
        return Err(Code::Usage.because("that option is for requests").hint(Hint::OnlyForRequests));
    }
    if !is_request || tracking.legacy_request {
        return Ok(None);
    }
    if send.reply_to.is_some() {
        return Err(Code::Usage.because("a tracked request cannot have --reply-to"));
    }
    Ok(Some(tracking))
}

/// A reply to a tracked request completes it.
fn as_result(Reply { draft, agent, port, token, .. }: Reply, request: &Message) -> Result<Respond> {
    let is_from_another = draft.from_agent.is_some() && draft.from_agent != request.to.agent;
    if agent.is_some()
        || port.is_some()
        || draft.kind.is_some()
        || draft.wake.is_some()
        || !draft.ext().is_empty()
        || is_from_another
    {
        return Err(Code::Usage
            .because("a request's result goes back the way that it came, and wakes nobody")
            .hint(Hint::LeaveOutOptions));
    }
    let Draft { text, files, ttl_hours, .. } = draft;
    Ok(Respond { id: request.id().to_string(), text, state: GivenState::Completed, files, ttl_hours, token })
}

pub(super) fn receipt_of(mailbox: &Mailbox, mut entry: Entry) -> Sent {
    let queued = entry.state == Delivery::Queued;
    if queued && entry.error.is_none() {
        entry.error = absence(mailbox, &entry).map(|failure| failure.to_string());
    }
    let envelope = &entry.envelope;
    let wakes = entry.wake.as_ref().is_some_and(|wake| wake.effective == WakeLevel::Now && !wake.no_adapter);
    let has_duty = if entry.line.route == Route::LOCAL { wakes } else { !envelope.offered().is_empty() };
    let submitted =
        |deadline| Submitted { transport: envelope.transport(), submission: entry.submission(), deadline };
    Sent {
        replayed: false,
        request_key: None,
        workers: Vec::new(),
        files: envelope.attachments().into_iter().map(|file| file.name).collect(),
        request: entry.deadline().map(submitted),
        needs_daemon: (queued || has_duty) && mailbox.home.daemon_runs() == Ok(false),
        row: outbox::outbox_row(mailbox, entry),
    }
}

/// Why an entry's addressee is unlikely to answer now.
fn absence(mailbox: &Mailbox, entry: &Entry) -> Option<Failure> {
    let Target::Node(id) = &entry.line.route.target else { return None };
    let node = mailbox.read(|db| db.peer::<Node>(id)).ok().flatten().filter(|node| !node.online)?;
    Some(if node.expired { Failure::Expired } else { Failure::Offline })
}
