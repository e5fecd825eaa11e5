//! Sending a message, and answering one.

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use tailpost_config::{AgentName, Config, Dest, Place, Time, WakeLevel, text};
use tailpost_mailbox::envelope::{Ext, Transport};
use tailpost_mailbox::outbox::{Delivery, Entry, Route, Target};
use tailpost_mailbox::request::{RequestState, Responded, Submission};
use tailpost_mailbox::wakes::nearest_agent;
use tailpost_mailbox::{Code, Error, MessageId, Result, Sender};
use tailpost_tailnet::Node;

use super::content::require_content;

use super::order::Order;
use super::outbox::OutboxRow;
use super::requests::Response;
use crate::App;
use crate::link::Failure;

/// How long a send waits for its first attempt, and how long when that is unlikely to work.
pub(super) const PATIENCE: Duration = Duration::from_secs(3);
const LITTLE_PATIENCE: Duration = Duration::from_millis(400);

/// What is to be said, apart from whom to.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub text: String,
    pub kind: Option<String>,
    pub wake: Option<WakeLevel>,
    pub from_agent: Option<AgentName>,
    /// The agent in whose run or session the command was given. It is the sender, unless another is named.
    pub run_agent: Option<AgentName>,
    pub reply_to: Option<MessageId>,
    pub files: Vec<PathBuf>,
    pub ttl_hours: Option<f64>,
    /// Makes it a tracked request.
    pub tracking: Option<Tracking>,
    pub ext: Ext,
    pub key: Option<RequestKey>,
    /// The claim's token, for a reply that completes a claimed request.
    pub token: Option<String>,
}

/// The sending agent's own name for a message, so that sending it again sends nothing.
#[derive(Clone, Debug)]
pub struct RequestKey {
    pub key: String,
    /// Other content under the same key gets the first receipt, instead of an error.
    pub keep_first: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Tracking {
    pub timeout_seconds: u32,
    pub transport: Transport,
    pub notify: bool,
}

impl Tracking {
    pub const DEFAULT: Self = Self { timeout_seconds: 900, transport: Transport::Push, notify: false };
}

/// A reply is a message, unless it completes a tracked request.
#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Replied {
    Sent(Box<Sent>),
    Responded(Responded),
}

/// What became of one message by the time that `send` returned.
#[derive(Debug, Serialize)]
pub struct Sent {
    #[serde(flatten)]
    pub row: OutboxRow,
    pub replayed: bool,
    #[serde(rename = "requestKey", skip_serializing_if = "Option::is_none")]
    pub request_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<super::await_work::Waited>,
    pub files: Vec<String>,
    #[serde(flatten)]
    pub request: Option<Submitted>,
    /// What still needs a daemon on this machine, when none is running.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_daemon: bool,
}

/// What `send` adds for a tracked request.
#[derive(Debug, Serialize)]
pub struct Submitted {
    pub transport: Transport,
    pub submission: Submission,
    pub deadline: Time,
}

impl OutboxRow {
    /// What to tell the sender, if the machine that took the message lacks its agent.
    pub fn stranded(&self) -> Option<String> {
        let (wake, agent) = (self.wake.as_ref().filter(|wake| wake.unknown_agent)?, self.to.agent.as_ref()?);
        let machine = Dest { agent: None, ..self.to.clone() };
        let next = match &wake.nearest_agent {
            Some(near) => format!("did you mean '{near}'?"),
            None => format!("see `tailpost agents {machine}`"),
        };
        Some(format!("unknown agent '{agent}' on {machine}; {next}"))
    }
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
                .hint(format!("`tailpost outbox retry {id}` sends it again")),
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
            .hint(format!("once that is put right, run `tailpost outbox retry {}`", first.id)),
    )
}

pub(crate) fn require_agent(config: &Config, name: &AgentName) -> Result<()> {
    if config.knows(name) {
        return Ok(());
    }
    let known = config.agent_names();
    let hint = match nearest_agent(name, known.iter().copied()) {
        Some(near) => format!("did you mean '{near}'?"),
        None => format!("add it with `tailpost agents add {name} --apply`"),
    };
    Err(Code::UnknownAgent
        .because(format!("there is no agent '{name}' on this machine"))
        .hint(hint)
        .details(serde_json::json!({"agents": known})))
}

impl App {
    /// Stores one message for each machine that `dest` names, then waits briefly for the first attempt.
    pub async fn send(&self, dest: &Dest, draft: Draft) -> Result<Vec<Sent>> {
        let routes = self.routes(dest).await?;
        if let (Some(agent), [Route { target: Target::Local, .. }], false) =
            (&dest.agent, routes.as_slice(), matches!(dest.place, Place::Tag(_)))
        {
            require_agent(&self.config(), agent)?;
        }
        let tag = matches!(dest.place, Place::Tag(_)).then(|| dest.to_string());
        self.post(routes, tag, dest.agent.as_ref().map(ToString::to_string), draft).await
    }

    /// Answers a message's verified sender, whatever that node is called by now.
    pub async fn reply(
        &self,
        id: &str,
        agent: Option<AgentName>,
        port: Option<u16>,
        mut draft: Draft,
    ) -> Result<Replied> {
        let (config, message) = (self.config(), self.read(|db| db.find_message(id))?);
        message.require_whole()?;
        self.require_replies(message.to.agent.as_ref())?;
        self.require_replies(draft.run_agent.as_ref())?;
        if message.envelope.response.is_some() {
            return Err(Code::WrongState
                .because("a response is not answered")
                .hint("send a new message or request"));
        }
        if message.envelope.request.is_some() {
            let other_agent = draft.from_agent.is_some_and(|name| Some(name) != message.to.agent);
            if agent.is_some()
                || port.is_some()
                || draft.kind.is_some()
                || draft.wake.is_some()
                || !draft.ext.is_empty()
                || other_agent
            {
                return Err(Code::Usage
                    .because("a request's result goes back the way that it came, and wakes nobody")
                    .hint("leave out --agent, --as, --port, --kind, --wake, --title, --payload and --tag"));
            }
            let Draft { text, files, ttl_hours, token, .. } = draft;
            let response = Response { files, ttl_hours, ..Response::new(RequestState::Completed, text) };
            return self.respond(message.id().as_str(), token, response).await.map(Replied::Responded);
        }
        if draft.kind.as_deref() == Some("request") {
            return Err(Code::Usage
                .because("a reply cannot be a tracked request")
                .hint("use `tailpost request send`"));
        }
        let route = match &message.sender {
            Sender::Local => Route::LOCAL,
            Sender::Source(name) => Route { target: Target::Source(name.clone()), port: 0 },
            Sender::Peer(peer) => self.route_to(&peer.id, port.or(message.reply_port))?,
        };
        agent.iter().filter(|_| route == Route::LOCAL).try_for_each(|agent| require_agent(&config, agent))?;
        draft.reply_to = Some(message.id().clone());
        let addressee = message.to.agent.filter(|agent| config.knows(agent));
        draft.from_agent = draft.from_agent.or_else(|| draft.run_agent.clone()).or(addressee);
        let agent = agent.map(|agent| agent.to_string()).or(message.envelope.from_agent);
        Ok(Replied::Sent(Box::new(self.post(vec![route], None, agent, draft).await?.remove(0))))
    }

    /// Whether an address is this machine. It fails if it is no machine at all.
    pub async fn is_local(&self, dest: &Dest) -> Result<bool> {
        Ok(self.routes(dest).await? == [Route::LOCAL])
    }

    pub fn sent_row(&self, id: &MessageId) -> Result<OutboxRow> {
        Ok(self.outbox_row(self.read(|db| db.find_entry(id.as_str()))?))
    }

    pub(crate) async fn routes(&self, dest: &Dest) -> Result<Vec<Route>> {
        let nodes = match &dest.place {
            Place::Local => return Ok(vec![Route::LOCAL]),
            Place::Source(name) => return Ok(vec![Route { target: Target::Source(name.clone()), port: 0 }]),
            Place::Host(host) => vec![self.resolve(host).await?],
            Place::Tag(tag) => self.tagged(tag).await?,
        };
        nodes.iter().map(|node| self.route_to(&node.id, dest.port)).collect()
    }

    fn route_to(&self, node: &tailpost_config::NodeId, port: Option<u16>) -> Result<Route> {
        let own_port = self.config().port.get();
        let port = port.unwrap_or(own_port);
        let is_me = port == own_port && self.last_me()?.is_some_and(|me| me.node.id == *node);
        Ok(if is_me { Route::LOCAL } else { Route { target: Target::Node(node.clone()), port } })
    }

    /// Another tailnet's `tag:ci` is not ours, so shared-in nodes are left out.
    async fn tagged(&self, tag: &str) -> Result<Vec<Node>> {
        let netmap = self.last_netmap().await?;
        let ours = || {
            netmap.peers.iter().chain([&netmap.me.node]).filter(|node| netmap.me.tailnet.owns(&node.dns_name))
        };
        let has_tag = |node: &&Node| node.tags.iter().any(|own| own.eq_ignore_ascii_case(tag));
        let nodes: Vec<Node> = ours().filter(has_tag).cloned().collect();
        if nodes.is_empty() {
            let near = text::nearest(tag, ours().flat_map(|node| &node.tags).map(String::as_str));
            let hint = near.map_or("`tailpost peers` shows each machine's tags".into(), |near| {
                format!("did you mean '{near}'?")
            });
            return Err(Code::UnknownPeer
                .because(format!("no machine on this tailnet has {tag}, unless its policy hides them"))
                .hint(hint));
        }
        Ok(nodes)
    }

    async fn post(
        &self,
        routes: Vec<Route>,
        tag: Option<String>,
        agent: Option<String>,
        mut draft: Draft,
    ) -> Result<Vec<Sent>> {
        draft.from_agent = draft.from_agent.or_else(|| draft.run_agent.clone());
        self.require_sender(&draft)?;
        let has_more = !draft.files.is_empty() || draft.ext.title.is_some() || draft.ext.payload.is_some();
        require_content(&draft.text, has_more)?;
        let snapshot = self.snapshot(&draft.files, draft.ttl_hours).await?;
        let (files, since) = (snapshot.attached.clone(), Time::now());
        let request_key = draft.key.as_ref().map(|key| key.key.clone());
        let order = Order { routes, tag, agent, draft, files };
        let (entries, replayed) = self.change(move |tx, config, now| order.place(tx, config, now)).await?;
        let receipt = |entry| Sent { replayed, request_key: request_key.clone(), ..self.sent(entry) };
        if replayed {
            return Ok(entries.into_iter().map(receipt).collect());
        }
        for entry in
            entries.iter().filter(|entry| entry.line.route == Route::LOCAL && entry.envelope.file_count() > 0)
        {
            // If this fails, `fetch` tries again and says why.
            let _ = async { self.fetch(&self.message(entry.id().as_str())?, &|_| {}).await }.await;
        }
        let mut waits = Vec::new();
        for entry in entries.iter().filter(|entry| entry.state == Delivery::Queued) {
            let hopeless = entry.line.failure.is_some() || self.absence(entry).is_some();
            let patience = if hopeless { LITTLE_PATIENCE } else { PATIENCE };
            waits.push(self.await_attempt(&entry.line, Some(entry.id()), since, patience));
        }
        // The messages are stored, so their ids must be printed whatever goes wrong from here on.
        futures_util::future::join_all(waits).await;
        let latest = |entry: Entry| self.read(|db| db.entry(entry.id())).ok().flatten().unwrap_or(entry);
        Ok(entries.into_iter().map(|entry| receipt(latest(entry))).collect())
    }

    /// An agent that only reads sends nothing: not in its own name, and not from its run in another's.
    fn require_sender(&self, draft: &Draft) -> Result<()> {
        self.require_replies(draft.run_agent.as_ref())?;
        if draft.from_agent.is_some() {
            return self.require_replies(draft.from_agent.as_ref());
        }
        self.require_replies(self.config().self_agent.as_ref())
            .map_err(|off| off.hint("it is this machine's self_agent; a person writes with `--as operator`"))
    }

    pub(super) fn sent(&self, mut entry: Entry) -> Sent {
        let queued = entry.state == Delivery::Queued;
        if queued && entry.error.is_none() {
            entry.error = self.absence(&entry).map(|failure| failure.to_string());
        }
        let envelope = &entry.envelope;
        let wakes =
            entry.wake.as_ref().is_some_and(|wake| wake.effective == WakeLevel::Now && !wake.no_adapter);
        let has_duty = if entry.line.route == Route::LOCAL { wakes } else { !envelope.offered().is_empty() };
        let submitted = |deadline| Submitted {
            transport: envelope.transport(),
            submission: entry.submission(),
            deadline,
        };
        Sent {
            replayed: false,
            request_key: None,
            wait: None,
            files: envelope.attachments().into_iter().map(|file| file.name).collect(),
            request: entry.deadline().map(submitted),
            needs_daemon: (queued || has_duty) && self.home.daemon_runs() == Ok(false),
            row: self.outbox_row(entry),
        }
    }

    /// Why an entry's addressee is unlikely to answer now.
    fn absence(&self, entry: &Entry) -> Option<Failure> {
        let Target::Node(id) = &entry.line.route.target else { return None };
        let node = self.read(|db| db.peer::<Node>(id)).ok().flatten().filter(|node| !node.online)?;
        Some(if node.expired { Failure::Expired } else { Failure::Offline })
    }
}
