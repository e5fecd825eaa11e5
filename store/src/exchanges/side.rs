//! One machine: its store, and the least of a daemon's courier, poller and server.

use std::sync::Arc;

use tailpost_config::wake::PeerCap;
use tailpost_config::{Config, Membership, NodeId, Principal, Time};
use tailpost_protocol::outbox::{Addressing, LineId, Route, Target, Verdict, backoff};
use tailpost_protocol::request::Direction;
use tailpost_protocol::{Error, MessageId, Origin, Result, Sender};

use super::link::{Half, LossyLink, Packet, PeerCall, PeerReply};
use crate::Tx;
use crate::intake::Arrival;
use crate::outbox::{Parcel, Pick};

pub struct Side<'a> {
    pub tx: Tx<'a>,
    pub config: &'a Config,
    /// The way to the other side.
    pub route: Route,
    index: usize,
    origin: Arc<Origin>,
    ends: Addressing,
    tasks: Vec<Task>,
    calls_made: u64,
}

/// What the daemon does by itself, one call at a time.
#[derive(Clone, Debug, PartialEq)]
enum Errand {
    Carry(LineId),
    Poll(MessageId),
}

struct Task {
    errand: Errand,
    /// The call that it waits for. With none, it rests.
    awaits: Option<u64>,
    /// When its wait or its rest ends.
    until: Time,
    /// Calls in a row that brought nothing.
    fruitless: u32,
    parcels: Vec<Parcel>,
}

fn node(index: usize) -> Principal {
    Principal {
        id: NodeId(format!("n{index}")),
        dns_name: format!("n{index}.ts.net"),
        ip: [100, 64, 0, u8::try_from(index).unwrap()].into(),
        membership: Membership::Member,
        user: "me@example.com".into(),
        tags: Vec::new(),
        caps: Vec::new(),
    }
}

/// The other side, as WhoIs would give it to this one.
fn origin_at(index: usize) -> Origin {
    let me = node(index);
    Origin::new(Sender::Peer(node(1 - index)), me.dns_name, me.id.wire_name())
}

/// A store may refuse, but not fail.
fn refusal(error: Error) -> Result<String> {
    if error.is_own_fault() { Err(error) } else { Ok(error.to_string()) }
}

impl<'a> Side<'a> {
    pub fn new(index: usize, tx: Tx<'a>, config: &'a Config) -> Self {
        let (me, peer) = (node(index), node(1 - index));
        let ends = Addressing {
            from_name: me.dns_name.clone(),
            from_stable: me.id.wire_name(),
            to_name: peer.dns_name.clone(),
            to_stable: peer.id.wire_name(),
            capabilities: [Addressing::TAILPOST, Addressing::REQUESTS, Addressing::PULL]
                .map(String::from)
                .into(),
            ..Addressing::default()
        };
        let route = Route { target: Target::Node(peer.id.clone()), port: config.port.get() };
        let origin = Arc::new(origin_at(index));
        Self { tx, config, route, index, origin, ends, tasks: Vec::new(), calls_made: 0 }
    }

    /// Does what is due, and gives the time at which something next is.
    pub fn handle_time(&mut self, link: &mut LossyLink, now: Time) -> Result<Option<Time>> {
        while self.tx.next_due()?.is_some_and(|(_, at)| at <= now) {
            self.tx.handle_due(self.config, now)?;
        }
        let errands = self.errands()?;
        self.tasks.retain(|task| task.awaits.is_some() || errands.contains(&task.errand));
        for errand in errands {
            if self.tasks.iter().all(|task| task.errand != errand) {
                self.tasks.push(Task { errand, awaits: None, until: now, fruitless: 0, parcels: Vec::new() });
            }
        }
        let mut tasks = std::mem::take(&mut self.tasks);
        for task in tasks.iter_mut().filter(|task| task.until <= now) {
            match task.awaits {
                Some(_) => {
                    self.finish(task, PeerReply::Failed(504, "no answer in time".into()), link, now)?
                }
                None => self.start(task, link, now)?,
            }
        }
        self.tasks = tasks;
        let due = self.tx.next_due()?.map(|(_, at)| at);
        Ok(self.tasks.iter().map(|task| task.until).chain(due).min())
    }

    pub fn handle_packet(&mut self, packet: Packet, link: &mut LossyLink, now: Time) -> Result<()> {
        match packet.body {
            Half::Call(call) => {
                let body = Half::Reply(self.serve(call, now)?);
                link.send(Packet { to: 1 - self.index, number: packet.number, body }, now);
            }
            Half::Reply(reply) => {
                if let Some(place) = self.tasks.iter().position(|task| task.awaits == Some(packet.number)) {
                    let mut task = self.tasks.remove(place);
                    self.finish(&mut task, reply, link, now)?;
                    self.tasks.push(task);
                }
            }
        }
        Ok(())
    }

    fn errands(&self) -> Result<Vec<Errand>> {
        let mut errands: Vec<_> = self.tx.busy_lines()?.iter().map(|line| Errand::Carry(line.id)).collect();
        for line in self.tx.polled_lines()? {
            errands.extend(
                self.tx.polled(line.id, i64::MAX, u32::MAX)?.into_iter().map(|(_, id)| Errand::Poll(id)),
            );
        }
        Ok(errands)
    }

    fn start(&mut self, task: &mut Task, link: &mut LossyLink, now: Time) -> Result<()> {
        let connects = link.connects(self.index, now);
        let call = match &task.errand {
            Errand::Carry(line) if connects => {
                task.parcels = self.tx.take_parcels(*line, &self.ends, &Pick::default(), now)?;
                match task.parcels.as_slice() {
                    [] => None,
                    [Parcel { uploads: Some(_), json, .. }] => Some(PeerCall::Prepare(json.clone())),
                    parcels => {
                        Some(PeerCall::Deliver(parcels.iter().map(|parcel| parcel.json.clone()).collect()))
                    }
                }
            }
            Errand::Poll(id) if connects => Some(self.poll_for(id)?),
            Errand::Carry(line) => {
                self.tx.unreached(*line, "unreachable", now)?;
                None
            }
            Errand::Poll(id) => {
                self.tx.asked_in_vain(self.config, id, false, now)?;
                None
            }
        };
        match call {
            Some(call) => task.await_reply(self.call(call, link, now), now),
            None => task.rest(false, now),
        }
        Ok(())
    }

    fn finish(&mut self, task: &mut Task, reply: PeerReply, link: &mut LossyLink, now: Time) -> Result<()> {
        let has_gained = match (&task.errand, reply) {
            (Errand::Carry(_), PeerReply::Prepared) => {
                let parcel = &task.parcels[0];
                if self.tx.release_parcel(&parcel.id, now)? {
                    let number = self.call(PeerCall::Deliver(vec![parcel.json.clone()]), link, now);
                    task.await_reply(number, now);
                    return Ok(());
                }
                true
            }
            (Errand::Carry(line), reply) => {
                let verdicts = match reply {
                    PeerReply::Verdicts(verdicts) => verdicts,
                    PeerReply::Failed(status, error) => {
                        vec![Verdict::of_failure(status, error); task.parcels.len()]
                    }
                    reply => panic!("{reply:?} answers no delivery"),
                };
                self.tx.settle(*line, &task.parcels, &verdicts, now)?;
                verdicts.iter().all(|verdict| verdict.setback().is_none())
            }
            (Errand::Poll(id), reply) => self.take_polled(id, reply, link, now)?,
        };
        task.rest(has_gained, now);
        Ok(())
    }

    /// Gives whether the poll brought news.
    fn take_polled(
        &mut self,
        id: &MessageId,
        reply: PeerReply,
        link: &mut LossyLink,
        now: Time,
    ) -> Result<bool> {
        let has_answered = matches!(reply, PeerReply::Latest(_) | PeerReply::Failed(404, _));
        let mut is_news = false;
        match reply {
            PeerReply::Latest(Some(json)) => {
                let arrival = Arrival::polled(origin_at(self.index), &json, self.config, now)?;
                is_news = !self.tx.accept(self.config, &arrival, now)?.duplicate;
            }
            PeerReply::Failed(404, _) if !self.tx.is_queued(id)? => self.tx.stop_polling(id)?,
            _ => {}
        }
        if is_news && self.tx.find_request(id.as_str(), Some(Direction::Outgoing))?.progress.state.is_final()
        {
            // Asking past the result tells the peer that it need not be pushed.
            let call = self.poll_for(id)?;
            self.call(call, link, now);
        }
        self.tx.asked_in_vain(self.config, id, has_answered, now)?;
        Ok(is_news)
    }

    fn poll_for(&self, id: &MessageId) -> Result<PeerCall> {
        let after = self.tx.find_request(id.as_str(), Some(Direction::Outgoing))?.progress.seq;
        Ok(PeerCall::Poll { id: id.clone(), after })
    }

    /// Gives the call's number.
    fn call(&mut self, call: PeerCall, link: &mut LossyLink, now: Time) -> u64 {
        self.calls_made += 1;
        link.send(Packet { to: 1 - self.index, number: self.calls_made, body: Half::Call(call) }, now);
        self.calls_made
    }

    fn serve(&mut self, call: PeerCall, now: Time) -> Result<PeerReply> {
        let config = self.config;
        Ok(match call {
            PeerCall::Deliver(envelopes) => {
                let arrivals: Vec<_> = envelopes.iter().map(|json| self.arrival(json, now)).collect();
                let mut verdicts = Vec::new();
                for result in self.tx.accept_all(config, &arrivals, now)? {
                    verdicts.push(match result {
                        Ok(accepted) => Verdict::Delivered(accepted.wake),
                        Err(error) => Verdict::Refused(refusal(error)?),
                    });
                }
                PeerReply::Verdicts(verdicts)
            }
            PeerCall::Prepare(json) => {
                let arrival = self.arrival(&json, now)?;
                match self.tx.attempt(|tx| tx.prepare(config, &arrival, now))? {
                    Ok(_) => PeerReply::Prepared,
                    Err(error) => PeerReply::Failed(409, refusal(error)?),
                }
            }
            PeerCall::Poll { id, after } => match self.tx.request(&id, Direction::Incoming)? {
                Some(request) => {
                    self.tx.confirm_polled(&id, after, now)?;
                    PeerReply::Latest(request.latest.map(|json| json.get().into()))
                }
                None => PeerReply::Failed(404, "request not found".into()),
            },
        })
    }

    fn arrival(&self, json: &str, now: Time) -> Result<Arrival> {
        let mut arrival = Arrival::new(self.config, &self.origin, PeerCap::UNCAPPED, json.as_bytes(), now)?;
        arrival.reply_port = Some(self.route.port);
        Ok(arrival)
    }
}

impl Task {
    fn await_reply(&mut self, number: u64, now: Time) {
        self.awaits = Some(number);
        self.until = now + LossyLink::PATIENCE;
    }

    fn rest(&mut self, has_gained: bool, now: Time) {
        self.awaits = None;
        self.fruitless = if has_gained { 0 } else { self.fruitless + 1 };
        self.until = if has_gained { now } else { now + backoff(self.fruitless, None, 1.0) };
    }
}
