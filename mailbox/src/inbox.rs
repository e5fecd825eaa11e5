//! Received messages: finding them, listing them, and moving them between states.

use rusqlite::params;
use serde::Serialize;
use serde_json::value::RawValue;
use tailpost_config::wake::{AgentStatus, Decision, Recipient};
use tailpost_config::{AgentName, Time, WakeLevel};

use crate::account::Charge;
use crate::aside::Faults;
use crate::envelope::Offered;
use crate::intake::WakeReport;
use crate::request::Direction;
use crate::store::{Json, Row};
use crate::wakes::Wake;
use crate::work::Work;
use crate::{Cause, Code, Db, Envelope, MessageId, Result, Sender, Tx};

/// Where a message stands as work.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Ready,
    Claimed,
    /// It waits for a person's decision.
    Held,
    Done,
    /// Its wake level is `none`.
    Archived,
    /// Not work, and never listed: a response to one of our requests.
    Response,
    /// Only its id and a hash are left, so that a repeat is still known.
    Pruned,
}

impl State {
    pub const PENDING: &[Self] = &[Self::Ready, Self::Claimed, Self::Held];
    pub const LISTED: &[Self] = &[Self::Ready, Self::Claimed, Self::Held, Self::Done, Self::Archived];

    pub fn is_pending(self) -> bool {
        Self::PENDING.contains(&self)
    }
}

#[derive(Clone, Debug)]
pub struct Message {
    /// Its place in the order of arrival. Never reused.
    pub seq: i64,
    pub envelope: Envelope,
    /// The envelope as it arrived.
    pub json: Box<RawValue>,
    pub sender: Sender,
    /// This node's name at the time.
    pub receiver: String,
    pub received_at: Time,
    pub to: Recipient,
    pub state: State,
    pub wake: Decision,
    /// The rule of `wake_policy.peers` that matched.
    pub wake_rule: Option<String>,
    pub wake_delivery: Option<Wake>,
    pub acked_at: Option<Time>,
    /// For a tracked request: when it is overdue on this machine.
    pub deadline: Option<Time>,
    /// It has files, and all of them are here and verified.
    pub files_fetched: bool,
    /// Where its files go, while some are missing.
    unfetched_in: Option<std::path::PathBuf>,
    /// `None` until it is claimed or has an outcome.
    pub work: Option<Work>,
    /// The port of the sender's own daemon, if it said.
    pub reply_port: Option<u16>,
    /// Why some of it cannot be read. Those parts are blank here.
    pub fault: Option<String>,
    /// Why it could not be advanced.
    pub(crate) stuck: Option<String>,
    /// The sender has answered that it no longer offers the files.
    pub(crate) files_withdrawn: bool,
    pub(crate) charge: Charge,
}

const SELECT: &str =
    "SELECT m.seq, m.envelope, o.identity, o.receiver, m.received_at, l.agent, m.agent_status,
        l.state, l.wake, m.wake_reason, m.wake_rule, m.acked_at, w.state, w.adapter, w.attempts, w.at, w.error, w.receipt,
        d.fetched, k.record, k.token, k.due_at,
        m.id, m.reply_port, d.lapsed, o.sender, octet_length(m.envelope), d.charged, m.unheeded,
        (SELECT why FROM set_aside WHERE id = m.id AND kind = 'message'),
        (SELECT deadline FROM requests WHERE id = m.id AND direction = 'incoming')
    FROM messages m CROSS JOIN lanes l ON l.id = m.lane LEFT JOIN origins o ON o.id = m.origin
    LEFT JOIN wakes w ON w.seq = m.seq LEFT JOIN downloads d ON d.seq = m.seq
    LEFT JOIN work k ON k.seq = m.seq";

impl Message {
    fn read(row: &Row<'_>, home: &crate::Home) -> Result<Self> {
        let (id, received_at): (MessageId, _) = (row.parse(22)?, row.time(4)?);
        let mut faults = Faults::default();
        let (envelope, json) = read_envelope(row, &id, received_at, &mut faults)?;
        let reason = faults.or_none(row.get::<Option<String>>(9)).flatten();
        let reason = reason.map_or(Decision::AS_REQUESTED.into(), Into::into);
        let status = faults.or_none(row.parse(6)).unwrap_or(AgentStatus::Unknown);
        let files_fetched = row.count(18)? > 0;
        Ok(Self {
            seq: row.get(0)?,
            json,
            sender: faults.or_none(row.json(2)).unwrap_or_else(|| Sender::Source("unreadable".into())),
            receiver: faults.or_none(row.get(3)).unwrap_or_default(),
            received_at,
            to: Recipient { agent: row.maybe(5)?, status },
            state: row.parse(7)?,
            wake: Decision { requested: envelope.wake.unwrap_or_default(), effective: row.parse(8)?, reason },
            wake_rule: faults.or_none(row.get(10)).flatten(),
            acked_at: row.maybe_time(11)?,
            deadline: row.maybe_time(30)?.or(envelope.deadline()).filter(|_| envelope.request.is_some()),
            wake_delivery: faults.or_none(Wake::read(row, 12)).flatten(),
            files_fetched,
            unfetched_in: (!files_fetched && envelope.file_count() > 0)
                .then(|| home.message_dir(&id).join("files")),
            work: faults
                .or_none(Work::read(row, 19))
                .flatten()
                .map(|work| work.in_folder(&home.message_dir(&id))),
            reply_port: row.get(23).unwrap_or_default(),
            files_withdrawn: row.count(24)? > 0,
            charge: Charge {
                sender: row.str(25).unwrap_or_default().into(),
                bytes: row.get(26)?,
                files: row.count(27)?.cast_signed(),
                unheeded: row.count(28)? > 0,
            },
            stuck: row.get(29)?,
            fault: faults.0,
            envelope,
        })
    }

    /// Why it is set aside, if it is.
    pub fn set_aside(&self) -> Option<&str> {
        self.fault.as_deref().or(self.stuck.as_deref())
    }

    /// Fails if some of it cannot be read, since nothing must then be done on the strength of the rest.
    pub fn require_whole(&self) -> Result<()> {
        let Some(fault) = &self.fault else { return Ok(()) };
        Err(Cause::Row
            .because(fault)
            .hint(format!("it is set aside; `tailpost ack {}` dismisses it", self.id())))
    }

    /// How many of its files are here. A file gets its name only once it is verified.
    pub fn files_here(&self) -> usize {
        let Some(folder) = &self.unfetched_in else { return self.envelope.file_count() };
        self.envelope.attachments().iter().filter(|file| folder.join(&file.name).is_file()).count()
    }

    /// Whether files are missing that their sender no longer offers.
    pub fn files_lapsed(&self, now: Time) -> bool {
        let has_expired = |file: &Offered| self.end_of_offer(file).is_some_and(|at| now > at);
        !self.files_fetched && (self.files_withdrawn || self.envelope.offered().iter().any(has_expired))
    }

    /// An offer lasts from its delivery. A response's `expires` is by its sender's clock, and so is one that
    /// had passed on arrival, so of those only the length counts.
    fn end_of_offer(&self, file: &Offered) -> Option<Time> {
        let written: Time = file.expires.as_ref()?.parse().ok()?;
        if self.envelope.response.is_some() || written <= self.received_at {
            return Some(self.received_at + written.since(self.envelope.ts));
        }
        Some(written)
    }

    pub fn id(&self) -> &MessageId {
        &self.envelope.id
    }

    /// The sender as an address. A pull requester goes by its stable name.
    pub fn sender_name(&self) -> String {
        if self.envelope.is_pull() { self.sender.key() } else { self.sender.name() }
    }

    /// Whether tailpost itself made it. Any other mail from this machine names its agent.
    pub fn is_notice(&self) -> bool {
        self.sender == Sender::Local && self.envelope.from_agent.is_none()
    }

    /// Whether it is a request whose deadline has passed.
    pub fn is_past_deadline(&self, now: Time) -> bool {
        self.deadline.is_some_and(|deadline| now >= deadline)
    }

    /// Whether its deadline keeps it from being handed out.
    pub fn is_out_of_time(&self, now: Time) -> bool {
        self.is_past_deadline(now) && !self.outlasts_deadline()
    }

    pub(crate) fn outlasts_deadline(&self) -> bool {
        self.work.as_ref().is_some_and(|work| work.outlasts_deadline)
    }

    /// The agent's name in the store, which is empty for nobody.
    pub fn agent(&self) -> &str {
        self.to.agent.as_ref().map_or("", AgentName::as_str)
    }

    pub fn wake_report(&self) -> WakeReport {
        WakeReport {
            no_adapter: self.wake.effective == WakeLevel::Now && self.wake_delivery.is_none(),
            unknown_agent: self.to.status == AgentStatus::Unknown,
            ..self.wake.clone().into()
        }
    }
}

/// The envelope and its text, or as much of them as can be read.
fn read_envelope(
    row: &Row<'_>,
    id: &MessageId,
    at: Time,
    faults: &mut Faults,
) -> Result<(Envelope, Box<RawValue>)> {
    let read = row.json::<Envelope>(1).and_then(|envelope| {
        if envelope.id == *id { Ok(envelope) } else { Err(Cause::Row.because("its envelope has another id")) }
    });
    let envelope = match faults.or_none(read) {
        Some(envelope) if let Some(json) = faults.or_none(row.json(1)) => return Ok((envelope, json)),
        Some(envelope) => Envelope { ext: None, ..envelope },
        None => Envelope::blank(id.clone(), at),
    };
    let json = RawValue::from_string(envelope.to_json())?;
    Ok((envelope, json))
}

/// Which messages a listing wants.
#[derive(Clone, Debug)]
pub struct Filter {
    pub agent: Option<AgentName>,
    pub states: Vec<State>,
}

/// How many of an agent's messages are in one state.
#[derive(Clone, Debug, Serialize)]
pub struct Count {
    pub agent: Option<AgentName>,
    pub state: State,
    pub count: u64,
}

/// Bounds on what one read holds in memory.
pub(crate) const PAGE_ROWS: u32 = 256;
pub(crate) const PAGE_BYTES: usize = 2 << 20;
/// Senders choose agents' names, and so the number of lanes. Past this many, a listing reads in order instead.
const MOST_MERGED: u32 = 64;

impl Db<'_> {
    pub fn message(&self, id: &MessageId) -> Result<Option<Message>> {
        self.one(&format!("{SELECT} WHERE m.id = ?1"), [id], |row| Message::read(&row, self.1))
    }

    pub fn message_at(&self, seq: i64) -> Result<Message> {
        self.one(&format!("{SELECT} WHERE m.seq = ?1"), [seq], |row| Message::read(&row, self.1))?
            .ok_or_else(|| Cause::Row.because(format!("message {seq} is missing from the store")))
    }

    /// A message's envelope as it is stored, whether or not that can be read.
    pub(crate) fn stored_text(&self, seq: i64) -> Result<String> {
        let sql = "SELECT CAST(envelope AS BLOB) FROM messages WHERE seq = ?1";
        let bytes = self.one(sql, [seq], |row| row.get::<Vec<u8>>(0))?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// The message whose id is `typed`, or starts with it.
    pub fn find_message(&self, typed: &str) -> Result<Message> {
        let found = self.complete_id("messages", typed)?.map(|id| self.message(&id)).transpose()?.flatten();
        if let Some(gone) = found.as_ref().filter(|message| message.state == State::Pruned) {
            return Err(Code::NotFound.because(format!("{} has been pruned", gone.id())));
        }
        if found.is_none()
            && let Ok(sent) = self.find_entry(typed)
        {
            let (id, request) = (sent.id(), self.request(sent.id(), Direction::Outgoing).ok().flatten());
            let hint = match request.and_then(|request| request.progress.final_response_id) {
                Some(result) => format!("`show` and `fetch` take its result's id, {result}"),
                None => format!("see `tailpost why {id}`"),
            };
            return Err(Code::NotFound.because(format!("{id} was sent from here, not received")).hint(hint));
        }
        found.ok_or_else(|| {
            Code::NotFound
                .because(format!("no message here has the id '{typed}'"))
                .hint("`tailpost inbox` lists what was received, and `tailpost outbox` what was sent")
        })
    }

    /// The next messages after the cursor, oldest first. An empty page is the end.
    pub fn inbox_page(&self, filter: &Filter, after: i64, limit: u32) -> Result<Vec<Message>> {
        let sql = format!("{SELECT} WHERE m.seq IN ({}) ORDER BY m.seq", self.selection(filter, "ASC")?);
        let params = params![
            filter.agent.as_ref().map(AgentName::as_str),
            Json(&filter.states),
            after,
            limit.min(PAGE_ROWS)
        ];
        let mut bytes = 0;
        self.readable_until(
            &sql,
            params,
            |row| Message::read(&row, self.1),
            |message| {
                bytes += message.json.get().len();
                bytes > PAGE_BYTES
            },
        )
    }

    /// The cursor from which a listing shows only the newest `count`.
    pub fn inbox_tail(&self, filter: &Filter, count: u32) -> Result<i64> {
        let sql = format!("SELECT coalesce(min(seq), 1) - 1 FROM ({})", self.selection(filter, "DESC")?);
        let params = params![filter.agent.as_ref().map(AgentName::as_str), Json(&filter.states), 0, count];
        Ok(self.one(&sql, params, |row| row.get(0))?.unwrap_or(0))
    }

    /// The cursor of the newest message.
    pub fn last_seq(&self) -> Result<i64> {
        Ok(self.one("SELECT coalesce(max(seq), 0) FROM messages", [], |row| row.get(0))?.unwrap_or(0))
    }

    pub fn inbox_counts(&self) -> Result<Vec<Count>> {
        self.all_readable(
            "SELECT agent, state, sum(count) FROM lanes WHERE count > 0 GROUP BY agent, state",
            [],
            |row| Ok(Count { agent: row.maybe(0)?, state: row.parse(1)?, count: row.count(2)? }),
        )
    }

    /// A query for the first ?4 messages of agent ?1 in the states ?2, after ?3.
    fn selection(&self, filter: &Filter, order: &str) -> Result<String> {
        let lanes = format!(
            "{} AND l.state IN (SELECT value FROM json_each(?2))",
            if filter.agent.is_some() { "l.agent = ?1" } else { "?1 IS NULL" }
        );
        let sql = format!("SELECT 1 FROM lanes l WHERE {lanes} AND l.count > 0 LIMIT 1 OFFSET {MOST_MERGED}");
        let params = (filter.agent.as_ref().map(AgentName::as_str), Json(&filter.states));
        Ok(if self.one(&sql, params, |_| Ok(()))?.is_some() {
            format!(
                "SELECT hit.seq FROM messages hit NOT INDEXED CROSS JOIN lanes l NOT INDEXED ON l.id = hit.lane
                WHERE hit.seq > ?3 AND {lanes} ORDER BY hit.seq {order} LIMIT ?4"
            )
        } else {
            // This reads no more than ?4 from each lane.
            format!(
                "SELECT hit.seq FROM lanes l CROSS JOIN messages hit ON hit.seq IN (
                    SELECT seq FROM messages INDEXED BY messages_by_lane WHERE lane = l.id AND seq > ?3 ORDER BY seq {order} LIMIT ?4)
                WHERE l.count > 0 AND {lanes} ORDER BY hit.seq {order} LIMIT ?4"
            )
        })
    }
}

impl Tx<'_> {
    /// Changes a message's state. `message` must have been read in this transaction.
    pub(crate) fn move_to(&mut self, message: &Message, state: State, now: Time) -> Result<()> {
        let whose = (message.to.agent.as_ref(), message.wake.effective);
        self.change_lane(message.seq, whose, (message.state, state), (state == State::Done).then_some(now))?;
        self.book(&message.charge, message.state, -1)?;
        self.book(&message.charge, state, 1)
    }

    /// The part of a move that leaves the sender's account alone.
    pub(crate) fn change_lane(
        &mut self,
        seq: i64,
        (agent, wake): (Option<&AgentName>, WakeLevel),
        (from, to): (State, State),
        acked_at: Option<Time>,
    ) -> Result<()> {
        let (from, to) = (self.lane_row(agent, from, wake)?, self.lane_row(agent, to, wake)?);
        self.run(
            "UPDATE messages SET lane = ?2, acked_at = ?3 WHERE seq = ?1",
            (seq, to, acked_at.map(Time::millis)),
        )?;
        self.count(from, -1);
        self.count(to, 1);
        Ok(())
    }

    /// Changes what a message counts for, in the state that it is in.
    pub(crate) fn recharge(&mut self, message: &Message, charge: &Charge) -> Result<()> {
        self.run(
            "UPDATE messages SET unheeded = 1 WHERE seq = ?1 AND ?2",
            (message.seq, charge.unheeded && !message.charge.unheeded),
        )?;
        self.run("UPDATE downloads SET charged = ?2 WHERE seq = ?1", (message.seq, charge.files))?;
        self.book(&message.charge, message.state, -1)?;
        self.book(charge, message.state, 1)
    }

    /// Keeps a message counting as pending, though tailpost itself has finished with it.
    pub(crate) fn leave_unheeded(&mut self, seq: i64) -> Result<()> {
        let message = self.message_at(seq)?;
        self.recharge(&message, &Charge { unheeded: true, ..message.charge.clone() })
    }
}
