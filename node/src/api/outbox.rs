//! Looking at the outbox, and acting on it.

use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::{Config, Dest, Host, NodeId, Place, Time, WakeLevel, text};
use tailpost_protocol::outbox::{Delivery, Target};
use tailpost_protocol::wake::WakeReport;
use tailpost_protocol::{Code, MessageId, Result};
use tailpost_store::Mailbox;
use tailpost_store::outbox::{Entry, Line};

use super::page::{Cursor, Page};
use crate::link::CONNECT;
use crate::{Api, LocalNode, clock, courier};

/// A row of `outbox --json`.
#[derive(Debug, Serialize, JsonSchema)]
pub struct OutboxRow {
    pub id: MessageId,
    pub to: Dest,
    pub state: Delivery,
    pub attempts: u32,
    pub error: Option<String>,
    /// It has not been confirmed, but an attempt may have arrived.
    pub maybe_delivered: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wake: Option<WakeReport>,
    pub wake_requested: WakeLevel,
    pub kind: String,
    pub created_at: Time,
    pub text_preview: String,
    /// The offer of its files has ended, with no sign that the addressee has them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub files_lapsed: bool,
}

/// What is left in one line after a flush.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Flushed {
    pub to: Dest,
    /// How many left the queue.
    pub settled: u64,
    pub queued: u64,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListOutbox {
    pub state: Option<Delivery>,
    /// For the whole listing. It keeps the newest.
    pub limit: Option<u32>,
    pub cursor: Option<Cursor>,
}

impl Api {
    /// Oldest first.
    pub async fn outbox(&self, ListOutbox { state, limit, cursor }: ListOutbox) -> Result<Page<OutboxRow>> {
        self.require_operator()?;
        if cursor.is_none() {
            clock::catch_up_if_able(&self.here).await;
        }
        let cursor = match (cursor, limit) {
            (Some(cursor), _) => cursor,
            (None, Some(count)) => Cursor::start(self.here.read(|db| db.outbox_tail(state, count))?, limit),
            (None, None) => Cursor::start(0, None),
        };
        cursor.read(|after, _| {
            let entries = self.here.read(|db| db.outbox_page(state, after))?;
            Ok(entries.into_iter().map(|entry| (entry.seq, outbox_row(&self.here, entry))).collect())
        })
    }

    /// Queues an entry again, and waits for the attempt. `to` is a machine that has taken its addressee's place.
    pub async fn retry(&self, id: &str, to: Option<&Host>) -> Result<OutboxRow> {
        self.require_operator()?;
        let to = match to {
            Some(host) => Some(stand_in_for(&self.here, id, host).await?),
            None => None,
        };
        let (id, since) = (id.to_owned(), Time::now());
        let entry = self.here.change(move |tx, config, now| {
            let entry = tx.find_entry(&id)?;
            tx.retry(config, &entry, now)?;
            if let Some(to) = to.as_ref().filter(|to| entry.line.route.target != Target::Node((*to).clone()))
            {
                tx.readdress(&entry, to, now)?;
            }
            tx.find_entry(&id)
        });
        let entry = entry.await?;
        courier::await_attempt(&self.here, &entry.line, Some(entry.id()), since, CONNECT).await?;
        Ok(outbox_row(&self.here, self.here.read(|db| db.find_entry(entry.id().as_str()))?))
    }

    pub async fn cancel(&self, id: &str) -> Result<OutboxRow> {
        self.require_operator()?;
        let id = id.to_owned();
        let entry = self
            .here
            .change(move |tx, _, now| tx.cancel(&tx.find_entry(&id)?, now).and_then(|()| tx.find_entry(&id)));
        Ok(outbox_row(&self.here, entry.await?))
    }

    /// Tries every line now, whatever its backoff.
    pub async fn flush(&self) -> Result<Vec<Flushed>> {
        self.require_operator()?;
        let since = Time::now();
        let lines = self
            .here
            .change(|tx, _, now| tx.expire_outbox(now).and(tx.kick(None)).and(tx.busy_lines()))
            .await?;
        let flush_line = async |line: &Line| {
            let before = self.here.read(|db| db.queued_in(line.id))?;
            let mut queued = before;
            // Go on for as long as the line gets shorter.
            loop {
                courier::await_attempt(&self.here, line, None, since, CONNECT).await?;
                let left = self.here.read(|db| db.queued_in(line.id))?;
                if std::mem::replace(&mut queued, left) <= left || left == 0 {
                    break;
                }
            }
            let now = self.here.read(|db| db.busy_lines())?.into_iter().find(|other| other.id == line.id);
            let error = now.map(|line| line.failure.map_or("no answer yet".into(), |(error, _)| error));
            Ok(Flushed {
                to: line_address(&self.here.config(), line),
                settled: before.saturating_sub(queued),
                queued,
                error,
            })
        };
        join_all(lines.iter().map(flush_line)).await.into_iter().collect()
    }
}

pub fn outbox_row(mailbox: &Mailbox, entry: Entry) -> OutboxRow {
    let envelope = &entry.envelope;
    OutboxRow {
        to: Dest { agent: envelope.agent_name(), ..line_address(&mailbox.config(), &entry.line) },
        maybe_delivered: entry.maybe_delivered && entry.state != Delivery::Delivered,
        wake_requested: envelope.wake.unwrap_or_default(),
        kind: envelope.kind().into(),
        text_preview: text::prefix(envelope.title().unwrap_or(envelope.text()), 200).into(),
        files_lapsed: entry.files_lapsed(Time::now()),
        id: entry.envelope.id,
        state: entry.state,
        attempts: entry.attempts,
        error: entry.error.or(entry.fault),
        wake: entry.wake,
        created_at: entry.created_at,
    }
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

/// The node to move an entry to. Its addressee must have left, or an attempt could reach both.
async fn stand_in_for(here: &LocalNode, id: &str, host: &Host) -> Result<NodeId> {
    let (netmap, to) = (here.netmap().await?, here.resolve(host).await?.id);
    let line = here.read(|db| db.find_entry(id))?.line;
    let is_here = |id: &NodeId| netmap.peers.iter().any(|node| node.id == *id);
    match &line.route.target {
        _ if !is_here(&to) => {
            Err(Code::Usage.because(format!("{host} is this machine")).hint("send it anew"))
        }
        Target::Node(old) if *old == to || !is_here(old) => Ok(to),
        _ => Err(Code::WrongState
            .because(format!("its addressee, {}, is still there", line.name))
            .hint("--to is for mail whose machine has left the tailnet; cancel this, and send it anew")),
    }
}

pub fn line_address(config: &Config, line: &Line) -> Dest {
    let place = line.name.parse().or_else(|_| line.route.target.to_string().parse()).unwrap_or(Place::Local);
    let unusual = matches!(line.route.target, Target::Node(_)) && line.route.port != config.port.get();
    Dest { place, port: unusual.then_some(line.route.port), agent: None }
}
