//! Sending one line from its head, one request at a time, until it is empty or something fails.

use std::time::Duration;

use tailpost_mailbox::home::Lock;
use tailpost_mailbox::outbox::{Addressing, Line, LineId, Target, Verdict};
use tailpost_mailbox::{Code, Result};

use super::exchange::{Reply, exchange};
use crate::link::{Failure, Link};
use crate::{App, Info};

/// The one sender of a line, in whichever process.
pub(crate) struct Courier {
    app: App,
    line: LineId,
    name: String,
    pub link: Link,
    /// What the peer's `/info` listed. It is read again after any failure.
    capabilities: Option<Vec<String>>,
    _only_one: Lock,
}

pub(crate) enum Pass {
    Emptied,
    /// `reached` is whether the peer itself answered.
    Failed {
        reached: bool,
        asked_for: Option<Duration>,
    },
}

impl Courier {
    /// `None` while another courier has the line.
    pub fn take(app: &App, line: &Line) -> Result<Option<Self>> {
        let Target::Node(node) = &line.route.target else {
            return Err(Code::Storage.because("mail for this machine is queued, which cannot be"));
        };
        Ok(app.home.try_lock(&line.id.lock_name())?.map(|lock| Self {
            app: app.clone(),
            line: line.id,
            name: line.name.clone(),
            link: Link::new(app, node, line.route.port),
            capabilities: None,
            _only_one: lock,
        }))
    }

    /// Connects, if there is anything to send. Safe to drop.
    pub async fn dial(&mut self) -> Result<Option<Result<Addressing, Failure>>> {
        if !self.app.read(|db| db.has_queued(self.line, i64::MAX))? {
            return Ok(None);
        }
        Ok(Some(self.link.connect().await))
    }

    /// Safe to drop: whatever was on its way stays queued, and is marked as maybe delivered.
    pub async fn drain(&mut self) -> Result<Pass> {
        let dialled = self.dial().await;
        self.drain_after(dialled).await
    }

    pub async fn drain_after(
        &mut self,
        mut dialled: Result<Option<Result<Addressing, Failure>>>,
    ) -> Result<Pass> {
        while let Some(ends) = dialled? {
            if let Some(failed) = self.send_head(ends).await? {
                self.capabilities = None;
                return Ok(failed);
            }
            dialled = self.dial().await;
        }
        if !self.link.is_open() {
            self.capabilities = None;
        }
        Ok(Pass::Emptied)
    }

    async fn send_head(&mut self, ends: Result<Addressing, Failure>) -> Result<Option<Pass>> {
        let line = self.line;
        let ends = match self.introduce(ends).await {
            Ok(ends) => ends,
            Err((error, failed)) => {
                tracing::debug!(peer = self.name, error, "not reached");
                self.app.change(move |tx, _, now| tx.unreached(line, &error, now)).await?;
                return Ok(Some(failed));
            }
        };
        let parcels = self.app.change(move |tx, _, now| tx.take_parcels(line, &ends, now)).await?;
        if parcels.is_empty() {
            return Ok(None);
        }
        let Reply { verdicts, reached, asked_for } = exchange(&self.app, &mut self.link, &parcels).await;
        let set_back = verdicts.iter().any(|verdict| verdict.setback().is_some());
        for (parcel, _) in parcels.iter().zip(&verdicts).filter(|(_, v)| matches!(v, Verdict::Refused(_))) {
            tracing::warn!(peer = self.name, id = %parcel.id, "refused");
        }
        self.app.change(move |tx, _, now| tx.settle(line, &parcels, &verdicts, now)).await?;
        Ok(set_back.then_some(Pass::Failed { reached, asked_for }))
    }

    /// Adds what the peer understands to its addressing, and leaves a connection open.
    async fn introduce(&mut self, ends: Result<Addressing, Failure>) -> Result<Addressing, (String, Pass)> {
        let unreached =
            |failure: Failure| (failure.to_string(), Pass::Failed { reached: false, asked_for: None });
        let mut ends = ends.map_err(unreached)?;
        if let Some(known) = &self.capabilities {
            ends.capabilities.clone_from(known);
            return Ok(ends);
        }
        let answer = self.link.get("/info").await.map_err(unreached)?;
        match answer.status {
            200 | 404 => ends.capabilities = answer.json::<Info>().unwrap_or_default().capabilities,
            status => match Verdict::of_failure(status, answer.complaint()) {
                Verdict::Refused(error) => ends.refusal = Some(error),
                _ => {
                    return Err((
                        answer.complaint(),
                        Pass::Failed { reached: true, asked_for: answer.retry_after },
                    ));
                }
            },
        }
        self.capabilities = ends.refusal.is_none().then(|| ends.capabilities.clone());
        // A peer that closes after each answer must be reached again before anything counts as sent.
        self.link.connect().await.map_err(unreached)?;
        Ok(ends)
    }
}
