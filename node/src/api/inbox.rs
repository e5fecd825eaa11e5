//! Reading the inbox, and consuming a message.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::{AgentName, WakeLevel};
use tailpost_protocol::work::State;
use tailpost_protocol::{Code, MessageId, Result};
use tailpost_store::inbox::{Filter, Message};
use tailpost_store::mailbox::lock;

use super::page::{Cursor, Page, visit_all};
use crate::files::{self, Fetched};
use crate::{Api, agents, clock};

#[derive(Debug, Serialize, JsonSchema)]
pub struct Acked {
    pub id: MessageId,
    /// It had been acked before.
    pub already: bool,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListInbox {
    pub agent: Option<AgentName>,
    /// Finished and archived mail too.
    pub all: bool,
    /// Only these states, if any are given.
    pub states: Vec<State>,
    /// For the whole listing. Of pending mail it keeps the oldest, and otherwise the newest.
    pub limit: Option<u32>,
    pub cursor: Option<Cursor>,
}

/// One message, by its id or the start of it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct ById {
    pub id: String,
    /// Its claim's, if it is claimed and this session does not hold that.
    pub token: Option<String>,
}

impl Api {
    /// Oldest first.
    pub async fn inbox(&self, list: ListInbox) -> Result<Page<Message>> {
        let states = match (list.states, list.all) {
            (states, _) if !states.is_empty() => states,
            (_, true) => State::LISTED.into(),
            (_, false) => State::PENDING.into(),
        };
        let filter = Filter { agent: self.agent_for(list.agent)?, states };
        if list.cursor.is_none() {
            clock::catch_up_if_able(&self.here).await;
        }
        // Of a queue one wants the head, and of a history the tail.
        let is_queue = filter.states.iter().all(|state| state.is_pending());
        self.here.read(|db| {
            let cursor = match (list.cursor, list.limit) {
                (Some(cursor), _) => cursor,
                (None, Some(count)) if !is_queue => Cursor::start(db.inbox_tail(&filter, count)?, list.limit),
                (None, limit) => Cursor::start(0, limit),
            };
            cursor.read(|after, most| {
                Ok(db.inbox_page(&filter, after, most)?.into_iter().map(|it| (it.seq, it)).collect())
            })
        })
    }

    /// Visits the pending messages, then each new one as it comes, until `visit` gives `false`.
    /// From a cursor it visits everything since, so that a watcher which was away misses nothing.
    pub async fn watch(
        &self,
        agent: Option<AgentName>,
        after: Option<i64>,
        mut visit: impl FnMut(&Message) -> bool,
    ) -> Result<()> {
        let agent = self.agent_for(agent)?;
        if let Some(agent) = &agent {
            agents::require_inbox(&self.here, agent)?;
        }
        let mut changes = self.here.changes();
        let newest = self.here.read(|db| db.last_seq())?;
        if after.is_some_and(|after| after > newest) {
            return Err(
                Code::Usage.because("that cursor is not from this inbox: it is past the newest message")
            );
        }
        let mut is_read = true;
        if after.is_none() {
            let pending = async |cursor| {
                self.inbox(ListInbox { agent: agent.clone(), cursor, ..ListInbox::default() }).await
            };
            visit_all(pending, |message| {
                if message.seq > newest {
                    return false;
                }
                is_read = visit(&message);
                is_read
            })
            .await?;
        }
        let filter = Filter { agent, states: [State::PENDING, &[State::Done]].concat() };
        let mut cursor = after.unwrap_or(newest);
        while is_read {
            let page = self.here.read(|db| db.inbox_page(&filter, cursor, u32::MAX))?;
            match page.last() {
                Some(last) => cursor = last.seq,
                None => changes.next().await,
            }
            is_read = page.iter().filter(|message| message.wake.effective != WakeLevel::None).all(&mut visit);
        }
        Ok(())
    }

    pub async fn read(&self, id: &str) -> Result<Message> {
        clock::catch_up_if_able(&self.here).await;
        self.message(id)
    }

    /// Brings or checks all of a message's files. `progress` is told how many bytes are done, and of how many.
    pub async fn fetch(&self, id: &str, progress: impl Fn(u64, u64) + Sync) -> Result<Vec<Fetched>> {
        let message = self.message(id)?;
        let total = message.envelope.file_bytes();
        files::fetch(&self.here, &message, &|done| progress(done, total)).await
    }

    /// Acks all of the messages, or none.
    pub async fn ack(&self, messages: Vec<ById>) -> Result<Vec<Acked>> {
        clock::catch_up(&self.here).await?;
        let mut found = Vec::new();
        for ById { id, token } in messages {
            found.push(match self.held(&id, token).await {
                Ok((message, token)) => Ok((message.seq, token)),
                // What is set aside may also be something sent, a request or an event.
                Err(unknown) if unknown.code == Code::NotFound && self.require_operator().is_ok() => {
                    Err((id, unknown))
                }
                Err(error) => return Err(error),
            });
        }
        let acked = self.here.change(move |tx, config, now| {
            let mut acked = Vec::new();
            for each in &found {
                acked.push(match each {
                    Ok((seq, token)) => {
                        let message = tx.message_at(*seq)?;
                        tx.dismiss_all(message.id())?;
                        let is_news = tx.ack(config, &message, token.as_deref(), now)?;
                        Acked { id: message.envelope.id, already: !is_news }
                    }
                    Err((id, unknown)) => {
                        Acked { id: tx.dismiss(id)?.ok_or_else(|| unknown.clone())?, already: false }
                    }
                });
            }
            Ok(acked)
        });
        let acked = acked.await?;
        lock(&self.tokens).retain(|id, _| acked.iter().all(|done| done.id != *id));
        Ok(acked)
    }
}
