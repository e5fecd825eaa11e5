//! Yobiru's records and ledger, stored as ours. Nothing that is imported wakes anyone.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;
use tailpost_config::wake::{AgentStatus, Decision, PeerCap, Recipient};
use tailpost_config::{AgentName, Config, Membership, NodeId, Principal, Time, WakeLevel};

use crate::files::{Attached, Snapped};
use crate::inbox::{Message, State};
use crate::intake::Arrival;
use crate::outbox::{Delivery, Route, Target};
use crate::request::{Direction, Request};
use crate::{Code, Envelope, MessageId, Origin, Result, Sender, Tx};

/// An `inbox/ID.json`. Old ones lack the keys that are optional here.
#[derive(Deserialize)]
pub struct OldRecord {
    envelope: Box<RawValue>,
    pub received: OldReceived,
    wake_delivery: Option<OldWake>,
    acked_at: Option<Time>,
}

#[derive(Deserialize)]
pub struct OldReceived {
    pub at: Time,
    node: Option<String>,
    agent: Option<AgentName>,
    agent_status: Option<AgentStatus>,
    pub peer: OldPeer,
    pub wake: Option<Decision>,
}

#[derive(Deserialize)]
pub struct OldPeer {
    pub ip: IpAddr,
    pub node: String,
    #[serde(default)]
    pub tags: Vec<String>,
    pub user: Option<String>,
    pub stable_id: Option<NodeId>,
    pub dns_name: Option<String>,
}

#[derive(Deserialize)]
struct OldWake {
    adapter: String,
    ok: bool,
    attempts: u32,
    at: Time,
}

impl OldRecord {
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json)
            .map_err(|error| Code::BadEnvelope.because(format!("it is not an inbox record: {error}")))
    }

    pub fn receiver(&self) -> String {
        let to = || {
            Envelope::parse(self.envelope.get().as_bytes())
                .map(|(envelope, _)| envelope.to)
                .unwrap_or_default()
        };
        self.received.node.clone().unwrap_or_else(to)
    }
}

/// A row of the ledger's `requests`, with its responses.
pub struct OldRequest {
    pub id: MessageId,
    pub incoming: bool,
    pub peer: String,
    port: u16,
    envelope: String,
    pub record: Option<String>,
    submission: Option<String>,
    timed_out_at: Option<String>,
    /// Each with whether it still had to be pushed.
    responses: Vec<(String, bool)>,
}

impl OldRequest {
    pub fn responses_received(&self) -> Vec<MessageId> {
        let received = self.responses.iter().filter(|_| !self.incoming);
        received.filter_map(|(json, _)| Some(Envelope::parse(json.as_bytes()).ok()?.0.id)).collect()
    }

    /// The tokens and files of a pull request of ours that was never committed.
    pub fn unsent_uploads(&self) -> Result<Vec<(String, Snapped)>> {
        let (envelope, _) = Envelope::parse(self.envelope.as_bytes())?;
        let unsent = !self.incoming && self.delivery() == Delivery::Queued && envelope.deadline().is_some();
        let uploads = envelope.uploads().iter().filter(|_| unsent).cloned();
        Ok(uploads
            .map(|u| (u.token, Snapped { name: u.name, size: u.size, sha256: u.sha256, mime: u.mime }))
            .collect())
    }

    fn delivery(&self) -> Delivery {
        match self.submission.as_deref() {
            _ if !self.responses.is_empty() => Delivery::Delivered,
            Some("accepted") => Delivery::Delivered,
            Some("rejected") => Delivery::Refused,
            _ => Delivery::Queued,
        }
    }
}

pub struct Ledger {
    pub requests: Vec<OldRequest>,
}

impl Ledger {
    /// Reads a copy made in our own home, because even a reader of a WAL database writes beside it.
    pub fn read(path: &Path, home: &crate::Home) -> Result<Option<Self>> {
        if !path.exists() {
            return Ok(None);
        }
        let folder = tempfile::tempdir_in(home.state())?;
        for (from, to) in [(path.to_owned(), "ledger"), (path.with_extension("sqlite3-wal"), "ledger-wal")] {
            if from.exists() {
                std::io::copy(
                    &mut fs_err::File::open(from)?,
                    &mut crate::home::private().open(folder.path().join(to))?,
                )?;
            }
        }
        let connection = rusqlite::Connection::open(folder.path().join("ledger"))?;
        let db = crate::Db::of(&connection, home);
        let responses = "SELECT envelope, delivered_at IS NULL FROM response_outbox WHERE request_id = ?1 AND ?2
            UNION ALL SELECT envelope, 0 FROM response_events WHERE request_id = ?1 AND NOT ?2 UNION ALL SELECT ?3, 0 WHERE ?3 != ''";
        let sql = "SELECT id, direction = 'incoming', peer, port, envelope, record, submission, timed_out_at, latest FROM requests ORDER BY rowid";
        let requests = db.all(sql, [], |row| {
            let (id, incoming): (MessageId, bool) = (row.parse(0)?, row.get(1)?);
            let responses =
                db.all(responses, (&id, incoming, row.str(8)?), |row| Ok((row.get(0)?, row.get(1)?)))?;
            let (peer, port, envelope, record) = (row.get(2)?, row.get(3)?, row.get(4)?, row.get(5)?);
            Ok(OldRequest {
                id,
                incoming,
                peer,
                port,
                envelope,
                record,
                submission: row.get(6)?,
                timed_out_at: row.get(7)?,
                responses,
            })
        })?;
        Ok(Some(Self { requests }))
    }
}

fn arrival(config: &Config, peer: Principal, receiver: String, json: &str, at: Time) -> Result<Arrival> {
    let (envelope, json) = Envelope::parse(json.as_bytes())?;
    let origin = Arc::new(Origin::new(Sender::Peer(peer), receiver, String::new()));
    Ok(Arrival::judged(config, &origin, PeerCap::UNCAPPED, envelope, json, at))
}

impl Tx<'_> {
    /// Gives the message, and whether it is new here.
    pub fn import_message(
        &mut self,
        config: &Config,
        record: &OldRecord,
        peer: Principal,
    ) -> Result<(Message, bool)> {
        let received = &record.received;
        let mut arrival = arrival(config, peer, record.receiver(), record.envelope.get(), received.at)?;
        if let Some(known) = self.message(arrival.id())? {
            let is_same =
                known.state == State::Pruned || crate::envelope::same_value(known.json.get(), &arrival.json);
            return is_same.then_some((known, false)).ok_or_else(crate::intake::conflict);
        }
        if let Some(status) = received.agent_status {
            arrival.to = Recipient { agent: received.agent.clone(), status };
        }
        let wake = received.wake.clone().unwrap_or(Decision::as_requested(WakeLevel::Batch));
        let state = if wake.effective == WakeLevel::None { State::Archived } else { State::Ready };
        let seq = self.insert(&arrival, state, &wake, received.at)?.ok_or_else(crate::intake::conflict)?;
        if let Some(acked_at) = record.acked_at {
            self.move_to(&self.message_at(seq)?, State::Done, acked_at)?;
            self.run("UPDATE downloads SET due_at = NULL WHERE seq = ?1", [seq])?;
        }
        if let Some(old) = &record.wake_delivery {
            let (state, error) =
                if old.ok { ("delivered", None) } else { ("failed", Some("it failed under Yobiru")) };
            self.run(
                "INSERT INTO wakes (seq, agent, state, adapter, attempts, tries_left, due_at, at, error) VALUES (?1, ?2, ?3, ?4, ?5, 0, 0, ?6, ?7)",
                (seq, arrival.agent(), state, &old.adapter, old.attempts, old.at.millis(), error),
            )?;
        }
        let message = self.message_at(seq)?;
        message.require_whole().map(|()| (message, true))
    }

    /// `peer` is whom an outgoing one asked. If it is new, gives how many responses were queued.
    pub fn import_request(
        &mut self,
        config: &Config,
        old: &OldRequest,
        peer: Option<NodeId>,
        now: Time,
    ) -> Result<Option<u32>> {
        let direction = if old.incoming { Direction::Incoming } else { Direction::Outgoing };
        if self.request(&old.id, direction)?.is_some() {
            return Ok(None);
        }
        let (envelope, json) = Envelope::parse(old.envelope.as_bytes())?;
        let deadline =
            envelope.deadline().ok_or_else(|| Code::BadEnvelope.because("it is not a tracked request"))?;
        let message = self.message(&old.id)?.filter(|_| old.incoming);
        let node = peer.or_else(|| Some(message.as_ref()?.sender.peer()?.id.clone()));
        let node = node.ok_or_else(|| Code::NotFound.because("its inbox record is missing"))?;
        let route = Route { target: Target::Node(node.clone()), port: old.port };
        let mut responses = old
            .responses
            .iter()
            .map(|(json, unsent)| Ok((Envelope::parse(json.as_bytes())?, *unsent)))
            .collect::<Result<Vec<_>>>()?;
        responses.sort_by_key(|((response, _), _)| response.response.map(|answering| answering.seq));

        let mut request = Request::new(&old.id, direction, deadline);
        old.timed_out_at
            .iter()
            .filter_map(|at| at.parse().ok())
            .for_each(|at| request.progress.handle_timeout(at));
        for ((response, json), unsent) in responses {
            let Some(answering) = response.response else { continue };
            if unsent && !envelope.is_pull() {
                self.queue_response(config, &route, &response, &json, now)?;
                request.notes.queued.push(response.id.clone());
            }
            if !old.incoming {
                let (dns_name, ip) = (old.peer.clone(), IpAddr::from([0, 0, 0, 0]));
                let peer = Principal {
                    id: node.clone(),
                    dns_name,
                    ip,
                    membership: Membership::Member,
                    user: String::new(),
                    tags: Vec::new(),
                    caps: Vec::new(),
                };
                let arrival = arrival(config, peer, envelope.from.clone(), &json, response.ts)?;
                self.insert(
                    &arrival,
                    State::Response,
                    &Decision::as_requested(WakeLevel::None),
                    response.ts,
                )?;
            }
            if request.progress.handle_response(&response.id, answering.state, answering.seq, response.ts) {
                request.latest = Some(RawValue::from_string(json)?);
            }
        }
        let is_over =
            if old.incoming { request.progress.has_ended() } else { request.progress.state.is_final() };
        request.due_at = request.due_at.filter(|_| !is_over);
        self.save_request(&request)?;
        match message {
            Some(message) if request.progress.state.is_final() && message.state != State::Done => {
                self.move_to(&message, State::Done, now)?
            }
            Some(message) if request.progress.started_at.is_some() && message.state == State::Ready => {
                self.hold_started(&message, "it was running under Yobiru", now)?
            }
            Some(_) => {}
            None => {
                let line = self.line_to(&route, "mail")?;
                let seq = self.enqueue(line, &envelope, &json, deadline, envelope.ts)?;
                // Yobiru may have sent it as it stands, so it must not be addressed anew.
                self.run(
                    "UPDATE outbox SET maybe_delivered = ?2 WHERE seq = ?1",
                    (seq, old.delivery() != Delivery::Refused),
                )?;
                match old.delivery() {
                    Delivery::Delivered => self.delivered(&old.id, None, now)?,
                    Delivery::Refused => {
                        self.end(&old.id, Delivery::Refused, Some("the peer refused it under Yobiru"), now)?
                    }
                    _ => {}
                }
            }
        }
        // Whatever would not read back is left behind, and named.
        self.view(self.find_request(old.id.as_str(), Some(direction))?, now)?;
        Ok(Some(u32::try_from(request.notes.queued.len()).unwrap_or(u32::MAX)))
    }

    pub fn import_offer(
        &mut self,
        id: &MessageId,
        target: &Target,
        files: &Attached,
        expires: Option<Time>,
    ) -> Result<()> {
        self.offer(id, target, files, true)?;
        self.run("UPDATE offers SET expires_at = ?2 WHERE id = ?1", (id, expires.map(Time::millis))).map(drop)
    }
}
