//! Reading the inbox, consuming a message, and waking its agent again.

use serde::Serialize;
use tailpost_mailbox::inbox::{Filter, Message};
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

    pub fn message(&self, id: &str) -> Result<Message> {
        self.read(|db| db.find_message(id))
    }

    /// Acks all of the messages, or none.
    pub async fn ack(&self, ids: Vec<String>) -> Result<Vec<Acked>> {
        self.tick_requests().await?;
        self.change(move |tx, _, now| {
            let each = |id: &String| {
                let message = tx.find_message(id)?;
                Ok(Acked { already: !tx.ack(&message, now)?, id: message.envelope.id })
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
        let wake = loop {
            // The daemon's environment may hold the adapter's secrets, so it runs the wake if it can.
            if !self.home.daemon_runs()? {
                crate::wake::attempt(self, seq).await?;
            }
            let ended = self
                .until(|db| Ok(db.message_at(seq)?.wake_delivery.filter(|wake| !wake.state.is_under_way())));
            match tokio::time::timeout(crate::bell::BACKSTOP, ended).await {
                Ok(wake) => break wake?,
                Err(_) if self.home.daemon_runs()? => {}
                Err(_) => self.change(|tx, _, now| tx.recover_wakes(now)).await?,
            }
        };
        match &wake.error {
            Some(error) => Err(Code::WakeFailed
                .because(format!("the {} adapter failed: {error}", wake.adapter))
                .details(&wake)),
            None => Ok(wake),
        }
    }
}
