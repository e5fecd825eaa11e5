//! Looking at the outbox, and acting on it.

use std::time::Duration;

use futures_util::future::join_all;
use serde::Serialize;
use tailpost_config::{Dest, Host, NodeId, Place, Time, WakeLevel, text};
use tailpost_mailbox::intake::WakeReport;
use tailpost_mailbox::outbox::{Delivery, Entry, Line, Target};
use tailpost_mailbox::{Code, Db, MessageId, Result};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::App;
use crate::courier::Courier;
use crate::link::CONNECT;

/// A row of `outbox --json`.
#[derive(Debug, Serialize)]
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
#[derive(Debug, Serialize)]
pub struct Flushed {
    pub to: Dest,
    /// How many left the queue.
    pub settled: u64,
    pub queued: u64,
    pub error: Option<String>,
}

impl App {
    pub fn outbox_row(&self, entry: Entry) -> OutboxRow {
        let envelope = &entry.envelope;
        OutboxRow {
            to: Dest { agent: envelope.agent_name(), ..self.line_address(&entry.line) },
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

    pub(crate) fn line_address(&self, line: &Line) -> Dest {
        let place =
            line.name.parse().or_else(|_| line.route.target.to_string().parse()).unwrap_or(Place::Local);
        let unusual =
            matches!(line.route.target, Target::Node(_)) && line.route.port != self.config().port.get();
        Dest { place, port: unusual.then_some(line.route.port), agent: None }
    }

    /// Visits the entries oldest first, a page at a time, until `visit` gives `false`. `limit` keeps the newest.
    pub fn list_outbox(
        &self,
        state: Option<Delivery>,
        limit: Option<u32>,
        mut visit: impl FnMut(OutboxRow) -> bool,
    ) -> Result<()> {
        self.expire_unattended()?;
        let mut after = limit.map_or(Ok(0), |count| self.read(|db| db.outbox_tail(state, count)))?;
        let mut left = limit.map_or(usize::MAX, |count| count as usize);
        loop {
            let page = self.read(|db| db.outbox_page(state, after))?;
            let Some(last) = page.last().filter(|_| left > 0) else { return Ok(()) };
            after = last.seq;
            let wanted = left.min(page.len());
            left -= wanted;
            if !page.into_iter().take(wanted).all(|entry| visit(self.outbox_row(entry))) {
                return Ok(());
            }
        }
    }

    /// Queues an entry again, and waits for the attempt.
    pub async fn retry(&self, id: &str) -> Result<OutboxRow> {
        self.queue_again(id, None).await
    }

    /// The same, for the machine that has taken the place of its addressee.
    pub async fn retry_to(&self, id: &str, host: &Host) -> Result<OutboxRow> {
        self.queue_again(id, Some(self.stand_in_for(id, host).await?)).await
    }

    async fn queue_again(&self, id: &str, to: Option<NodeId>) -> Result<OutboxRow> {
        let (id, since) = (id.to_owned(), Time::now());
        let entry = self
            .change(move |tx, config, now| {
                let entry = tx.find_entry(&id)?;
                tx.retry(config, &entry, now)?;
                if let Some(to) =
                    to.as_ref().filter(|to| entry.line.route.target != Target::Node((*to).clone()))
                {
                    tx.readdress(&entry, to, now)?;
                }
                tx.find_entry(&id)
            })
            .await?;
        self.await_attempt(&entry.line, Some(entry.id()), since, CONNECT).await?;
        Ok(self.outbox_row(self.read(|db| db.find_entry(entry.id().as_str()))?))
    }

    /// The node to move an entry to. Its addressee must have left, or an attempt could reach both.
    async fn stand_in_for(&self, id: &str, host: &Host) -> Result<NodeId> {
        let (netmap, to) = (self.netmap().await?, self.resolve(host).await?.id);
        let line = self.read(|db| db.find_entry(id))?.line;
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

    pub async fn cancel(&self, id: &str) -> Result<OutboxRow> {
        let id = id.to_owned();
        let entry = self
            .change(move |tx, _, now| tx.cancel(&tx.find_entry(&id)?, now).and_then(|()| tx.find_entry(&id)));
        Ok(self.outbox_row(entry.await?))
    }

    /// Tries every line now, whatever its backoff.
    pub async fn flush(&self) -> Result<Vec<Flushed>> {
        let since = Time::now();
        let lines =
            self.change(|tx, _, now| tx.expire_outbox(now).and(tx.kick(None)).and(tx.busy_lines())).await?;
        let flush_line = async |line: &Line| {
            let before = self.read(|db| db.queued_in(line.id))?;
            let mut queued = before;
            // Go on for as long as the line gets shorter.
            loop {
                self.await_attempt(line, None, since, CONNECT).await?;
                let left = self.read(|db| db.queued_in(line.id))?;
                if std::mem::replace(&mut queued, left) <= left || left == 0 {
                    break;
                }
            }
            let now = self.read(|db| db.busy_lines())?.into_iter().find(|other| other.id == line.id);
            let error = now.map(|line| line.failure.map_or("no answer yet".into(), |(error, _)| error));
            Ok(Flushed { to: self.line_address(line), settled: before.saturating_sub(queued), queued, error })
        };
        join_all(lines.iter().map(flush_line)).await.into_iter().collect()
    }

    /// Waits until one entry has been tried, or with `None` the whole line. With no daemon, it tries itself.
    pub(crate) async fn await_attempt(
        &self,
        line: &Line,
        id: Option<&MessageId>,
        since: Time,
        patience: Duration,
    ) -> Result<()> {
        let is_tried = |db: &Db<'_>| {
            let waits = id.map_or_else(|| db.has_queued(line.id, &[]), |id| db.is_queued(id))?;
            Ok(!waits || db.has_failed_since(line.id, since, Time::now())?)
        };
        if self.home.daemon_runs()? {
            return timeout(patience, self.until(|db| Ok(is_tried(db)?.then_some(()))))
                .await
                .unwrap_or(Ok(()));
        }
        let give_up_at = Instant::now() + patience + CONNECT / 2;
        let _only_one = loop {
            if self.read(is_tried)? || Instant::now() >= give_up_at {
                return Ok(());
            }
            match self.home.try_lock(&line.id.lock_name())? {
                Some(lock) => break lock,
                None => sleep(Duration::from_millis(2)).await,
            }
        };
        let attempt = async {
            if let Target::Source(name) = &line.route.target {
                return crate::ingest::chat::drain(self, line.id, name).await.map(drop);
            }
            let mut courier = Courier::new(self, line)?;
            courier.link.patience = patience;
            courier.drain().await.map(drop)
        };
        // An upload takes as long as it takes, and has its own watch for a stall.
        if self.read(|db| db.has_upload_queued(line.id))? {
            return attempt.await;
        }
        timeout_at(give_up_at, attempt).await.unwrap_or(Ok(()))
    }

    /// With no daemon, nothing else would notice that an entry's time is up.
    fn expire_unattended(&self) -> Result<()> {
        if self.read(|db| db.next_expiry())?.is_some_and(|at| at <= Time::now()) {
            drop(self.change(|tx, _, now| tx.expire_outbox(now)));
        }
        Ok(())
    }
}
