//! Reading the inbox, consuming a message, and waking its agent again.

use std::time::{Duration, Instant};

use serde::Serialize;
use tailpost_config::{AgentName, WakeLevel};
use tailpost_mailbox::inbox::{Filter, Message, State};
use tailpost_mailbox::wakes::{Wake, WakeState};
use tailpost_mailbox::{Code, MessageId, Result};

use crate::App;

/// How many messages a listing gives, and from which end. Either way they come oldest first.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    All,
    Oldest(u32),
    Newest(u32),
}

#[derive(Debug, Serialize)]
pub struct Acked {
    pub id: MessageId,
    /// It had been acked before.
    pub already: bool,
}

impl App {
    /// Visits messages a page at a time, until `visit` gives `false`.
    pub fn list_inbox(
        &self,
        filter: &Filter,
        limit: Limit,
        mut visit: impl FnMut(&Message) -> bool,
    ) -> Result<()> {
        let (mut after, mut left) = match limit {
            Limit::All => (0, u32::MAX),
            Limit::Oldest(count) => (0, count),
            Limit::Newest(count) => (self.read(|db| db.inbox_tail(filter, count))?, count),
        };
        while left > 0 {
            let page = self.read(|db| db.inbox_page(filter, after, left))?;
            match page.last() {
                Some(last) if page.iter().all(&mut visit) => after = last.seq,
                _ => break,
            }
            left -= u32::try_from(page.len()).unwrap_or(left);
        }
        Ok(())
    }

    /// Visits the pending messages, then each new one as it comes, until `visit` gives `false`.
    /// From a cursor it visits everything since, so that a watcher which was away misses nothing.
    pub async fn watch(
        &self,
        agent: Option<AgentName>,
        after: Option<i64>,
        mut visit: impl FnMut(&Message) -> bool,
    ) -> Result<()> {
        agent.iter().try_for_each(|agent| self.require_inbox(agent))?;
        let mut changes = self.changes();
        let newest = self.read(|db| db.last_seq())?;
        if after.is_some_and(|after| after > newest) {
            return Err(
                Code::Usage.because("that cursor is not from this inbox: it is past the newest message")
            );
        }
        let mut reading = true;
        if after.is_none() {
            let pending = Filter { agent: agent.clone(), states: State::PENDING.into() };
            self.list_inbox(&pending, Limit::All, |message| {
                message.seq <= newest && {
                    reading = visit(message);
                    reading
                }
            })?;
        }
        let (filter, mut cursor) =
            (Filter { agent, states: [State::PENDING, &[State::Done]].concat() }, after.unwrap_or(newest));
        while reading {
            let page = self.read(|db| db.inbox_page(&filter, cursor, u32::MAX))?;
            match page.last() {
                Some(last) => cursor = last.seq,
                None => changes.next().await,
            }
            reading = page.iter().filter(|message| message.wake.effective != WakeLevel::None).all(&mut visit);
        }
        Ok(())
    }

    pub fn message(&self, id: &str) -> Result<Message> {
        self.read(|db| db.find_message(id))
    }

    /// Acks all of the messages, or none. A claimed one needs its token.
    pub async fn ack(&self, ids: Vec<(String, Option<String>)>) -> Result<Vec<Acked>> {
        self.tick().await?;
        self.change(move |tx, config, now| {
            let each = |(id, token): &(String, Option<String>)| {
                let message = match tx.find_message(id) {
                    // What is set aside may also be something sent, a request or an event.
                    Err(unknown) if unknown.code == Code::NotFound => {
                        return Ok(Acked { id: tx.dismiss(id)?.ok_or(unknown)?, already: false });
                    }
                    found => found?,
                };
                tx.dismiss_all(message.id())?;
                Ok(Acked {
                    already: !tx.ack(config, &message, token.as_deref(), now)?,
                    id: message.envelope.id,
                })
            };
            ids.iter().map(each).collect()
        })
        .await
    }

    /// Runs a message's adapter once more, and waits for the result.
    pub async fn wake(&self, id: &str) -> Result<Wake> {
        let message = self.message(id)?;
        let seq = message.seq;
        let served = self.home.daemon_runs()?;
        if served && message.wake_delivery.as_ref().is_some_and(|wake| wake.state == WakeState::Running) {
            return Err(Code::WrongState
                .because("its adapter is running right now")
                .hint("wait for that run to end"));
        }
        self.change(move |tx, config, now| tx.wake_again(config, &message, now)).await?;
        // It may wait behind other runs, but a daemon that has been stopped never gets to it.
        let give_up_at = Instant::now() + 2 * self.config().hook_timeout() + Duration::from_secs(30);
        let wake = loop {
            // The daemon's environment may hold the adapter's secrets, so it runs the wake if it can.
            if !self.home.daemon_runs()? {
                crate::wake::attempt(self, seq).await?;
            }
            let ended = self.until(|db| {
                Ok(db
                    .message_at(seq)?
                    .wake_delivery
                    .filter(|wake| !matches!(wake.state, WakeState::Due | WakeState::Running)))
            });
            match tokio::time::timeout(crate::bell::BACKSTOP, ended).await {
                Ok(wake) => break wake?,
                Err(_) if Instant::now() >= give_up_at => {
                    return Err(Code::Timeout
                        .because("the daemon has not run the adapter yet; the wake stays owed")
                        .hint("see `tailpost doctor`"));
                }
                Err(_) if self.home.daemon_runs()? => {}
                Err(_) => self.change(|tx, _, now| tx.recover_wakes(now)).await?,
            }
        };
        match &wake.error {
            Some(why) if wake.state == WakeState::Skipped => {
                Err(Code::WrongState.because(format!("nobody was woken: {why}")).details(&wake))
            }
            Some(error) => Err(Code::WakeFailed
                .because(format!("the {} adapter failed: {error}", wake.adapter))
                .details(&wake)),
            None => Ok(wake),
        }
    }
}
