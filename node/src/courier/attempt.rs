//! Sending one line from its head, until it is empty or all that is left must wait.

use std::time::{Duration, Instant};

use tailpost_config::Time;
use tailpost_protocol::outbox::{Addressing, LineId, Target, Verdict};
use tailpost_protocol::{Result, bug};
use tailpost_store::outbox::{Line, Parcel, Pick};
use tokio::task::JoinSet;

use super::exchange::exchange;
use super::exchanged::{Exchanged, Pass};
use super::introduction::Introduction;
use super::round::{Round, SLOW};
use crate::LocalNode;
use crate::link::{Failure, Link};
use crate::tasks::joined;

/// The sender of a line. Its caller holds the line's lock.
pub(crate) struct Courier {
    here: LocalNode,
    line: LineId,
    name: String,
    way: Way,
    /// The peer's `/info`. It is read again after any failure.
    info: Option<Introduction>,
}

/// Where a line leads.
enum Way {
    Peer(Box<Link>),
    /// The chat of the source with this name.
    Chat(String),
}

impl Way {
    /// Hands over an open connection.
    fn take(&mut self) -> Self {
        match self {
            Self::Peer(link) => Self::Peer(Box::new(link.take())),
            Self::Chat(source) => Self::Chat(source.clone()),
        }
    }
}

/// A request that has been answered, or has failed, and has been recorded.
struct Trip {
    way: Way,
    parcels: Vec<Parcel>,
    reply: Exchanged,
}

type Dialled = Result<Option<Result<Addressing, Failure>>>;

impl Courier {
    /// `patience` is how long a connection to a peer may take to open.
    pub fn new(here: &LocalNode, line: &Line, patience: Duration) -> Result<Self> {
        let way = match &line.route.target {
            Target::Node(node) => {
                let mut link = Link::new(here, node, line.route.port);
                link.patience = patience;
                Way::Peer(Box::new(link))
            }
            Target::Source(name) => Way::Chat(name.clone()),
            Target::Local => return Err(bug("mail for this machine is queued, which cannot be")),
        };
        Ok(Self { here: here.clone(), line: line.id, name: line.name.clone(), way, info: None })
    }

    pub fn hang_up(&mut self) {
        if let Way::Peer(link) = &mut self.way {
            link.close();
        }
    }

    /// Connects, if there is anything to send. Safe to drop.
    pub async fn dial(&mut self) -> Dialled {
        self.dial_for(&Pick::default()).await
    }

    async fn dial_for(&mut self, pick: &Pick) -> Dialled {
        if !self.here.read(|db| db.has_queued(self.line, &pick.except))? {
            return Ok(None);
        }
        Ok(Some(match &mut self.way {
            Way::Peer(link) => link.connect().await,
            Way::Chat(_) => Ok(Addressing::of_chat()),
        }))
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
                            .here
                            .change(move |tx, _, now| tx.take_parcels(line, &ends, &pick, now))
                            .await?;
                        if !parcels.is_empty() {
                            round.handle_departure(&parcels, Instant::now());
                            trips.spawn(self.travel(parcels));
                        }
                    }
                    Err((error, failed)) if trips.is_empty() => {
                        tracing::debug!(peer = self.name, error, "not reached");
                        self.here.change(move |tx, _, now| tx.unreached(line, &error, now)).await?;
                        return Ok(self.after(failed));
                    }
                    Err(_) => {}
                }
            }
            match tokio::time::timeout(SLOW, trips.join_next()).await {
                Ok(Some(trip)) => {
                    let Trip { way, parcels, reply } = joined(trip)??;
                    round.handle_reply(&parcels, &reply, Instant::now());
                    self.way = way;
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
            Some((error, failed)) if self.here.read(|db| db.has_queued(line, &[]))? => {
                self.here.change(move |tx, _, now| tx.set_line_error(line, Some(&error), now)).await?;
                Ok(self.after(failed))
            }
            _ => Ok(self.after(Pass::Emptied)),
        }
    }

    /// A line that waits holds no connection, and may find another program at the end of its next.
    fn after(&mut self, pass: Pass) -> Pass {
        let is_open = matches!(&self.way, Way::Peer(link) if link.is_open());
        if matches!(pass, Pass::Failed { .. }) || !is_open {
            self.hang_up();
            self.info = None;
        }
        self.info.take_if(|info| !info.reports_agents());
        pass
    }

    /// Carries parcels over the open connection, which goes with them.
    fn travel(&mut self, mut parcels: Vec<Parcel>) -> impl Future<Output = Result<Trip>> + use<> {
        let (here, line, name, mut way) = (self.here.clone(), self.line, self.name.clone(), self.way.take());
        async move {
            let reply = match &mut way {
                Way::Peer(link) => exchange(&here, link, &parcels).await,
                Way::Chat(source) => super::chat::exchange(&here, source, &parcels[0]).await?,
            };
            for (parcel, _) in
                parcels.iter().zip(&reply.verdicts).filter(|(_, v)| matches!(v, Verdict::Refused(_)))
            {
                tracing::warn!(peer = name, id = %parcel.id, "refused");
            }
            // Their texts have been sent, and may be megabytes.
            for parcel in &mut parcels {
                parcel.json = String::new();
            }
            let (settled, verdicts) = (parcels.clone(), reply.verdicts.clone());
            here.record(move |tx, _, now| tx.settle(line, &settled, &verdicts, now)).await?;
            Ok(Trip { way, parcels, reply })
        }
    }

    /// Adds what the peer understands to its addressing, and leaves a connection open.
    async fn introduce(&mut self, ends: Result<Addressing, Failure>) -> Result<Addressing, (String, Pass)> {
        let unreached =
            |failure: Failure| (failure.to_string(), Pass::Failed { reached: false, asked_for: None });
        let mut ends = ends.map_err(unreached)?;
        let Way::Peer(link) = &mut self.way else { return Ok(ends) };
        let asked_at = Time::now();
        self.info.take_if(|info| info.is_stale(asked_at));
        if self.info.is_none() {
            let answer = link.get("/info").await.map_err(unreached)?;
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
            link.connect().await.map_err(unreached)?;
        }
        if let Some(info) = &self.info {
            info.add_to(&mut ends);
        }
        Ok(ends)
    }
}
