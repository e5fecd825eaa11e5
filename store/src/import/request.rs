//! Storing a request of Yobiru's ledger, or what has become of it there since the last import.

use std::net::IpAddr;

use serde_json::value::RawValue;
use tailpost_config::wake::Decision;
use tailpost_config::{Config, Membership, NodeId, Principal, Time, WakeLevel};
use tailpost_protocol::outbox::{Delivery, LineKind, Route, Target};
use tailpost_protocol::request::{Direction, Request};
use tailpost_protocol::work::State;
use tailpost_protocol::{Code, Envelope, Result, unreadable_json};

use super::ledger::{OldRequest, OldResponse};
use super::{Change, arrival};
use crate::Tx;
use crate::inbox::Message;

#[derive(Default)]
pub struct ImportedRequest {
    pub change: Change,
    /// How many of its responses are now in the outbox.
    pub queued: u32,
}

struct Response<'a> {
    envelope: Envelope,
    json: String,
    old: &'a OldResponse,
}

/// Each once, in the order in which they were made.
fn responses(old: &OldRequest) -> Result<Vec<Response<'_>>> {
    let mut all: Vec<Response<'_>> = Vec::new();
    for old in &old.responses {
        let (envelope, json) = Envelope::parse(old.json.as_bytes())?;
        if all.iter().all(|other| other.envelope.id != envelope.id) {
            all.push(Response { envelope, json, old });
        }
    }
    all.sort_by_key(|response| response.envelope.response.map(|answering| answering.seq));
    Ok(all)
}

impl Response<'_> {
    fn is_final(&self) -> bool {
        self.envelope.response.is_some_and(|answering| answering.state.is_final())
    }

    /// Gives whether it is now the latest.
    fn apply_to(&self, request: &mut Request) -> Result<bool> {
        let (Envelope { id, ts, .. }, Some(answering)) = (&self.envelope, self.envelope.response) else {
            return Ok(false);
        };
        let is_latest = request.progress.handle_response(id, answering.state, answering.seq, *ts);
        if is_latest {
            request.latest = Some(RawValue::from_string(self.json.clone()).map_err(unreadable_json)?);
        }
        Ok(is_latest)
    }
}

impl Tx<'_> {
    /// A request that Yobiru was asked. Its inbox record must have been imported.
    pub fn import_incoming(
        &mut self,
        config: &Config,
        old: &OldRequest,
        acked_at: Option<Time>,
        now: Time,
    ) -> Result<ImportedRequest> {
        let missing = || Code::NotFound.because("its inbox record is missing");
        let message = self.message(&old.id)?.ok_or_else(missing)?;
        if message.state == State::Pruned {
            return Ok(ImportedRequest::default());
        }
        let target = Target::Node(message.sender.peer().ok_or_else(missing)?.id.clone());
        let (route, responses) = (Route { target, port: old.port }, responses(old)?);
        let mut request = self.tracking(&message.envelope, Direction::Incoming)?;
        let (before, mut queued) = (request.progress.clone(), 0);
        if let (Some(ours), Some(theirs)) =
            (&before.final_response_id, responses.iter().find(|it| it.is_final()))
            && *ours != theirs.envelope.id
        {
            return Err(Code::Conflict.because("it has another result here, which stays"));
        }
        for response in responses {
            let id = &response.envelope.id;
            if response.apply_to(&mut request)? && response.old.is_unsent && !message.envelope.is_pull() {
                self.queue_response(config, &route, &response.envelope, &response.json, now)?;
                request.notes.queued.push(id.clone());
                queued += 1;
            } else if !response.old.is_unsent
                && self.entry(id)?.is_some_and(|it| it.state == Delivery::Queued)
            {
                self.delivered(id, None, now)?;
            }
        }
        old.add_times_to(&mut request.progress);
        request.due_at = request.due_at.filter(|_| !request.progress.has_ended());
        let change = Change::of(request.row == 0, request.progress != before);
        if change != Change::Nothing {
            self.save_request(&request)?;
            self.view(self.find_request(old.id.as_str(), Some(Direction::Incoming))?, now)?;
            let has_started_there = request.progress.started_at.is_some() && before.started_at.is_none();
            if request.progress.state.is_final() {
                self.import_ack(config, &message, acked_at.unwrap_or(now))?;
            } else if has_started_there && message.state == State::Ready {
                self.hold_started(&message, "it was running under Yobiru", now)?;
            }
        }
        Ok(ImportedRequest { change, queued })
    }

    /// A request that Yobiru put to `peer`.
    pub fn import_outgoing(
        &mut self,
        config: &Config,
        old: &OldRequest,
        peer: &NodeId,
        now: Time,
    ) -> Result<ImportedRequest> {
        let (envelope, json) = Envelope::parse(old.envelope.as_bytes())?;
        let mut request = self.tracking(&envelope, Direction::Outgoing)?;
        let (is_new, before) = (request.row == 0, request.progress.clone());
        let mut unseen = Vec::new();
        for response in responses(old)? {
            match self.message(&response.envelope.id)? {
                // The request was imported before, and has been pruned.
                Some(Message { state: State::Pruned, .. }) if is_new => return Ok(ImportedRequest::default()),
                Some(_) => {}
                None => unseen.push(response),
            }
        }
        for response in unseen {
            let answerer = Principal {
                id: peer.clone(),
                dns_name: old.peer.clone(),
                ip: IpAddr::from([0, 0, 0, 0]),
                membership: Membership::Member,
                user: String::new(),
                tags: Vec::new(),
                caps: Vec::new(),
            };
            let at = response.old.received_at.unwrap_or(response.envelope.ts);
            let arrival = arrival(config, answerer, envelope.from.clone(), &response.json, at)?;
            self.insert(&arrival, State::Response, &Decision::as_requested(WakeLevel::None), at)?;
            response.apply_to(&mut request)?;
        }
        old.add_times_to(&mut request.progress);
        if request.progress.state.is_final() {
            (request.due_at, request.poll, request.ask_until) = (None, None, None);
        }
        if is_new || request.progress != before {
            self.save_request(&request)?;
        }
        if is_new {
            let line =
                self.line_to(&Route { target: Target::Node(peer.clone()), port: old.port }, LineKind::Mail)?;
            let seq = self.enqueue(line, &envelope, &json, request.deadline, envelope.ts)?;
            // Yobiru may have sent it as it stands, so it must not be addressed anew.
            let sql = "UPDATE outbox SET maybe_delivered = ?2 WHERE seq = ?1";
            self.run(sql, (seq, old.delivery() != Delivery::Refused))?;
        }
        let has_moved = match (old.delivery(), self.find_entry(old.id.as_str())?.state) {
            (Delivery::Delivered, here) if here != Delivery::Delivered => {
                self.delivered(&old.id, None, now).map(|()| true)
            }
            (Delivery::Refused, Delivery::Queued) => self
                .end(&old.id, Delivery::Refused, Some("the peer refused it under Yobiru"), now)
                .map(|()| true),
            _ => Ok(false),
        }?;
        // Whatever would not read back is left behind, and named.
        self.view(self.find_request(old.id.as_str(), Some(Direction::Outgoing))?, now)?;
        Ok(ImportedRequest { change: Change::of(is_new, has_moved || request.progress != before), queued: 0 })
    }

    /// What is known here of a request, which may be nothing yet.
    fn tracking(&self, envelope: &Envelope, direction: Direction) -> Result<Request> {
        let deadline =
            envelope.deadline().ok_or_else(|| Code::BadEnvelope.because("it is not a tracked request"))?;
        let known = self.request(&envelope.id, direction)?;
        Ok(known.unwrap_or_else(|| Request::new(&envelope.id, direction, deadline)))
    }
}
