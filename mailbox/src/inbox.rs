//! Received messages: finding them, listing them, and moving them between states.

use rusqlite::params;
use serde::Serialize;
use serde_json::value::RawValue;
use tailpost_config::wake::{Decision, Recipient};
use tailpost_config::{AgentName, Time, WakeLevel};

use crate::intake::WakeReport;
use crate::request::Direction;
use crate::store::{Json, Row};
use crate::wakes::Wake;
use crate::work::Work;
use crate::{Code, Db, Envelope, MessageId, Result, Sender, Tx};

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
    /// It has files, and all of them are here and verified.
    pub files_fetched: bool,
    /// `None` until it is claimed or has an outcome.
    pub work: Option<Work>,
}

const SELECT: &str =
    "SELECT m.seq, m.envelope, o.identity, o.receiver, m.received_at, l.agent, m.agent_status,
        l.state, l.wake, m.wake_reason, m.wake_rule, m.acked_at, w.state, w.adapter, w.attempts, w.at, w.error, w.receipt,
        d.fetched, k.record, k.token, k.due_at
    FROM messages m CROSS JOIN lanes l ON l.id = m.lane CROSS JOIN origins o ON o.id = m.origin
    LEFT JOIN wakes w ON w.seq = m.seq LEFT JOIN downloads d ON d.seq = m.seq
    LEFT JOIN work k ON k.seq = m.seq";

impl Message {
    fn read(row: &Row<'_>, home: &crate::Home) -> Result<Self> {
        let envelope: Envelope = row.json(1)?;
        let reason = row.get::<Option<String>>(9)?.map_or(Decision::AS_REQUESTED.into(), Into::into);
        Ok(Self {
            seq: row.get(0)?,
            json: row.json(1)?,
            sender: row.json(2)?,
            receiver: row.get(3)?,
            received_at: row.time(4)?,
            to: Recipient { agent: row.maybe(5)?, status: row.parse(6)? },
            state: row.parse(7)?,
            wake: Decision { requested: envelope.wake.unwrap_or_default(), effective: row.parse(8)?, reason },
            wake_rule: row.get(10)?,
            acked_at: row.maybe_time(11)?,
            wake_delivery: Wake::read(row, 12)?,
            files_fetched: row.count(18)? > 0,
            work: Work::read(row, 19)?.map(|work| work.in_folder(&home.message_dir(&envelope.id))),
            envelope,
        })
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
        self.envelope.deadline().is_some_and(|deadline| now >= deadline)
    }

    /// The agent's name in the store, which is empty for nobody.
    pub fn agent(&self) -> &str {
        self.to.agent.as_ref().map_or("", AgentName::as_str)
    }

    pub fn wake_report(&self) -> WakeReport {
        let no_adapter = self.wake.effective == WakeLevel::Now && self.wake_delivery.is_none();
        WakeReport { effective: self.wake.effective, reason: self.wake.reason.clone(), no_adapter }
    }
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

impl Db<'_> {
    pub fn message(&self, id: &MessageId) -> Result<Option<Message>> {
        self.one(&format!("{SELECT} WHERE m.id = ?1"), [id], |row| Message::read(&row, self.1))
    }

    pub fn message_at(&self, seq: i64) -> Result<Message> {
        self.one(&format!("{SELECT} WHERE m.seq = ?1"), [seq], |row| Message::read(&row, self.1))?
            .ok_or_else(|| Code::Storage.because(format!("message {seq} is missing from the store")))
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
            let (id, request) = (sent.id(), self.request(sent.id(), Direction::Outgoing)?);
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
        let sql = format!("{SELECT} WHERE m.seq IN ({}) ORDER BY m.seq", merge_lanes("ASC"));
        let params = params![
            filter.agent.as_ref().map(AgentName::as_str),
            Json(&filter.states),
            after,
            limit.min(PAGE_ROWS)
        ];
        let mut bytes = 0;
        self.until(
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
        let sql = format!("SELECT coalesce(min(seq), 1) - 1 FROM ({})", merge_lanes("DESC"));
        let params = params![filter.agent.as_ref().map(AgentName::as_str), Json(&filter.states), 0, count];
        Ok(self.one(&sql, params, |row| row.get(0))?.unwrap_or(0))
    }

    /// The cursor of the newest message.
    pub fn last_seq(&self) -> Result<i64> {
        Ok(self.one("SELECT coalesce(max(seq), 0) FROM messages", [], |row| row.get(0))?.unwrap_or(0))
    }

    pub fn inbox_counts(&self) -> Result<Vec<Count>> {
        self.all(
            "SELECT agent, state, sum(count) FROM lanes WHERE count > 0 GROUP BY agent, state",
            [],
            |row| Ok(Count { agent: row.maybe(0)?, state: row.parse(1)?, count: row.count(2)? }),
        )
    }
}

/// The first ?4 messages of agent ?1 in the states ?2, after ?3. It reads no more than that from each lane.
fn merge_lanes(order: &str) -> String {
    format!(
        "SELECT hit.seq FROM lanes l CROSS JOIN messages hit ON hit.seq IN (
            SELECT seq FROM messages INDEXED BY messages_by_lane
            WHERE lane = l.id AND seq > ?3 ORDER BY seq {order} LIMIT ?4)
        WHERE l.count > 0 AND (?1 IS NULL OR l.agent = ?1) AND l.state IN (SELECT value FROM json_each(?2))
        ORDER BY hit.seq {order} LIMIT ?4"
    )
}

impl Tx<'_> {
    /// The only place where a message changes state. `message` must have been read in this transaction.
    pub(crate) fn move_to(&mut self, message: &Message, state: State, now: Time) -> Result<()> {
        let acked_at = (state == State::Done).then_some(now.millis());
        let (agent, wake) = (message.to.agent.as_ref(), message.wake.effective);
        let (from, to) = (self.lane_row(agent, message.state, wake)?, self.lane_row(agent, state, wake)?);
        self.run("UPDATE messages SET lane = ?2, acked_at = ?3 WHERE seq = ?1", (message.seq, to, acked_at))?;
        let (sender, bytes) = (message.sender.key(), message.json.get().len());
        self.count(&sender, from, bytes, -1)?;
        self.count(&sender, to, bytes, 1)
    }
}
