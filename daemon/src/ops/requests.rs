//! Answering tracked requests, and learning what became of our own.

use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Serialize;
use tailpost_config::Time;
use tailpost_mailbox::envelope::LOCALHOST;
use tailpost_mailbox::inbox::Message;
use tailpost_mailbox::outbox::{Delivery, Entry, backoff};
use tailpost_mailbox::request::{Answer, Direction, RequestState, Responded, View};
use tailpost_mailbox::{Code, Error, Result};
use tokio::time::{sleep, timeout};

use super::content::{is_blank, require_content};
use super::send::{PATIENCE, Sent};
use super::work::By;
use crate::App;
use crate::files::Strays;
use crate::link::CONNECT;
use crate::serve::sleep_until;

/// A response, before its files are copied.
#[derive(Clone, Debug)]
pub struct Response {
    pub state: RequestState,
    pub text: String,
    pub links: Vec<String>,
    pub files: Vec<PathBuf>,
    pub ttl_hours: Option<f64>,
    pub strays: Strays,
    /// Its state is all that it was meant to say. Otherwise an empty one is a slip.
    pub may_be_empty: bool,
}

impl Response {
    pub fn new(state: RequestState, text: String) -> Self {
        let (links, files) = Default::default();
        Self { state, text, links, files, ttl_hours: None, strays: Strays::Refuse, may_be_empty: false }
    }

    /// An outcome for which no text was given at all.
    pub fn bare(state: RequestState) -> Self {
        Self { may_be_empty: true, ..Self::new(state, String::new()) }
    }

    pub fn with_text(state: RequestState, text: Option<String>) -> Self {
        text.map_or_else(|| Self::bare(state), |text| Self::new(state, text))
    }

    pub(super) fn check(&self, message: &Message) -> Result<()> {
        let has_more = !self.files.is_empty() || !self.links.iter().all(|link| is_blank(link));
        require_content(&self.text, has_more || self.may_be_empty)?;
        if message.envelope.is_pull() && self.ttl_hours.is_some() {
            return Err(Code::Usage.because(
                "--ttl-hours does not apply: a pull request's result files stay until they are pruned",
            ));
        }
        Ok(())
    }
}

#[derive(Debug, Serialize)]
pub struct Status {
    #[serde(flatten)]
    pub view: View,
    /// `ok` or `unavailable`, if the peer was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refresh: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refresh_error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Maintained {
    pub ok: bool,
    /// Nothing is left queued, and every peer that was asked has answered.
    pub complete: bool,
    pub phases: Phases,
}

#[derive(Debug, Serialize)]
pub struct Phases {
    pub recover: serde_json::Value,
    pub expire: serde_json::Value,
    pub flush: Vec<super::outbox::Flushed>,
}

/// Why a request that is over did not complete.
pub fn shortfall(view: &View) -> Option<Error> {
    let id = &view.id;
    let error = match view.state {
        RequestState::Completed => return None,
        state if state.is_final() => Code::NotCompleted.because(format!("the request ended as {state}")),
        _ if let Some(reason) = view.refused_for() => Code::Refused
            .because(format!("the peer has a result, but this machine refused it: {reason}"))
            .hint(format!("once that is put right, `tailpost request wait {id}` asks for it again")),
        _ if view.never_ran => Code::NeverRan.because(format!(
            "the request never ran: {}",
            view.error.as_deref().unwrap_or("it did not leave this machine")
        )),
        RequestState::TimedOut => {
            match view.peer_clock_ahead_seconds.filter(|_| view.clock_shift_seconds.is_zero()) {
                Some(ahead) => Code::TimedOut
                    .because(format!(
                        "the request timed out, but this machine's clock is about {ahead} s behind the peer's"
                    ))
                    .hint("set both clocks right, or give a longer --timeout-seconds"),
                None => Code::TimedOut.because("the request timed out, so whether it ran is unknown").hint(
                    format!("a late result would still show in `tailpost request status {id} --refresh`"),
                ),
            }
        }
        state => Code::Timeout
            .because(format!("gave up waiting; the request is {state}"))
            .hint(format!("`tailpost request wait {id}` goes on")),
    };
    Some(error)
}

impl App {
    /// Answers a request along the route that it came by.
    pub async fn respond(&self, id: &str, token: Option<String>, response: Response) -> Result<Responded> {
        let message = self.message(id)?;
        response.check(&message)?;
        self.require_replies(message.to.agent.as_ref())?;
        if response.state.is_final()
            && message.envelope.request.is_some()
            && let Some(responded) =
                self.finish_work(id, By::Token(token.clone()), response.clone()).await?.response
        {
            return Ok(responded);
        }
        let (snapshot, since) =
            (self.snapshot_with(&response.files, response.ttl_hours, response.strays).await?, Time::now());
        let answer = Answer {
            links: response.links,
            files: snapshot.attached.clone(),
            ..Answer::new(response.state, response.text)
        };
        let responded = self
            .change(move |tx, config, now| {
                tx.respond(config, &tx.message_at(message.seq)?, token.as_deref(), &answer, now)
            })
            .await?;
        self.hurry_response(&responded, since).await;
        Ok(responded)
    }

    /// With no daemon, nothing else would push a response, or fetch a local one's files.
    pub(crate) async fn hurry_response(&self, responded: &Responded, since: Time) {
        let id = &responded.response_id;
        if let Ok(Some(local)) = self.read(|db| db.message(id)) {
            let _ = self.fetch(&local, &|_| {}).await;
        } else if let (Ok(Some(entry)), Ok(false)) = (self.read(|db| db.entry(id)), self.home.daemon_runs()) {
            let _ = self.await_attempt(&entry.line, Some(entry.id()), since, PATIENCE).await;
        }
    }

    /// What is known of a request. `refresh` asks the peer first, and so does a timeout that waits for its word.
    pub async fn request_status(
        &self,
        id: &str,
        direction: Option<Direction>,
        refresh: bool,
    ) -> Result<Status> {
        self.tick_if_able().await;
        let request = self.read(|db| db.find_request(id, direction))?;
        let must_ask = request.ask_until.is_some();
        let entry = self
            .read(|db| db.entry(&request.id))?
            .filter(|_| (refresh || must_ask) && request.direction == Direction::Outgoing);
        let polled = match entry.as_ref().and_then(|entry| Some((self.link_to(&entry.line.route)?, entry))) {
            Some((mut link, entry)) if must_ask => Some(self.ask_overdue(&mut link, entry).await),
            Some((mut link, entry)) => Some(self.poll(&mut link, entry, Duration::ZERO).await),
            None => None,
        };
        let mut view = self.read(|db| {
            db.view(db.find_request(request.id.as_str(), Some(request.direction))?, Time::now())
        })?;
        // A worker may have come or gone since it arrived, which only this machine can tell of its own.
        if let Some(wake) = &mut view.wake
            && (view.direction == Direction::Incoming || view.peer == LOCALHOST)
            && let Some(message) = self.read(|db| db.message(&request.id))?
        {
            wake.worker = self.has_worker_for(&message)?;
        }
        Ok(Status {
            view,
            refresh: polled.as_ref().map(|polled| if polled.is_ok() { "ok" } else { "unavailable" }),
            refresh_error: polled.and_then(Result::err).map(|error| error.to_string()),
        })
    }

    /// Visits requests newest first, until `visit` gives `false`.
    pub async fn list_requests(&self, limit: Option<u32>, mut visit: impl FnMut(View) -> bool) -> Result<()> {
        self.tick_if_able().await;
        let (mut before, mut left) = (i64::MAX, limit.unwrap_or(u32::MAX));
        loop {
            let page = self.read(|db| db.request_page(before, left, Time::now()))?;
            before = page.last().map_or(0, |(cursor, _)| *cursor);
            left -= u32::try_from(page.len()).unwrap_or(left);
            if page.is_empty() || !page.into_iter().all(|(_, view)| visit(view)) {
                return Ok(());
            }
        }
    }

    /// Waits until one of our requests is over, `enough` holds, or `limit` has passed. It needs no daemon.
    pub async fn await_request(
        &self,
        id: &str,
        limit: Option<Duration>,
        enough: impl Fn(&View) -> bool,
    ) -> Result<View> {
        let look =
            |id: &str| self.read(|db| db.view(db.find_request(id, Some(Direction::Outgoing))?, Time::now()));

        let first = look(id)?;
        let id = first.id.as_str();
        let view = || look(id);
        let ended = async {
            let mut changes = self.changes();
            loop {
                self.tick_requests().await?;
                let view = view()?;
                let is_stuck = view.never_ran || view.timeout_persisted || view.refused_for().is_some();
                if view.outcome_known || is_stuck || enough(&view) {
                    return Ok::<_, Error>(());
                }
                if self.read(|db| db.find_request(id, Some(Direction::Outgoing)))?.ask_until.is_some() {
                    if Box::pin(self.request_status(id, Some(Direction::Outgoing), true))
                        .await?
                        .refresh_error
                        .is_some()
                    {
                        sleep(crate::poller::ASK_AGAIN).await;
                    }
                    continue;
                }
                tokio::select! {
                    () = changes.next() => {}
                    () = sleep_until(self.read(|db| db.next_request_due())?) => {}
                }
            }
        };
        let wait = async {
            if first.overdue || first.refused_for().is_some() {
                // The result may have been ready for days with nobody here to ask for it, or may fit by now.
                return self.request_status(id, Some(Direction::Outgoing), !first.never_ran).await.map(drop);
            }
            let mut ended = std::pin::pin!(ended);
            tokio::select! {
                biased;
                chased = Box::pin(self.chase(id)) => chased.and(ended.await),
                ended = &mut ended => ended,
            }
        };
        timeout(limit.unwrap_or(Duration::MAX), wait).await.unwrap_or(Ok(()))?;
        view()
    }

    /// Does for one request what a daemon would: delivers it, then asks for news.
    async fn chase(&self, id: &str) -> Result<()> {
        let entry = self.deliver(id).await?;
        self.follow(&entry, Duration::from_secs(2), || Ok(entry.may_have_arrived())).await
    }

    /// Waits until an entry has left the queue. With no daemon, it makes the attempts itself.
    pub(super) async fn deliver(&self, id: &str) -> Result<Entry> {
        let mut failures = 0;
        loop {
            let entry = self.read(|db| db.find_entry(id))?;
            if entry.state != Delivery::Queued {
                return Ok(entry);
            }
            if failures > 0 {
                sleep(backoff(failures, None, rand::random()).min(Duration::from_secs(2))).await;
                self.tick_requests().await?;
            }
            self.await_attempt(&entry.line, Some(entry.id()), Time::now(), CONNECT).await?;
            failures += 1;
        }
    }

    /// Takes up a pull request whose submission was cut short.
    pub async fn resume(&self, id: &str) -> Result<Sent> {
        let entry = |id: &str| {
            self.read(|db| db.find_entry(db.find_request(id, Some(Direction::Outgoing))?.id.as_str()))
        };
        let before: Entry = entry(id)?;
        if !before.envelope.is_pull() {
            return Err(Code::WrongState
                .because("only a pull request is resumed")
                .hint("a push request has `tailpost outbox retry ID`"));
        }
        if before.state == Delivery::Cancelled {
            return Err(Code::WrongState
                .because(format!("{} was cancelled", before.id()))
                .hint(format!("`tailpost outbox retry {}` takes that back", before.id())));
        }
        if before.state != Delivery::Delivered {
            self.retry(before.id().as_str()).await?;
        }
        Ok(self.sent(entry(id)?))
    }

    /// Does once what a daemon does all the time.
    pub async fn maintain(&self) -> Result<Maintained> {
        let flush = self.flush().await?;
        let ask = async |line: &tailpost_mailbox::outbox::Line| match self.link_to(&line.route) {
            Some(mut link) => {
                let asked = self.ask_line(&mut link, line.id).await;
                asked.is_ok() && self.poll_line(&mut link, line.id).await.is_ok()
            }
            None => true,
        };
        self.tick_requests().await?;
        let answered = join_all(self.read(|db| db.polled_lines())?.iter().map(ask)).await;
        let unreached = answered.iter().filter(|answered| !**answered).count();
        Ok(Maintained {
            ok: true,
            complete: unreached == 0 && flush.iter().all(|line| line.queued == 0),
            phases: Phases {
                recover: serde_json::json!({"peers_asked": answered.len(), "unreachable": unreached}),
                expire: serde_json::json!({"folders_removed": self.sweep().await?}),
                flush,
            },
        })
    }
}
