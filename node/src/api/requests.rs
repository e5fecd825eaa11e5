//! Learning what has become of tracked requests.

use std::time::Duration;

use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailpost_config::{Period, Time};
use tailpost_protocol::envelope::RequestState;
use tailpost_protocol::request::{Direction, Request};
use tailpost_protocol::{Code, Error, Hint, LOCALHOST, MessageId, Result};
use tailpost_store::Db;
use tailpost_store::request::View;
use tokio::time::{sleep, timeout};

use super::page::{Cursor, Page};
use crate::{Api, LocalNode, agents, clock, courier, files, poller};

#[derive(Debug, Serialize, JsonSchema)]
pub struct RequestStatus {
    #[serde(flatten)]
    pub view: View,
    /// `ok` or `unavailable`, if the peer was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refresh: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refresh_error: Option<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Maintained {
    pub ok: bool,
    /// Nothing is left queued, and every peer that was asked has answered.
    pub complete: bool,
    pub phases: Phases,
}

#[derive(Debug, Serialize, JsonSchema)]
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
            .hint(Hint::AskAgain(id.clone())),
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
                    .owner_hint("set both clocks right, or give a longer --timeout-seconds"),
                None => Code::TimedOut
                    .because("the request timed out, so whether it ran is unknown")
                    .hint(Hint::LookForLateResult(id.clone())),
            }
        }
        state => Code::Timeout
            .because(format!("gave up waiting; the request is {state}"))
            .hint(Hint::WaitOn(id.clone())),
    };
    Some(error)
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct AboutRequest {
    pub id: String,
    /// For an id that is both. Ours comes first.
    pub direction: Option<Direction>,
    /// Ask the peer first.
    #[serde(default)]
    pub refresh: bool,
    /// Wait so long for one of ours to be over.
    pub wait_seconds: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListRequests {
    /// For the whole listing.
    pub limit: Option<u32>,
    pub cursor: Option<Cursor>,
}

impl Api {
    pub async fn request_status(&self, about: AboutRequest) -> Result<RequestStatus> {
        clock::catch_up_if_able(&self.here).await;
        let Request { id, direction, .. } = self.request_of(&about.id, about.direction)?;
        match about.wait_seconds.filter(|seconds| *seconds > 0 && direction == Direction::Outgoing) {
            Some(seconds) => {
                let view = follow(&self.here, &id, Some(Duration::from_secs(seconds)), |_| false).await?;
                Ok(RequestStatus { view, refresh: None, refresh_error: None })
            }
            None => status_of(&self.here, &id, direction, about.refresh).await,
        }
    }

    /// Waits until one of our requests is over, or `limit` has passed. [`shortfall`] says whether it has succeeded.
    pub async fn await_request(&self, id: &str, limit: Option<Period>) -> Result<View> {
        let request = self.request_of(id, Some(Direction::Outgoing))?;
        follow(&self.here, &request.id, limit.map(|limit| limit.0), |_| false).await
    }

    /// Newest first.
    pub async fn requests(&self, ListRequests { limit, cursor }: ListRequests) -> Result<Page<View>> {
        self.require_operator()?;
        if cursor.is_none() {
            clock::catch_up_if_able(&self.here).await;
        }
        let cursor = cursor.unwrap_or(Cursor::start(i64::MAX, limit));
        cursor.read(|before, most| self.here.read(|db| db.request_page(before, most, Time::now())))
    }

    /// Does once what a daemon does all the time.
    pub async fn maintain(&self) -> Result<Maintained> {
        self.require_operator()?;
        let flush = self.flush().await?;
        let ask = async |line: &tailpost_store::outbox::Line| match poller::link_to(&self.here, &line.route) {
            Some(mut link) => {
                let asked = poller::ask_line(&self.here, &mut link, line.id).await;
                asked.is_ok() && poller::poll_line(&self.here, &mut link, line.id).await.is_ok()
            }
            None => true,
        };
        clock::catch_up(&self.here).await?;
        let answered = join_all(self.here.read(|db| db.polled_lines())?.iter().map(ask)).await;
        let unreached = answered.iter().filter(|answered| !**answered).count();
        Ok(Maintained {
            ok: true,
            complete: unreached == 0 && flush.iter().all(|line| line.queued == 0),
            phases: Phases {
                recover: serde_json::json!({"peers_asked": answered.len(), "unreachable": unreached}),
                expire: serde_json::json!({"folders_removed": files::sweep(&self.here).await?}),
                flush,
            },
        })
    }
}

/// What is known of a request. `refresh` asks the peer first, and so does a timeout that waits for its word.
async fn status_of(
    here: &LocalNode,
    id: &MessageId,
    direction: Direction,
    refresh: bool,
) -> Result<RequestStatus> {
    let request = here.read(|db| db.find_request(id.as_str(), Some(direction)))?;
    let must_ask = request.ask_until.is_some();
    let entry = here
        .read(|db| db.entry(&request.id))?
        .filter(|_| (refresh || must_ask) && request.direction == Direction::Outgoing);
    let polled =
        match entry.as_ref().and_then(|entry| Some((poller::link_to(here, &entry.line.route)?, entry))) {
            Some((mut link, entry)) if must_ask => Some(poller::ask_overdue(here, &mut link, entry).await),
            Some((mut link, entry)) => Some(poller::poll(here, &mut link, entry, Duration::ZERO).await),
            None => None,
        };
    let mut view =
        here.read(|db| db.view(db.find_request(request.id.as_str(), Some(request.direction))?, Time::now()))?;
    // A worker may have come or gone since it arrived, which only this machine can tell of its own.
    if let Some(wake) = &mut view.wake
        && (view.direction == Direction::Incoming || view.peer == LOCALHOST)
        && let Some(message) = here.read(|db| db.message(&request.id))?
    {
        wake.worker = agents::has_worker_for(here, &message)?;
    }
    Ok(RequestStatus {
        view,
        refresh: polled.as_ref().map(|polled| if polled.is_ok() { "ok" } else { "unavailable" }),
        refresh_error: polled.and_then(Result::err).map(|error| error.to_string()),
    })
}

/// Waits until one of our requests is over, `enough` holds, or `limit` has passed. It needs no daemon.
pub(super) async fn follow(
    here: &LocalNode,
    id: &MessageId,
    limit: Option<Duration>,
    enough: impl Fn(&View) -> bool,
) -> Result<View> {
    let stored = |db: &Db<'_>| db.find_request(id.as_str(), Some(Direction::Outgoing));
    let view = || here.read(|db| db.view(stored(db)?, Time::now()));
    let is_over = |view: &View| {
        let is_stuck = view.never_ran || view.timeout_persisted || view.refused_for().is_some();
        view.outcome_known || is_stuck || enough(view)
    };
    let first = view()?;
    let ended = async {
        let mut changes = here.changes();
        loop {
            let mut seen = view()?;
            // Only this request's own timeout is worth failing for.
            if seen.overdue && !is_over(&seen) {
                clock::catch_up(here).await?;
                seen = view()?;
            }
            if is_over(&seen) {
                return Ok::<_, Error>(());
            }
            if here.read(stored)?.ask_until.is_some() {
                if Box::pin(status_of(here, id, Direction::Outgoing, true)).await?.refresh_error.is_some() {
                    sleep(crate::poller::ASK_AGAIN).await;
                }
                continue;
            }
            tokio::select! {
                () = changes.next() => {}
                passed = clock::pass_next(here) => passed?,
            }
        }
    };
    let wait = async {
        if first.overdue || first.refused_for().is_some() {
            // The result may have been ready for days with nobody here to ask for it, or may fit by now.
            clock::catch_up_if_able(here).await;
            return status_of(here, id, Direction::Outgoing, !first.never_ran).await.map(drop);
        }
        let mut ended = std::pin::pin!(ended);
        tokio::select! {
            biased;
            chased = Box::pin(chase(here, id.as_str())) => chased.and(ended.await),
            ended = &mut ended => ended,
        }
    };
    timeout(limit.unwrap_or(Duration::MAX), wait).await.unwrap_or(Ok(()))?;
    view()
}

/// Does for one request what a daemon would: delivers it, then asks for news.
async fn chase(here: &LocalNode, id: &str) -> Result<()> {
    let entry = courier::deliver(here, id).await?;
    poller::follow(here, &entry, Duration::from_secs(2), || Ok(entry.may_have_arrived())).await
}
