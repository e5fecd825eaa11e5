//! Asks peers for the responses that they cannot push.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{Request, request};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::value::RawValue;
use tailpost_config::Time;
use tailpost_protocol::envelope::Dialect;
use tailpost_protocol::outbox::{LineId, Route, Target, backoff};
use tailpost_protocol::request::Direction;
use tailpost_protocol::{Code, Error, MessageId, Origin, Result, bug};
use tailpost_store::Mailbox;
use tailpost_store::intake::Arrival;
use tailpost_store::outbox::Entry;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::LocalNode;
use crate::courier::News;
use crate::link::{ANSWER, Failure, Link};
use crate::tasks::joined;

const HOLD: Duration = Duration::from_secs(25);
/// Long polls to one peer. With the sweep of any further requests, that makes eight connections.
const HELD_AT_ONCE: usize = 7;
/// How long a push request's receipt gets to come by itself.
const PUSH_GRACE: Duration = Duration::from_secs(1);

/// How long a peer gets to say what became of an overdue request, and the pause before it is asked again.
const LAST_WORD: Duration = Duration::from_secs(5);
pub(crate) const ASK_AGAIN: Duration = Duration::from_millis(500);

/// What one poll brought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Polled {
    News,
    Nothing,
    /// There is no more to learn.
    Over,
}

#[derive(Deserialize)]
struct PollAnswer {
    request: Latest,
}

#[derive(Deserialize)]
struct Latest {
    #[serde(default)]
    outcome_known: bool,
    response: Option<Box<RawValue>>,
}

fn is_tailpost(entry: &Entry) -> bool {
    entry.envelope.dialect() == Dialect::Tailpost
}

/// Only a tailpost peer is given the query.
fn ask_about(entry: &Entry, query: &str) -> request::Builder {
    let query = if is_tailpost(entry) { format!("?{query}") } else { String::new() };
    Request::get(format!("/requests/{}{query}", entry.id()))
}

/// Says something about a request to a tailpost peer. Nothing here depends on its being heard.
async fn tell(link: &mut Link, entry: &Entry, query: &str) {
    if is_tailpost(entry) {
        let _ = link.call(ask_about(entry, query), Body::empty(), Duration::from_secs(2)).await;
    }
}

/// A way to the peer that a route leads to, unless that is this machine.
pub fn link_to(here: &LocalNode, route: &Route) -> Option<Link> {
    let Target::Node(node) = &route.target else { return None };
    Some(Link::new(here, node, route.port))
}

/// Asks once what became of a request. A tailpost peer holds the answer up to `hold` for news.
pub(crate) async fn poll(
    mailbox: &Mailbox,
    link: &mut Link,
    entry: &Entry,
    hold: Duration,
) -> Result<Polled> {
    let id = entry.id().clone();
    let stored = || mailbox.read(|db| db.find_request(entry.id().as_str(), Some(Direction::Outgoing)));
    let before = stored()?;
    if before.progress.state.is_final() {
        return Ok(Polled::Over);
    }
    let query = format!("after={}&wait={}", before.progress.seq, hold.as_secs());
    let answer = match link.call(ask_about(entry, &query), Body::empty(), hold + ANSWER).await {
        Ok(answer) => answer,
        Err(failure @ Failure::TooLarge(_)) => {
            let error = Code::TooLarge.because(failure);
            return refuse_result(mailbox, link, entry, &error).await.and(Err(error));
        }
        Err(failure) => return Err(Code::Unreachable.because(failure)),
    };
    if answer.status == 404 && entry.state != tailpost_protocol::outbox::Delivery::Queued {
        mailbox.write(move |tx| tx.stop_polling(&id)).await?;
        return Err(Code::NotFound.because("the peer does not know this request"));
    }
    let status = answer.json::<PollAnswer>().filter(|_| answer.status == 200);
    let latest = status.ok_or_else(|| Code::Refused.because(answer.complaint()))?.request;
    let Some(response) = latest.response else { return Ok(Polled::Nothing) };
    let origin = link.origin().await?;
    if let Err(error) = take_polled(mailbox, origin, link.port(), response.get()).await {
        if !before.stands_refused() {
            tracing::warn!(request = %id, %error, "a response was refused");
        }
        // A fault of the store is no verdict on the result, and may name paths.
        if latest.outcome_known && error.is_isolated() && !error.is_own_fault() {
            refuse_result(mailbox, link, entry, &error).await?;
        }
        return Err(error);
    }
    let after = stored()?.progress;
    if after.state.is_final() && (!entry.envelope.is_pull() || before.stands_refused()) {
        // Asking past the result tells the peer that it has arrived, and need not be pushed.
        tell(link, entry, &format!("after={}&wait=0", after.seq)).await;
    }
    Ok(match () {
        () if after.state.is_final() => Polled::Over,
        () if after.seq > before.progress.seq => Polled::News,
        () => Polled::Nothing,
    })
}

async fn take_polled(mailbox: &Mailbox, origin: Origin, port: u16, response: &str) -> Result<()> {
    let mut arrival = Arrival::polled(origin, response, &mailbox.config(), Time::now())?;
    arrival.reply_port = Some(port);
    mailbox.change(move |tx, config, now| tx.accept(config, &arrival, now)).await.map(drop)
}

/// Tells the peer why its result was not taken, and records that here.
async fn refuse_result(mailbox: &Mailbox, link: &mut Link, entry: &Entry, why: &Error) -> Result<()> {
    let (id, reason) = (entry.id().clone(), why.to_string());
    // First, because whoever waits here stops as soon as the refusal is stored.
    tell(link, entry, &format!("refused={}", utf8_percent_encode(&reason, NON_ALPHANUMERIC))).await;
    mailbox.change(move |tx, config, now| tx.refuse_result(config, &id, &reason, now)).await
}

/// Asks about an overdue request. Its timeout is stored if there is no result, or no more use in trying.
pub(crate) async fn ask_overdue(mailbox: &Mailbox, link: &mut Link, entry: &Entry) -> Result<Polled> {
    let polled = timeout(LAST_WORD, poll(mailbox, link, entry, Duration::ZERO)).await.unwrap_or_else(|_| {
        link.close();
        Err(Code::Unreachable.because("no answer in time"))
    });
    let has_answered = polled.as_ref().err().is_none_or(|error| error.code == Code::NotFound);
    asked_in_vain(mailbox, vec![entry.id().clone()], has_answered).await.and(polled)
}

/// Does that for a line's overdue requests. If the peer is away, one try stands for all.
pub(crate) async fn ask_line(mailbox: &Mailbox, link: &mut Link, line: LineId) -> Result<()> {
    let ids = mailbox.read(|db| db.to_ask(line))?;
    for id in &ids {
        let entry = mailbox.read(|db| db.find_entry(id.as_str()))?;
        if ask_overdue(mailbox, link, &entry).await.is_err_and(|error| error.code == Code::Unreachable) {
            return asked_in_vain(mailbox, ids, false).await;
        }
    }
    Ok(())
}

async fn asked_in_vain(mailbox: &Mailbox, ids: Vec<MessageId>, has_answered: bool) -> Result<()> {
    mailbox
        .change(move |tx, config, now| {
            ids.iter().try_for_each(|id| tx.asked_in_vain(config, id, has_answered, now))
        })
        .await
}

/// Polls one request until it is over or `wanted` says no. Pauses grow to `longest_pause`. Safe to drop.
pub(crate) async fn follow(
    here: &LocalNode,
    entry: &Entry,
    longest_pause: Duration,
    wanted: impl Fn() -> Result<bool>,
) -> Result<()> {
    let Some(mut link) = link_to(here, &entry.line.route) else { return Ok(()) };
    let (mut returned, mut idle) = (News::of(&entry.line.route.target, &here.signals.returned), 0);
    while wanted()? {
        let started = Instant::now();
        let polled = tokio::select! {
            polled = poll(here, &mut link, entry, HOLD) => polled,
            () = returned.settled() => {
                link.close();
                continue;
            }
        };
        match polled {
            Ok(Polled::Over) => break,
            Err(error) if error.code == Code::NotFound => break,
            Ok(Polled::News) => idle = 0,
            Ok(Polled::Nothing) if started.elapsed() >= HOLD / 2 => idle = 0,
            _ => {
                idle += 1;
                tokio::select! {
                    () = sleep(backoff(idle, None, rand::random()).min(longest_pause)) => {}
                    () = returned.settled() => idle = 0,
                }
            }
        }
    }
    Ok(())
}

/// Polls each of a line's requests once. It stops when the peer cannot be reached.
pub(crate) async fn poll_line(mailbox: &Mailbox, link: &mut Link, line: LineId) -> Result<Polled> {
    let (mut before, mut result) = (i64::MAX, Polled::Nothing);
    while let Some((row, id)) = mailbox.read(|db| db.polled(line, before, 1))?.pop() {
        before = row;
        let Ok(entry) = mailbox.read(|db| db.find_entry(id.as_str())) else { continue };
        match poll(mailbox, link, &entry, Duration::ZERO).await {
            Err(error) if error.code == Code::Unreachable => return Err(error),
            Ok(Polled::News | Polled::Over) => result = Polled::News,
            _ => {}
        }
    }
    Ok(result)
}

/// What is done for a line's requests.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Job {
    /// A long poll of one of them.
    Follow(MessageId),
    /// Short polls of those that are too many for that.
    Sweep,
    AskOverdue,
}

/// The daemon's task.
pub async fn dispatch(here: LocalNode) -> Result<()> {
    let mut changed = here.signals.requests.subscribe();
    let (mut tasks, mut jobs) = (JoinSet::new(), HashSet::<(LineId, Job)>::new());
    loop {
        for line in here.read(|db| db.polled_lines())? {
            let newest = here.read(|db| db.polled(line.id, i64::MAX, 8))?;
            for (_, id) in newest {
                let held = jobs
                    .iter()
                    .filter(|(other, job)| *other == line.id && matches!(job, Job::Follow(_)))
                    .count();
                let follow = (line.id, Job::Follow(id));
                let job = if held < HELD_AT_ONCE || jobs.contains(&follow) {
                    follow
                } else {
                    (line.id, Job::Sweep)
                };
                if jobs.insert(job.clone()) {
                    tasks.spawn(work_apart(here.clone(), line.route.clone(), job));
                }
            }
        }
        for line in here.read(|db| db.lines_to_ask())? {
            if jobs.insert((line.id, Job::AskOverdue)) {
                tasks.spawn(work_apart(here.clone(), line.route, (line.id, Job::AskOverdue)));
            }
        }
        // Under load requests change with every commit, and none of this is that urgent.
        sleep(Duration::from_millis(10)).await;
        tokio::select! {
            _ = changed.changed() => {}

            Some(ended) = tasks.join_next() => drop(jobs.remove(&joined(ended)?)),
        }
    }
}

/// Whatever goes wrong with one request, the others go on.
async fn work_apart(here: LocalNode, route: Route, (line, job): (LineId, Job)) -> (LineId, Job) {
    if let Err(error) = work(&here, &route, line, &job).await {
        tracing::warn!(%error, "a request could not be followed");
        sleep(Duration::from_secs(10)).await;
    }
    (line, job)
}

async fn work(here: &LocalNode, route: &Route, line: LineId, job: &Job) -> Result<()> {
    let Some(mut link) = link_to(here, route) else {
        return Err(bug("a request on this machine is marked for polling, which cannot be"));
    };
    match job {
        Job::Follow(id) => {
            let entry = here.read(|db| db.find_entry(id.as_str()))?;
            let request = here.read(|db| db.request(id, Direction::Outgoing))?;
            if !entry.envelope.is_pull() && !request.is_some_and(|request| request.has_been_pushed_to()) {
                sleep(PUSH_GRACE).await;
            }
            let wanted = || {
                Ok(here
                    .read(|db| db.request(id, Direction::Outgoing))?
                    .is_some_and(|request| request.poll.is_some()))
            };
            follow(here, &entry, Duration::MAX, wanted).await
        }
        Job::AskOverdue => {
            ask_line(here, &mut link, line).await?;
            sleep(ASK_AGAIN).await;
            Ok(())
        }
        Job::Sweep => {
            let (mut returned, mut idle) = (News::of(&route.target, &here.signals.returned), 0);
            loop {
                tokio::select! {
                    () = sleep(backoff(idle + 2, None, rand::random())) => {}
                    () = returned.settled() => idle = 0,
                }
                if here.read(|db| db.polled(line, i64::MAX, 8))?.len() <= HELD_AT_ONCE {
                    return Ok(());
                }
                idle = if poll_line(here, &mut link, line).await == Ok(Polled::News) { 0 } else { idle + 1 };
            }
        }
    }
}
