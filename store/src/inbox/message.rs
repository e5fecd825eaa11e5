//! A received message, and reading as much of it as can be read.

use serde_json::value::RawValue;
use tailpost_config::wake::{AgentStatus, Decision, Recipient};
use tailpost_config::{AgentName, Time, WakeLevel};
use tailpost_protocol::envelope::Offered;
use tailpost_protocol::wake::{Wake, WakeReport};
use tailpost_protocol::work::{State, Work};
use tailpost_protocol::{Cause, Envelope, Hint, MessageId, Result, Sender, unreadable_json};

use crate::account::Charge;
use crate::aside::Faults;
use crate::db::Row;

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

pub(super) const SELECT: &str =
    "SELECT m.seq, m.envelope, o.identity, o.receiver, m.received_at, l.agent, m.agent_status,
        l.state, l.wake, m.wake_reason, m.wake_rule, m.acked_at, w.state, w.adapter, w.attempts, w.at, w.error, w.receipt,
        d.fetched, k.record, k.token, k.due_at,
        m.id, m.reply_port, d.lapsed, o.sender, octet_length(m.envelope), d.charged, m.unheeded,
        (SELECT why FROM set_aside WHERE id = m.id AND kind = 'message'),
        (SELECT deadline FROM requests WHERE id = m.id AND direction = 'incoming'), m.held_back
    FROM messages m CROSS JOIN lanes l ON l.id = m.lane LEFT JOIN origins o ON o.id = m.origin
    LEFT JOIN wakes w ON w.seq = m.seq LEFT JOIN downloads d ON d.seq = m.seq
    LEFT JOIN work k ON k.seq = m.seq";

impl Message {
    pub(super) fn read(row: &Row<'_>, home: &crate::Home) -> Result<Self> {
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
            wake: Decision {
                requested: envelope.wake.unwrap_or_default(),
                effective: row.parse(8)?,
                reason,
                held_back: faults.or_none(row.maybe(31)).flatten(),
            },
            wake_rule: faults.or_none(row.get(10)).flatten(),
            acked_at: row.maybe_time(11)?,
            deadline: row.maybe_time(30)?.or(envelope.deadline()).filter(|_| envelope.request.is_some()),
            wake_delivery: faults.or_none(read_wake(row, 12)).flatten(),
            files_fetched,
            unfetched_in: (!files_fetched && envelope.file_count() > 0)
                .then(|| home.message_dir(&id).join("files")),
            work: faults
                .or_none(read_work(row, 19))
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
        Err(Cause::Row.because(fault).hint(Hint::Dismiss(self.id().clone())))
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
    let json = RawValue::from_string(envelope.to_json()).map_err(unreadable_json)?;
    Ok((envelope, json))
}

/// Reads six columns, starting at `first`.
pub(crate) fn read_wake(row: &Row<'_>, first: usize) -> Result<Option<Wake>> {
    let Some(state) = row.maybe(first)? else { return Ok(None) };
    Ok(Some(Wake {
        state,
        adapter: row.get(first + 1)?,
        attempts: row.get(first + 2)?,
        at: row.time(first + 3)?,
        error: row.get(first + 4)?,
        receipt: row.get(first + 5)?,
    }))
}

/// Reads three columns, starting at `first`.
fn read_work(row: &Row<'_>, first: usize) -> Result<Option<Work>> {
    let Some(work) = row.json::<Option<Work>>(first)? else { return Ok(None) };
    Ok(Some(Work { token: row.get(first + 1)?, due_at: row.maybe_time(first + 2)?, ..work }))
}
