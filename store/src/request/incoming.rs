//! The answerer's side: receipts, progress, results and timeouts.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use tailpost_config::wake::AgentStatus;
use tailpost_config::{Config, Period, Time, WakeLevel};
use tailpost_protocol::envelope::{Answering, Attached, Dialect, Ext, RequestState, Transport, too_large};
use tailpost_protocol::outbox::{Delivery, Route, Target};
use tailpost_protocol::request::{Direction, Request, ResultRefusal};
use tailpost_protocol::{Code, Envelope, Hint, MessageId, Result, Sender, unreadable_json};

use crate::Tx;
use crate::inbox::Message;
use crate::intake::Arrival;
use crate::restore::unused_number;

/// What a response says.
#[derive(Clone, Debug)]
pub struct Answer {
    pub state: RequestState,
    pub text: String,
    pub links: Vec<String>,
    pub files: Option<Attached>,
    /// Where this machine keeps its own copies of them.
    pub kept: Vec<std::path::PathBuf>,
}

impl Answer {
    pub fn new(state: RequestState, text: impl Into<String>) -> Self {
        Self { state, text: text.into(), links: Vec::new(), files: None, kept: Vec::new() }
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Responded {
    pub id: MessageId,
    pub response_id: MessageId,
    pub state: RequestState,
    pub transport: Transport,
    /// It is on disk, where the asker can poll for it.
    pub stored: bool,
    /// It is also in the outbox, to be pushed.
    pub queued: bool,
    /// The same result had been given before.
    pub replayed: bool,
    pub late: bool,
}

/// A request and its two ends, whether it has just arrived or has been read back.
struct Asked<'a> {
    envelope: &'a Envelope,
    sender: &'a Sender,
    receiver: &'a str,
}

impl<'a> From<&'a Message> for Asked<'a> {
    fn from(message: &'a Message) -> Self {
        Self { envelope: &message.envelope, sender: &message.sender, receiver: &message.receiver }
    }
}

const TIMED_OUT: &str = "No result by the deadline. Whether the work ran, or still will, is unknown.";

/// Why a request that has only just come is already overdue.
pub(crate) fn late_on_arrival(envelope: &Envelope, now: Time) -> String {
    let age = Period::seconds(now.since(envelope.ts).as_secs());
    format!(
        "By the receiver's clock the request was {age} old when it arrived, which is past its deadline. \
         Unless it waited that long to be sent, one of the two machines' clocks is wrong."
    )
}

impl Tx<'_> {
    /// Starts tracking a request that has just been stored. Gives the result, if it is refused outright.
    pub(crate) fn open_incoming(
        &mut self,
        config: &Config,
        arrival: &Arrival,
        deadline: Time,
        may_be_repeat: bool,
        now: Time,
    ) -> Result<Option<Answer>> {
        let asked = Asked {
            envelope: &arrival.envelope,
            sender: &arrival.origin.sender,
            receiver: &arrival.origin.receiver,
        };
        let mut request = Request::new(&asked.envelope.id, Direction::Incoming, deadline);
        request.notes.least_seq = may_be_repeat.then(|| unused_number(0, now));
        let receipt = Answer::new(
            RequestState::Received,
            "The request is stored. That does not mean that work has begun.",
        );
        self.emit(config, &asked, &mut request, &receipt, now)?;
        if now >= deadline {
            let timeout = Answer::new(RequestState::TimedOut, late_on_arrival(asked.envelope, now));
            self.emit(config, &asked, &mut request, &timeout, now)?;
        }
        self.save_request(&request)?;
        if arrival.to.status == AgentStatus::Unknown {
            let guess = arrival.nearest_agent.as_ref().map(|near| format!(" Did you mean '{near}'?"));
            let text = format!("The receiving machine has no such agent.{}", guess.unwrap_or_default());
            return Ok(Some(Answer::new(RequestState::Rejected, text)));
        }
        if !config.agent(arrival.to.agent.as_ref()).allow_replies {
            let text = "This agent is not allowed to answer, so it was not asked.";
            return Ok(Some(Answer::new(RequestState::Blocked, text)));
        }
        Ok(None)
    }

    pub(super) fn incoming_due(&mut self, config: &Config, request: &mut Request, now: Time) -> Result<()> {
        request.due_at = None;
        match self.message(&request.id)? {
            Some(message) if !request.progress.has_ended() => {
                if message.envelope.request.is_none() {
                    message.require_whole()?;
                }
                let timeout = Answer::new(RequestState::TimedOut, TIMED_OUT);
                self.emit(config, &(&message).into(), request, &timeout, now).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// The tracking of a received message, if it is a request.
    pub(crate) fn incoming(&self, message: &Message) -> Result<Option<Request>> {
        message
            .envelope
            .request
            .as_ref()
            .map_or(Ok(None), |_| self.request(message.id(), Direction::Incoming))
    }

    /// Makes the next response to a request. It leaves the message's own state to the caller.
    pub(crate) fn answer(
        &mut self,
        config: &Config,
        message: &Message,
        answer: &Answer,
        now: Time,
    ) -> Result<Responded> {
        message.require_whole()?;
        let id = message.id();
        // An import or a salvage may have brought the message without its tracking.
        let untracked = |deadline| {
            let mut request = Request::new(id, Direction::Incoming, deadline);
            request.notes.least_seq = Some(unused_number(0, now));
            request
        };
        let mut request = self
            .incoming(message)?
            .or_else(|| message.envelope.deadline().map(untracked))
            .ok_or_else(|| {
                Code::WrongState
                    .because(format!("{id} is not a tracked request"))
                    .hint(Hint::Reply(id.clone()))
            })?;
        let asked = Asked::from(message);
        let replayed = request.progress.state.is_final();
        let response_id = if replayed {
            same_result(&request, answer)?
        } else if answer.state == RequestState::Running
            && (now >= request.deadline || request.progress.has_ended())
        {
            return Err(Code::WrongState
                .because(format!("{id} has timed out, so it takes no more progress"))
                .hint("a final result is still accepted, and is marked late"));
        } else {
            // Checked before the timeout is written, so that a refusal changes nothing.
            response(config, &asked, &request, answer, now)?;
            if now >= request.deadline && !request.progress.has_ended() {
                self.emit(
                    config,
                    &asked,
                    &mut request,
                    &Answer::new(RequestState::TimedOut, TIMED_OUT),
                    now,
                )?;
            }
            let response_id = self.emit(config, &asked, &mut request, answer, now)?;
            self.save_request(&request)?;
            response_id
        };
        Ok(Responded {
            id: id.clone(),
            queued: self.entry(&response_id)?.is_some_and(|entry| entry.state == Delivery::Queued),
            response_id,
            state: answer.state,
            transport: message.envelope.transport(),
            stored: true,
            replayed,
            late: request.progress.is_late(request.deadline),
        })
    }

    /// An asker that polls for news after the latest response has all that it needs of them.
    pub fn confirm_polled(&mut self, id: &MessageId, after: i64, now: Time) -> Result<()> {
        let request = self.request(id, Direction::Incoming)?;
        let Some(mut request) = request.filter(|request| request.is_confirmed_by(after)) else {
            return Ok(());
        };
        request.notes.refusal =
            self.refusal(&request)?.map(|refusal| ResultRefusal { overcome: true, ..refusal });
        for response in std::mem::take(&mut request.notes.queued) {
            if let Some(entry) = self.entry(&response)?.filter(|entry| entry.state != Delivery::Delivered) {
                self.delivered(entry.id(), None, now)?;
            }
        }
        self.save_request(&request)
    }

    /// Records a response, and sends it along the route that the request came by.
    fn emit(
        &mut self,
        config: &Config,
        asked: &Asked<'_>,
        request: &mut Request,
        answer: &Answer,
        now: Time,
    ) -> Result<MessageId> {
        let (envelope, json) = response(config, asked, request, answer, now)?;
        request.progress.handle_response(&envelope.id, answer.state, request.next_seq(), envelope.ts);
        request.due_at = request.due_at.filter(|_| !request.progress.has_ended());
        let target = asked.sender.peer().map_or(Target::Local, |peer| Target::Node(peer.id.clone()));
        if let Some(files) = &answer.files {
            self.offer(&envelope.id, &target, files, asked.envelope.is_pull())?;
        }
        match &asked.envelope.request {
            _ if target == Target::Local => {
                self.accept(config, &Arrival::own(config, &envelope, now), now)?;
            }
            Some(asking) if !asked.envelope.is_pull() => {
                self.queue_response(
                    config,
                    &Route { target, port: asking.reply_port.get() },
                    &envelope,
                    &json,
                    now,
                )?;
                request.notes.queued.push(envelope.id.clone());
            }
            _ => {}
        }
        request.latest = Some(RawValue::from_string(json).map_err(unreadable_json)?);
        Ok(envelope.id)
    }
}

/// The next response's envelope. It is final as made, since a polled copy must equal a pushed one.
fn response(
    config: &Config,
    asked: &Asked<'_>,
    request: &Request,
    answer: &Answer,
    now: Time,
) -> Result<(Envelope, String)> {
    // Only a tailpost asker writes our stable name, or takes `ext`.
    let is_tailpost = asked.envelope.dialect() == Dialect::Tailpost || asked.sender.peer().is_none();
    let mut envelope = Envelope {
        from: if is_tailpost { asked.envelope.to.clone() } else { asked.receiver.into() },
        to: asked.envelope.from.clone(),
        kind: Some(answer.state.kind().into()),
        text: Some(answer.text.clone()),
        reply_to: Some(request.id.clone()),
        wake: Some(WakeLevel::None),
        agent: asked.envelope.from_agent.clone(),
        from_agent: asked.envelope.agent.clone(),
        response: Some(Answering { state: answer.state, seq: request.next_seq() }),
        ..Envelope::new(now)
    };
    if is_tailpost && !answer.links.is_empty() {
        envelope.ext = Some(Box::new(Ext { links: answer.links.clone(), ..Ext::default() }));
    } else if !answer.links.is_empty() {
        envelope.text = Some(format!("{}\n{}", answer.text, answer.links.join("\n")));
    }
    if let Some(files) = &answer.files {
        envelope.fetch = Some(files.offered());
        let expires = (!asked.envelope.is_pull()).then(|| now + files.ttl);
        envelope.locate_files(asked.receiver, config.port.get(), expires);
    }
    let json = envelope.to_json();
    // Our own short notices must go out even under a tiny limit.
    if json.len() > config.max_msg_bytes.max(2048) {
        return Err(too_large(config));
    }
    Ok((envelope, json))
}

/// The stored result's id, if `answer` repeats it.
fn same_result(request: &Request, answer: &Answer) -> Result<MessageId> {
    let stored: Envelope = serde_json::from_str(request.latest.as_deref().map_or("null", RawValue::get))
        .map_err(unreadable_json)?;
    let files = |offered: &[tailpost_protocol::envelope::Offered]| {
        offered.iter().map(|f| (f.name.clone(), f.sha256.clone())).collect::<Vec<_>>()
    };
    let offered = answer.files.as_ref().map_or_default(Attached::offered);
    let stored_links = stored.ext.iter().flat_map(|ext| &ext.links).map(String::as_str);
    let said = |text, links: Vec<&str>| [vec![text], links].concat().join("\n");
    let same_words = said(stored.text(), stored_links.collect())
        == said(&answer.text, answer.links.iter().map(String::as_str).collect());
    if request.progress.state == answer.state && same_words && files(stored.offered()) == files(&offered) {
        return Ok(stored.id);
    }
    Err(Code::Conflict
        .because(format!("{} already has a different final result ({})", request.id, request.progress.state))
        .hint("a result cannot be changed; send a new message to correct it"))
}
