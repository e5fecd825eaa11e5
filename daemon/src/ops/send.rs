//! Sending a message, and answering one.

use std::time::Duration;

use serde::Serialize;
use tailpost_config::{AgentName, Config, Dest, Place, Time, WakeLevel, text};
use tailpost_mailbox::outbox::{Delivery, Entry, Route, Target};
use tailpost_mailbox::{Code, Envelope, Error, MessageId, Result, Sender};
use tailpost_tailnet::Node;

use super::outbox::OutboxRow;
use crate::App;
use crate::link::Failure;

/// How long a send waits for its first attempt, and how long when that is unlikely to work.
const PATIENCE: Duration = Duration::from_secs(3);
const LITTLE_PATIENCE: Duration = Duration::from_millis(400);

/// What is to be said, apart from whom to.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub text: String,
    pub kind: Option<String>,
    pub wake: Option<WakeLevel>,
    pub from_agent: Option<AgentName>,
    pub reply_to: Option<MessageId>,
}

/// What became of one message by the time that `send` returned.
#[derive(Debug, Serialize)]
pub struct Sent {
    #[serde(flatten)]
    pub row: OutboxRow,
    pub replayed: bool,
    /// What still needs a daemon on this machine, when none is running.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_daemon: bool,
}

/// Fails if any of the messages was refused.
pub fn refusal(sent: &[Sent]) -> Option<Error> {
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
    let hint = match text::nearest(name.as_str(), known.iter().map(|name| name.as_str()).chain(["operator"]))
    {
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
        self.post(routes, dest.agent.as_ref().map(ToString::to_string), draft).await
    }

    /// Answers a message's verified sender, whatever that node is called by now.
    pub async fn reply(
        &self,
        id: &str,
        agent: Option<AgentName>,
        port: Option<u16>,
        mut draft: Draft,
    ) -> Result<Sent> {
        let (config, message) = (self.config(), self.read(|db| db.find_message(id))?);
        let route = match &message.sender {
            Sender::Local => Route::LOCAL,
            Sender::Peer(peer) => self.route_to(&peer.id, port)?,
        };
        draft.reply_to = Some(message.id().clone());
        draft.from_agent = draft.from_agent.or(message.to.agent.filter(|agent| config.knows(agent)));
        let agent = agent.map(|agent| agent.to_string()).or(message.envelope.from_agent);
        Ok(self.post(vec![route], agent, draft).await?.remove(0))
    }

    pub(crate) async fn routes(&self, dest: &Dest) -> Result<Vec<Route>> {
        let nodes = match &dest.place {
            Place::Local => return Ok(vec![Route::LOCAL]),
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
                .because(format!("no machine on this tailnet has {tag}"))
                .hint(hint));
        }
        Ok(nodes)
    }

    async fn post(&self, routes: Vec<Route>, agent: Option<String>, draft: Draft) -> Result<Vec<Sent>> {
        let since = Time::now();
        let entries = self
            .change(move |tx, config, now| {
                let each = |route: &Route| {
                    tx.post(config, route, &envelope(config, route, agent.clone(), &draft, now), now)
                };
                routes.iter().map(each).collect::<Result<Vec<Entry>>>()
            })
            .await?;
        let mut waits = Vec::new();
        for entry in entries.iter().filter(|entry| entry.state == Delivery::Queued) {
            let hopeless = entry.line.failure.is_some() || self.is_offline(entry);
            let patience = if hopeless { LITTLE_PATIENCE } else { PATIENCE };
            waits.push(self.await_attempt(&entry.line, entry.seq, since, patience));
        }
        // The messages are stored, so their ids must be printed whatever goes wrong from here on.
        futures_util::future::join_all(waits).await;
        let no_daemon = !self.home.daemon_runs().unwrap_or(false);
        let report = |entry: Entry| {
            let mut entry = self.read(|db| db.entry(entry.id())).ok().flatten().unwrap_or(entry);
            if entry.state == Delivery::Queued && entry.error.is_none() && self.is_offline(&entry) {
                entry.error = Some(Failure::Offline.to_string());
            }
            let wakes_here = entry.line.route.target == Target::Local
                && entry
                    .wake
                    .as_ref()
                    .is_some_and(|wake| wake.effective == WakeLevel::Now && !wake.no_adapter);
            let needs_daemon = no_daemon && (entry.state == Delivery::Queued || wakes_here);
            Sent { row: self.outbox_row(entry), replayed: false, needs_daemon }
        };
        Ok(entries.into_iter().map(report).collect())
    }

    fn is_offline(&self, entry: &Entry) -> bool {
        let Target::Node(id) = &entry.line.route.target else { return false };
        self.read(|db| db.peer::<Node>(id)).is_ok_and(|node| node.is_some_and(|node| !node.online))
    }
}

/// The courier fills in `from` and `to`, once it knows what the peer understands.
fn envelope(config: &Config, route: &Route, agent: Option<String>, draft: &Draft, now: Time) -> Envelope {
    let from_agent = draft.from_agent.clone().or_else(|| config.self_agent.clone());
    // On this machine a reply always has an inbox to go to.
    let from_agent = from_agent.or_else(|| (route.target == Target::Local).then(AgentName::operator));
    Envelope {
        kind: Some(draft.kind.clone().unwrap_or_else(|| "text".into())),
        text: Some(draft.text.clone()),
        reply_to: draft.reply_to.clone(),
        wake: draft.wake,
        agent,
        from_agent: from_agent.map(|name| name.to_string()),
        ..Envelope::new(now)
    }
}
