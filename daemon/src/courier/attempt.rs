//! Sending one line from its head, until it is empty or all that is left must wait.

use std::time::{Duration, Instant};

use tailpost_config::Time;
use tailpost_mailbox::outbox::{Addressing, Line, LineId, Parcel, Pick, Target, Verdict};
use tailpost_mailbox::{Code, Result};
use tokio::task::JoinSet;

use super::exchange::{Reply, exchange};
use super::introduction::Introduction;
use super::round::{Round, SLOW};
use crate::App;
use crate::link::{Failure, Link};
use crate::serve::joined;

/// The sender of a line. Its caller holds the line's lock.
pub(crate) struct Courier {
    app: App,
    line: LineId,
    name: String,
    pub link: Link,
    /// The peer's `/info`. It is read again after any failure.
    info: Option<Introduction>,
}

#[derive(Clone, Copy)]
pub(crate) enum Pass {
    Emptied,
    /// `reached` is whether the peer itself answered.
    Failed {
        reached: bool,
        asked_for: Option<Duration>,
    },
}

/// A request that has been answered, or has failed, and has been recorded.
struct Trip {
    link: Link,
    parcels: Vec<Parcel>,
    reply: Reply,
}

type Dialled = Result<Option<Result<Addressing, Failure>>>;

impl Courier {
    pub fn new(app: &App, line: &Line) -> Result<Self> {
        let Target::Node(node) = &line.route.target else {
            return Err(Code::Storage.because("mail for this machine is queued, which cannot be"));
        };
        let link = Link::new(app, node, line.route.port);
        Ok(Self { app: app.clone(), line: line.id, name: line.name.clone(), link, info: None })
    }

    /// Connects, if there is anything to send. Safe to drop.
    pub async fn dial(&mut self) -> Dialled {
        self.dial_for(&Pick::default()).await
    }

    async fn dial_for(&mut self, pick: &Pick) -> Dialled {
        if !self.app.read(|db| db.has_queued(self.line, &pick.except))? {
            return Ok(None);
        }
        Ok(Some(self.link.connect().await))
    }

    /// Safe to drop: whatever was on its way stays queued, and is marked as maybe delivered.
    pub async fn drain(&mut self) -> Result<Pass> {
        let dialled = self.dial().await;
        self.drain_after(dialled).await
    }

    pub async fn drain_after(&mut self, dialled: Dialled) -> Result<Pass> {
        let (mut round, mut trips, line) = (Round::default(), JoinSet::new(), self.line);
        let mut next = dialled?.map(|ends| (ends, Pick::default()));
        loop {
            if let Some((ends, pick)) = next {
                match self.introduce(ends).await {
                    Ok(ends) => {
                        let parcels = self
                            .app
                            .change(move |tx, _, now| tx.take_parcels(line, &ends, &pick, now))
                            .await?;
                        if !parcels.is_empty() {
                            round.handle_departure(&parcels, Instant::now());
                            trips.spawn(self.travel(parcels));
                        }
                    }
                    Err((error, failed)) if trips.is_empty() => {
                        tracing::debug!(peer = self.name, error, "not reached");
                        self.app.change(move |tx, _, now| tx.unreached(line, &error, now)).await?;
                        return Ok(self.after(failed));
                    }
                    Err(_) => {}
                }
            }
            match tokio::time::timeout(SLOW, trips.join_next()).await {
                Ok(Some(trip)) => {
                    let Trip { link, parcels, reply } = joined(trip)??;
                    round.handle_reply(&parcels, &reply, Instant::now());
                    self.link = link;
                    self.info.take_if(|_| reply.verdicts.iter().any(|verdict| verdict.setback().is_some()));
                }
                Ok(None) => break,
                Err(_) => {}
            }
            next = match round.poll_pick(Instant::now()) {
                Some(pick) => self.dial_for(&pick).await?.map(|ends| (ends, pick)),
                None => None,
            };
        }
        match round.failure {
            Some((error, failed)) if self.app.read(|db| db.has_queued(line, &[]))? => {
                self.app.change(move |tx, _, now| tx.set_line_error(line, Some(&error), now)).await?;
                Ok(self.after(failed))
            }
            _ => Ok(self.after(Pass::Emptied)),
        }
    }

    /// A line that waits holds no connection, and may find another program at the end of its next.
    fn after(&mut self, pass: Pass) -> Pass {
        if matches!(pass, Pass::Failed { .. }) || !self.link.is_open() {
            self.link.close();
            self.info = None;
        }
        self.info.take_if(|info| !info.reports_agents());
        pass
    }

    /// Carries parcels over the open connection, which goes with them.
    fn travel(&mut self, mut parcels: Vec<Parcel>) -> impl Future<Output = Result<Trip>> + use<> {
        let (app, line, name, mut link) = (self.app.clone(), self.line, self.name.clone(), self.link.take());
        async move {
            let reply = exchange(&app, &mut link, &parcels).await;
            for (parcel, _) in
                parcels.iter().zip(&reply.verdicts).filter(|(_, v)| matches!(v, Verdict::Refused(_)))
            {
                tracing::warn!(peer = name, id = %parcel.id, "refused");
            }
            // Their texts have been sent, and may be megabytes.
            parcels.iter_mut().for_each(|parcel| parcel.json = String::new());
            let (settled, verdicts) = (parcels.clone(), reply.verdicts.clone());
            app.record(move |tx, _, now| tx.settle(line, &settled, &verdicts, now)).await?;
            Ok(Trip { link, parcels, reply })
        }
    }

    /// Adds what the peer understands to its addressing, and leaves a connection open.
    async fn introduce(&mut self, ends: Result<Addressing, Failure>) -> Result<Addressing, (String, Pass)> {
        let unreached =
            |failure: Failure| (failure.to_string(), Pass::Failed { reached: false, asked_for: None });
        let mut ends = ends.map_err(unreached)?;
        let asked_at = Time::now();
        self.info.take_if(|info| info.is_stale(asked_at));
        if self.info.is_none() {
            let answer = self.link.get("/info").await.map_err(unreached)?;
            match answer.status {
                200 | 404 => {
                    self.info =
                        Some(Introduction::new(answer.json().unwrap_or_default(), asked_at, Time::now()))
                }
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
            // A peer that closes after each answer must be reached again before anything counts as sent.
            self.link.connect().await.map_err(unreached)?;
        }
        if let Some(info) = &self.info {
            info.add_to(&mut ends);
        }
        Ok(ends)
    }
}
