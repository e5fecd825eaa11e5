//! One delivery attempt: what is recorded before it, and what its answer means.

use tailpost_config::{AgentName, Time, WakeLevel};

use super::{Delivery, LineId};
use crate::aside::Kind;
use crate::envelope::Upload;
use crate::history::Event;
use crate::intake::WakeReport;
use crate::request::Skew;
use crate::store::{Json, Row};
use crate::wakes::nearest_agent;
use crate::{Envelope, MessageId, Result, Tx};

/// The two ends of a line as they are named right now, and what the far one understands.
#[derive(Clone, Debug, Default)]
pub struct Addressing {
    pub from_name: String,
    pub from_stable: String,
    /// Where this machine serves its files.
    pub from_port: u16,
    pub to_name: String,
    pub to_stable: String,
    pub capabilities: Vec<String>,
    /// Who gets the mail that names no agent there.
    pub default_agent: Option<String>,
    /// All its agents, if it lists them all and its receipts would not tell of an unknown one.
    pub agents: Option<Vec<AgentName>>,
    pub skew: Skew,
    /// The peer would not even say what it understands, for this reason.
    pub refusal: Option<String>,
}

impl Addressing {
    pub const TAILPOST: &str = "tailpost-v1";
    pub const REQUESTS: &str = "request-lifecycle-v1";
    pub const PULL: &str = "request-pull-v1";
    /// Its receipts say whether the agent exists.
    pub const AGENT_REPORT: &str = "agent-report-v1";
    pub const BATCH_ENVELOPES: usize = 1000;
    pub const BATCH_BYTES: usize = 4 << 20;

    /// A chat takes one plain text at a time.
    pub fn of_chat() -> Self {
        Self { from_name: crate::envelope::LOCALHOST.into(), to_name: "chat".into(), ..Self::default() }
    }

    pub fn has(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|listed| listed == capability)
    }

    /// Why the peer cannot take this envelope as it is. Nothing is ever stripped to make it fit.
    fn obstacle(&self, envelope: &Envelope) -> Option<&str> {
        let needs = [
            (
                envelope.ext.is_some(),
                Self::TAILPOST,
                "the peer does not run tailpost, so it cannot take a title, payload, tags or links",
            ),
            (
                envelope.request.is_some(),
                Self::REQUESTS,
                "the peer does not take tracked requests; --legacy-request sends one untracked",
            ),
            (envelope.is_pull(), Self::PULL, "the peer does not have the pull transport"),
        ];
        let (.., missing) =
            needs.into_iter().find(|(needed, capability, _)| *needed && !self.has(capability))?;
        Some(self.refusal.as_deref().unwrap_or(missing))
    }

    /// Stable names survive a rename between two attempts, but only tailpost accepts them throughout.
    fn address(&self, envelope: &mut Envelope, files_expire: Option<Time>) {
        let stable = self.has(Self::TAILPOST);
        let from = if stable || envelope.is_pull() { &self.from_stable } else { &self.from_name };
        envelope.from.clone_from(from);
        envelope.to.clone_from(if stable { &self.to_stable } else { &self.to_name });
        envelope.locate_files(
            &self.from_name,
            self.from_port,
            files_expire.map(|at| self.skew.their_time(at)),
        );
    }

    /// What the peer would report, if it could, of a message for an agent that it does not list.
    fn stranding(&self, envelope: &Envelope) -> Option<WakeReport> {
        let listed = self.agents.as_ref().filter(|_| envelope.response.is_none())?;
        let agent = envelope.agent_name().filter(|agent| !listed.contains(agent))?;
        let effective = envelope.wake.unwrap_or_default().min(WakeLevel::Batch);
        let nearest = nearest_agent(&agent, listed).filter(|near| listed.contains(near));
        Some(WakeReport { effective, ..WakeReport::default() }.for_unknown(&agent, nearest))
    }
}

/// An entry on its way.
#[derive(Clone, Debug)]
pub struct Parcel {
    pub id: MessageId,
    /// What it must keep its order with: its recipient agent, or for a response its request.
    pub strand: String,
    /// This one included.
    pub attempts: u32,
    pub json: String,
    /// For a pull request, which travels alone: the files to upload first.
    pub uploads: Option<Vec<Upload>>,
    /// An earlier attempt may have arrived.
    pub doubtful: bool,
    /// Set if the peer's list of agents lacks its recipient.
    stranding: Option<WakeReport>,
}

impl Parcel {
    /// What is known of waking, given what the peer said when it took this.
    fn wake(&self, reported: Option<&WakeReport>) -> Option<WakeReport> {
        match (self.stranding.clone(), reported.cloned()) {
            (Some(ours), Some(theirs)) => {
                Some(WakeReport { effective: theirs.effective, reason: theirs.reason, ..ours })
            }
            (ours, theirs) => ours.or(theirs),
        }
    }
}

/// Which of a line's entries an attempt may take.
#[derive(Clone, Debug, Default)]
pub struct Pick {
    /// The strands to pass over.
    pub except: Vec<String>,
    pub only_one: bool,
}

/// What an attempt showed about one parcel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Delivered(Option<WakeReport>),
    Refused(String),
    /// The receiver said that it stored nothing, for now.
    Later(String),
    /// There is no telling whether it arrived.
    Unknown(String),
}

impl Verdict {
    /// Reads a status other than an acceptance.
    pub fn of_failure(status: u16, error: String) -> Self {
        match status {
            408 | 429 | 503 | 507 => Self::Later(error),
            300..=499 => Self::Refused(error),
            _ => Self::Unknown(error),
        }
    }

    /// Why the line must wait, if it must.
    pub fn setback(&self) -> Option<&str> {
        match self {
            Self::Later(error) | Self::Unknown(error) => Some(error),
            Self::Delivered(_) | Self::Refused(_) => None,
        }
    }
}

fn read_parcel(row: &Row<'_>) -> Result<(Parcel, Envelope)> {
    let parcel = Parcel {
        id: row.parse(1)?,
        json: row.get(2)?,
        uploads: None,
        doubtful: row.get(3)?,
        attempts: row.get::<u32>(4)?.saturating_add(1),
        strand: row.get(5)?,
        stranding: None,
    };
    Ok((parcel, row.json(2)?))
}

impl Tx<'_> {
    /// Takes the head of a line for one request, and records first that it may arrive.
    /// For a pull request that is left to [`Self::release_parcel`].
    pub fn take_parcels(
        &mut self,
        line: LineId,
        ends: &Addressing,
        pick: &Pick,
        now: Time,
    ) -> Result<Vec<Parcel>> {
        self.expire_outbox(now)?;
        let room =
            if ends.has(Addressing::TAILPOST) && !pick.only_one { Addressing::BATCH_ENVELOPES } else { 1 };
        let next =
            "SELECT seq, id, envelope, maybe_delivered, attempts, iif(strand = '', ?3, strand) AS whose
            FROM outbox INDEXED BY outbox_queue WHERE line = ?1 AND state = 'queued' AND seq > ?2
            AND (?4 = '[]' OR whose NOT IN (SELECT value FROM json_each(?4))) ORDER BY seq LIMIT 1";
        let default_agent = ends.default_agent.as_deref().unwrap_or_default();
        let (mut parcels, mut bytes, mut after) = (Vec::new(), 0, 0);
        while parcels.len() < room {
            let params = (line.0, after, default_agent, Json(&pick.except));
            let Some((seq, read)) = self.one(next, params, |row| Ok((row.get(0)?, read_parcel(&row))))?
            else {
                break;
            };
            after = seq;
            let (mut parcel, mut envelope) = match read {
                Ok(read) => read,
                Err(error) => {
                    self.put_aside(Kind::Sent, seq, &error, now)?;
                    continue;
                }
            };
            if let Some(obstacle) = ends.obstacle(&envelope) {
                self.end(&parcel.id, Delivery::Refused, Some(obstacle), now)?;
                continue;
            }
            let is_moved = self.fit_to_clock(seq, &mut envelope, ends.skew)?;
            parcel.stranding = ends.stranding(&envelope);
            if (!parcel.doubtful || !envelope.is_addressed()) && envelope.response.is_none() {
                let ttl = if envelope.fetch.is_some() { self.offer_ttl(&parcel.id)? } else { None };
                ends.address(&mut envelope, ttl.map(|ttl| now + ttl));
                parcel.json = envelope.to_json();
            }
            bytes += parcel.json.len() + 1;
            parcel.uploads = envelope.is_pull().then(|| envelope.uploads().into());
            if (bytes > Addressing::BATCH_BYTES || envelope.is_pull()) && !parcels.is_empty() {
                break;
            }
            let start = "UPDATE outbox SET maybe_delivered = maybe_delivered OR ?3, attempts = ?4, envelope = ?2 WHERE seq = ?1";
            self.run(start, (seq, &parcel.json, !envelope.is_pull(), parcel.attempts))?;
            if is_moved {
                self.note_skew(&parcel.id, ends.skew)?;
            }
            if parcels.push_mut(parcel).uploads.is_some() {
                break;
            }
        }
        Ok(parcels)
    }

    /// Writes a request's `ts` in the time of the peer, which counts the deadline from it. Gives whether that
    /// changed it. It is done only once for an addressee, because the steps of a pull request must agree.
    fn fit_to_clock(&self, seq: i64, envelope: &mut Envelope, skew: Skew) -> Result<bool> {
        let Some(written) = envelope.deadline().filter(|_| !envelope.is_addressed()) else {
            return Ok(false);
        };
        let ours =
            self.one("SELECT expires_at FROM outbox WHERE seq = ?1", [seq], |row| row.maybe_time(0))?;
        let theirs = skew.their_time(ours.flatten().unwrap_or(written));
        envelope.ts = theirs - written.since(envelope.ts);
        Ok(theirs != written)
    }

    /// Records that a pull request is about to be committed. Gives `false` if it has left the queue meanwhile.
    pub fn release_parcel(&mut self, id: &MessageId, now: Time) -> Result<bool> {
        self.expire_outbox(now)?;
        Ok(self.run("UPDATE outbox SET maybe_delivered = 1 WHERE id = ?1 AND state = 'queued'", [id])? > 0)
    }

    /// Records an attempt's answer, one verdict for each parcel.
    pub fn settle(
        &mut self,
        line: LineId,
        parcels: &[Parcel],
        verdicts: &[Verdict],
        now: Time,
    ) -> Result<()> {
        let mut is_set_back = false;
        for (parcel @ Parcel { id, attempts, doubtful, .. }, verdict) in parcels.iter().zip(verdicts) {
            if matches!(verdict, Verdict::Refused(_) | Verdict::Later(_)) && !doubtful {
                // Unless another courier has tried it since.
                self.run(
                    "UPDATE outbox SET maybe_delivered = 0 WHERE id = ?1 AND attempts = ?2",
                    (id, attempts),
                )?;
            }
            match verdict {
                Verdict::Delivered(wake) => self.delivered(id, parcel.wake(wake.as_ref()).as_ref(), now)?,
                Verdict::Refused(error) => self.end(id, Delivery::Refused, Some(error), now)?,
                Verdict::Later(error) | Verdict::Unknown(error) => {
                    is_set_back = true;
                    if self
                        .run("UPDATE outbox SET error = ?2 WHERE id = ?1 AND state = 'queued'", (id, error))?
                        > 0
                    {
                        self.note(id, Event::Attempt, error, now)?;
                    }
                }
            }
        }
        if is_set_back { Ok(()) } else { self.set_line_error(line, None, now) }
    }

    /// Records an attempt that failed before anything was sent. It counts against the line's head.
    pub fn unreached(&mut self, line: LineId, error: &str, now: Time) -> Result<()> {
        let head = "UPDATE outbox SET attempts = attempts + 1 WHERE seq =
            (SELECT min(seq) FROM outbox INDEXED BY outbox_queue WHERE line = ?1 AND state = 'queued') RETURNING id";
        if let Some(id) = self.all_readable(head, [line.0], |row| row.parse(0))?.pop() {
            self.note(&id, Event::Attempt, error, now)?;
        }
        // What each entry met before is no longer why it waits.
        self.run(
            "UPDATE outbox INDEXED BY outbox_queue SET error = NULL WHERE line = ?1 AND state = 'queued' AND error IS NOT NULL
             AND (SELECT error FROM lines WHERE id = ?1) IS NOT ?2",
            (line.0, error),
        )?;
        self.set_line_error(line, Some(error), now)
    }

    /// Records why a line must wait, once all that could pass has been tried.
    pub fn set_line_error(&mut self, line: LineId, error: Option<&str>, now: Time) -> Result<()> {
        let sql =
            "UPDATE lines SET error = ?2, failed_at = ?3 WHERE id = ?1 AND coalesce(error, ?2) IS NOT NULL";
        self.run(sql, (line.0, error, now.millis())).map(drop)
    }
}
