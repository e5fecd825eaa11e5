//! `why`: one timeline for a message, sent or received, and what to do if it is stuck.

use schemars::JsonSchema;
use serde::Serialize;
use tailpost_config::{Time, WakeLevel, text};
use tailpost_protocol::outbox::{Delivery, Route, Target};
use tailpost_protocol::request::{Direction, Progress, ResultRefusal};
use tailpost_protocol::wake::{WakeState, nearest_agent};
use tailpost_protocol::work::{Attempt, Bar, Ending, HoldReason, State, Work};
use tailpost_protocol::{Code, MessageId, Result};
use tailpost_store::Mailbox;
use tailpost_store::history::Occurrence;
use tailpost_store::inbox::Message;
use tailpost_store::outbox::Entry;
use tailpost_tailnet::Node;

use super::outbox;
use crate::{Api, agents, clock};

#[derive(Debug, Serialize, JsonSchema)]
pub struct Why {
    pub id: MessageId,
    /// Its state in the inbox, or else in the outbox.
    pub state: String,
    pub timeline: Vec<Happening>,
    /// What to do, if it is stuck.
    pub next: Option<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Happening {
    pub at: Time,
    pub event: &'static str,
    pub detail: String,
}

#[derive(Default)]
pub(crate) struct Timeline(Vec<Happening>);

impl Timeline {
    pub fn add(&mut self, at: Option<Time>, event: &'static str, detail: impl Into<String>) {
        self.0.extend(at.map(|at| Happening { at, event, detail: detail.into() }));
    }
}

impl Api {
    pub async fn why(&self, typed: &str) -> Result<Why> {
        self.require_operator()?;
        clock::catch_up_if_able(&self.here).await;
        let id = match self.message(typed) {
            Err(error) if error.code == Code::NotFound => {
                // Local mail that was pruned from the inbox may still have its receipt.
                match self.here.read(|db| db.find_entry(typed)) {
                    Ok(sent)
                        if sent.line.route != Route::LOCAL
                            || self.here.read(|db| db.message(sent.id()))?.is_none() =>
                    {
                        sent.envelope.id
                    }
                    Err(other) if other.code != Code::NotFound => return Err(other),
                    _ => return Err(error),
                }
            }
            found => found?.envelope.id,
        };
        let (entry, message, mut history) =
            self.here.read(|db| Ok((db.entry(&id)?, db.message(&id)?, db.history(&id)?)))?;
        // A peer may use the id of something that we sent. That must neither hide ours nor mix with it.
        let is_namesake =
            message.as_ref().is_some_and(|message| message.sender.peer().is_some() && entry.is_some());
        let message = message.filter(|_| !is_namesake);
        history.retain(|moment| {
            !is_namesake || !matches!(moment.event, Occurrence::Wake | Occurrence::Download)
        });
        let direction = if message.is_some() { Direction::Incoming } else { Direction::Outgoing };
        let request = match self.here.read(|db| db.request(&id, direction)) {
            Err(error) if error.is_isolated() => None,
            read => read?,
        };
        let mut timeline = Timeline::default();
        if let Some(entry) = &entry {
            timeline.add(
                Some(entry.created_at),
                "sent",
                format!("to {}", outbox::outbox_row(&self.here, entry.clone()).to),
            );
        }
        if let Some(message) = &message {
            arrival(&mut timeline, message);
        }
        for moment in history {
            let times = if moment.times > 1 {
                format!(" ({} times, the last now)", moment.times)
            } else {
                String::new()
            };
            timeline.add(Some(moment.at), moment.event.into(), format!("{}{times}", moment.detail));
        }
        for entry in entry.iter().filter(|entry| entry.line.route != Route::LOCAL) {
            departure(&mut timeline, entry);
        }
        if let (Some(request), Some(entry), None) = (&request, &entry, &message) {
            responses(&mut timeline, &request.progress, entry.created_at);
        }
        if let Some(message) = &message {
            if let Some(work) = &message.work {
                claims(&mut timeline, work);
            }
            timeline.add(
                request.as_ref().and_then(|request| request.progress.timed_out_at),
                "timed_out",
                "its deadline passed",
            );
            timeline.add(message.acked_at, "done", "it is no longer pending");
        }
        let mut refusal = None;
        if let Some(request) = &request {
            let pushed;
            (refusal, pushed) = self.here.read(|db| Ok((db.refusal(request)?, db.result_entry(request)?)))?;
            way_back(&mut timeline, refusal.as_ref(), pushed.as_ref());
        }
        // Some times are kept only to the second. Within one, the order above is the order of events.
        timeline.0.sort_by_key(|happening| happening.at.whole_seconds());
        let (state, next) = match (&message, &entry) {
            (Some(message), _) => (message.state.to_string(), advice_for_received(&self.here, message)?),
            (None, entry) => {
                let entry =
                    entry.as_ref().ok_or_else(|| Code::NotFound.because("it has just been pruned"))?;
                (
                    entry.state.to_string(),
                    advice_for_sent(&self.here, entry, request.map(|request| request.progress))?,
                )
            }
        };
        let next = match refusal.filter(|refusal| !refusal.overcome) {
            Some(_) if message.is_some() => Some(format!(
                "The asker does not have the result. Once the cause is put right there, its `tailpost request wait {id}` gets it."
            )),
            Some(_) => Some(format!(
                "This machine refused the result. Once the cause is put right, `tailpost request wait {id}` asks for it again."
            )),
            None => next,
        };
        Ok(Why { id, state, timeline: timeline.0, next })
    }
}

fn advice_for_sent(mailbox: &Mailbox, entry: &Entry, progress: Option<Progress>) -> Result<Option<String>> {
    let id = entry.id();
    Ok(match entry.state {
        Delivery::Queued if has_left(mailbox, &entry.line.route.target)? => Some(format!(
            "If its machine has joined anew, run `tailpost outbox retry {id} --to MACHINE`. `outbox cancel {id}` gives it up."
        )),
        Delivery::Queued if mailbox.home.daemon_runs()? => {
            Some("It is retried by itself; `tailpost outbox flush` tries now.".into())
        }
        Delivery::Queued => {
            Some("No daemon runs here. Start `tailpost serve`, or run `tailpost outbox flush`.".into())
        }
        Delivery::Held => Some(format!(
            "It may have been sent or cancelled before the store was restored. Run `tailpost outbox retry {id}` or `outbox cancel {id}`, or release everything with `tailpost resolve --restored`."
        )),
        Delivery::Delivered if let Some(stranded) = outbox::outbox_row(mailbox, entry.clone()).stranded() => {
            Some(format!("Nobody is given it: {stranded}"))
        }
        Delivery::Delivered if progress.is_some_and(|progress| !progress.state.is_final()) => {
            Some(format!("It has no result yet; `tailpost request wait {id}` waits for one."))
        }
        Delivery::Delivered if entry.files_lapsed(Time::now()) => {
            Some("If its files are still wanted, send them again.".into())
        }
        Delivery::Delivered => None,
        _ if entry.deadline().is_some_and(|deadline| deadline <= Time::now()) => {
            Some("Its deadline has passed; send a new request.".into())
        }
        _ => Some(format!("Once the cause is put right, run `tailpost outbox retry {id}`.")),
    })
}

/// Whether the tailnet, as last seen, is without this addressee.
fn has_left(mailbox: &Mailbox, target: &Target) -> Result<bool> {
    let Target::Node(id) = target else { return Ok(false) };
    Ok(mailbox.read(|db| db.peer::<Node>(id))?.is_none())
}

fn advice_for_received(mailbox: &Mailbox, message: &Message) -> Result<Option<String>> {
    let (id, work) = (message.id(), message.work.clone().unwrap_or_default());
    if let Some(why) = message.set_aside().filter(|_| message.state != State::Done) {
        return Ok(Some(format!("It is set aside ({why}). `tailpost ack {id}` dismisses it.")));
    }
    let config = mailbox.config();
    if let Some(agent) = message.to.agent.as_ref().filter(|agent| !config.knows(agent))
        && matches!(message.state, State::Ready | State::Archived)
    {
        let near =
            nearest_agent(agent, config.agent_names()).map(|near| format!(" (the nearest is '{near}')"));
        return Ok(Some(format!(
            "This machine has no agent '{agent}'{}, so nobody is given it. Add that agent, or run `tailpost ack {id}`.",
            near.unwrap_or_default()
        )));
    }
    if message.files_lapsed(Time::now()) && message.state != State::Done {
        return Ok(Some("The offer of its files has lapsed, so ask the sender for them again.".into()));
    }
    let resolve = format!("`tailpost resolve {id}` with --requeue, --completed or --failed");
    let wake = message.wake_delivery.as_ref().map(|wake| wake.state);

    let agent = message.to.agent.as_ref().map_or_default(|agent| format!(" --agent {agent}"));
    Ok(Some(match (message.state, work.retry_at) {
        (State::Ready, _) | (State::Held, Some(_)) if message.is_out_of_time(Time::now()) => format!(
            "It is overdue, so nobody is given it. Have it done late with `tailpost resolve {id} --requeue`, answer it with `tailpost reply {id} TEXT`, or ack it."
        ),
        (State::Ready | State::Held, Some(at)) => {
            format!("It is tried again at {at}. To decide sooner, run {resolve}.")
        }
        (State::Held, None)
            if work.attempt().is_some_and(|attempt| attempt.ending == Some(Ending::Lapsed)) =>
        {
            format!("The work may still be going on. Find out, then run {resolve}.")
        }
        (State::Held, None) if work.hold.as_ref().is_some_and(|hold| hold.reason == HoldReason::Restored) => {
            format!(
                "Find out whether the work was done, then run {resolve}. `tailpost resolve --restored` releases everything."
            )
        }
        (State::Held, None) => format!("Find out whether the work was done, then run {resolve}."),
        (State::Claimed, _) => {
            format!("Its holder has given no outcome yet. To overrule it, run {resolve}.")
        }
        (State::Ready, None) if agents::has_worker_for(mailbox, message)? => {
            "A worker takes it in its turn.".into()
        }
        (State::Ready, None) if wake.is_some_and(tailpost_protocol::wake::WakeState::is_trouble) => {
            format!("Check the adapter, then run `tailpost wake {id}`.")
        }
        (State::Ready, None)
            if wake.is_some_and(tailpost_protocol::wake::WakeState::is_under_way)
                && !mailbox.home.daemon_runs()? =>
        {
            "Its wake waits for a daemon; start `tailpost serve`.".into()
        }
        (State::Ready, None)
            if let Some(agent) = &message.to.agent
                && let Some(bar) = Bar::against(&config, Some(agent), &message.sender)
                && mailbox.read(|db| db.worked_agents(&config))?.contains(agent) =>
        {
            format!("A worker passes it over, because {}; {}.", bar.cause(agent), bar.remedy(agent))
        }
        (State::Ready, None) => {
            format!("It waits for its agent: `tailpost claim{agent}`, or `tailpost ack {id}`.")
        }
        _ => return Ok(None),
    }))
}

fn arrival(timeline: &mut Timeline, message: &Message) {
    let at = Some(message.received_at);
    let owner = message.sender.peer().map(|peer| format!(" ({})", peer.owner()));
    let from_agent = message.envelope.from_agent.as_ref().map_or_default(|agent| format!("/{agent}"));
    let to = message.to.agent.as_ref().map_or_default(|agent| format!(", for @{agent}"));
    timeline.add(
        at,
        "received",
        format!("from {}{from_agent}{}{to}", message.sender.name(), owner.unwrap_or_default()),
    );
    let rule = match (&message.wake_rule, message.sender.peer()) {
        (Some(rule), _) => format!("; the rule was \"{rule}\""),
        (None, Some(_)) => "; no rule matched, so default_max applied".into(),
        (None, None) => String::new(),
    };
    let wake = &message.wake;
    timeline.add(at, "level", format!("{}, {}{rule}", wake.effective, wake.reason));
    if wake.effective == WakeLevel::Now && message.wake_delivery.is_none() {
        timeline.add(at, "wake", "the agent had no wake adapter");
    } else if message.wake_delivery.as_ref().is_some_and(|wake| wake.state == WakeState::Deferred) {
        timeline.add(at, "wake", "put off: with catch_up, it runs once the rules allow it");
    }
}

fn departure(timeline: &mut Timeline, entry: &Entry) {
    let wake = entry.wake.as_ref().map_or_default(|wake| {
        let taker = if wake.worker { "; a worker takes it" } else { "" };
        format!("; wake {}, {}{taker}", wake.effective, wake.reason)
    });
    let doubt = if entry.maybe_delivered && entry.state != Delivery::Delivered {
        "; it may have arrived"
    } else {
        ""
    };
    let attempts = text::count(entry.attempts, "attempt");
    timeline.add(
        entry.ended_at,
        entry.state.into(),
        format!("after {attempts}{}{wake}{doubt}", text::because(entry.error.as_ref())),
    );
    timeline.add(
        entry.files_lapse_at.filter(|_| entry.files_lapsed(Time::now())),
        "files",
        "their offer lapsed, with no sign that they were fetched",
    );
    if entry.state == Delivery::Queued {
        timeline.add(
            Some(Time::now()),
            "queued",
            format!("still waiting{}{doubt}", text::because(entry.error.as_ref())),
        );
    }
}

fn responses(timeline: &mut Timeline, progress: &Progress, sent_at: Time) {
    // The peer's clock is known only to a second or two.
    let mut add =
        |at: Option<Time>, event, detail: &str| timeline.add(at.map(|at| at.max(sent_at)), event, detail);
    add(progress.received_at, "receipt", "the peer has stored it");
    add(progress.started_at, "running", "the peer has started on it");
    add(progress.timed_out_at, "timed_out", "its deadline passed");
    add(progress.final_at, "outcome", progress.state.into());
}

/// What has kept a result from its asker. `pushed` is the result's entry in our outbox.
fn way_back(timeline: &mut Timeline, refusal: Option<&ResultRefusal>, pushed: Option<&Entry>) {
    if let Some(ResultRefusal { at, reason, overcome }) = refusal {
        let since = if *overcome { "; it has taken it since" } else { "" };
        timeline.add(Some(*at), "refused", format!("the asker refused the result: {reason}{since}"));
    }
    let Some(entry) = pushed else { return };
    let at = match entry.state {
        Delivery::Delivered | Delivery::Refused => None,
        Delivery::Queued => entry.error.as_ref().map(|_| Time::now()),
        _ => entry.ended_at,
    };
    timeline.add(
        at,
        "result",
        format!("{} is {}{}", entry.id(), entry.state, text::because(entry.error.as_ref())),
    );
}

fn claims(timeline: &mut Timeline, work: &Work) {
    for Attempt { number, claimed_at, lease, run, handoff, ending, ended_at, error, .. } in &work.attempts {
        timeline.add(Some(*claimed_at), "claimed", format!("attempt {number}, with a lease of {lease}"));
        if let Some(run) = run {
            let output = run.artifacts.first().and_then(|path| path.parent());
            let output = output.map_or_default(|folder| format!("; its output is in {}", folder.display()));
            timeline.add(run.started_at, "run", format!("{} started{output}", run.id));
            timeline.add(
                run.ended_at,
                "run",
                format!("{} {}{}", run.id, run.status, text::because(run.error.as_ref())),
            );
        }
        if let Some(handoff) = handoff {
            let known = [
                ("owner", &handoff.owner),
                ("thread", &handoff.thread),
                ("host", &handoff.host),
                ("marker", &handoff.marker),
            ];
            let known: String = known
                .iter()
                .filter_map(|(name, value)| Some(format!(", {name} {}", value.as_ref()?)))
                .collect();
            timeline.add(Some(handoff.at), "handoff", format!("{}{known}", handoff.state));
        }
        // The lines of the run and of the outcome already say these.
        if let Some(ending) = ending.filter(|ending| !matches!(ending, Ending::Finished | Ending::Held)) {
            timeline.add(
                *ended_at,
                "claim",
                format!("attempt {number} {ending}{}", text::because(error.as_ref())),
            );
        }
    }
    if let Some(hold) = &work.hold {
        timeline.add(Some(hold.at), "held", format!("{}: {}", hold.reason, hold.error));
    }
    if let Some(outcome) = &work.outcome {
        timeline.add(Some(outcome.at), "outcome", outcome.state.to_string());
    }
}
