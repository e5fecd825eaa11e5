//! One delivery attempt: what is recorded before it, and what its answer means.

use tailpost_config::Time;

use super::{Delivery, LineId};
use crate::envelope::Upload;
use crate::history::Event;
use crate::intake::WakeReport;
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
    /// The peer would not even say what it understands, for this reason.
    pub refusal: Option<String>,
}

impl Addressing {
    pub const TAILPOST: &str = "tailpost-v1";
    pub const REQUESTS: &str = "request-lifecycle-v1";
    pub const PULL: &str = "request-pull-v1";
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
        envelope.locate_files(&self.from_name, self.from_port, files_expire);
    }
}

/// An entry on its way.
#[derive(Clone, Debug)]
pub struct Parcel {
    seq: i64,
    pub id: MessageId,
    pub json: String,
    /// For a pull request, which travels alone: the files to upload first.
    pub uploads: Option<Vec<Upload>>,
    /// An earlier attempt may have arrived.
    doubtful: bool,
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

impl Tx<'_> {
    /// Takes the head of a line for one request, and records first that it may arrive.
    pub fn take_parcels(&mut self, line: LineId, ends: &Addressing, now: Time) -> Result<Vec<Parcel>> {
        self.expire_outbox(now)?;
        let room = if ends.has(Addressing::TAILPOST) { Addressing::BATCH_ENVELOPES } else { 1 };
        let (mut parcels, mut bytes, mut after) = (Vec::new(), 0, 0);
        while parcels.len() < room {
            let next = "SELECT seq, id, envelope, maybe_delivered FROM outbox INDEXED BY outbox_queue
                WHERE line = ?1 AND state = 'queued' AND seq > ?2 ORDER BY seq LIMIT 1";
            let Some(mut parcel) = self.one(next, (line.0, after), |row| {
                Ok(Parcel {
                    seq: row.get(0)?,
                    id: row.parse(1)?,
                    json: row.get(2)?,
                    uploads: None,
                    doubtful: row.get(3)?,
                })
            })?
            else {
                break;
            };
            after = parcel.seq;
            let mut envelope: Envelope = serde_json::from_str(&parcel.json)?;
            if let Some(obstacle) = ends.obstacle(&envelope) {
                self.end(parcel.seq, Delivery::Refused, Some(obstacle), now)?;
                continue;
            }
            if !parcel.doubtful && envelope.response.is_none() {
                let offer = envelope.fetch.as_ref().map(|_| self.offer_of(&parcel.id)).transpose()?.flatten();
                ends.address(&mut envelope, offer.and_then(|offer| Some(now + offer.ttl?)));
                parcel.json = envelope.to_json();
            }
            bytes += parcel.json.len() + 1;
            parcel.uploads = envelope.is_pull().then(|| envelope.uploads().into());
            if (bytes > Addressing::BATCH_BYTES || envelope.is_pull()) && !parcels.is_empty() {
                break;
            }
            let start = "UPDATE outbox SET maybe_delivered = 1, attempts = attempts + 1, envelope = ?2 WHERE seq = ?1";
            self.run(start, (parcel.seq, &parcel.json))?;
            if parcels.push_mut(parcel).uploads.is_some() {
                break;
            }
        }
        Ok(parcels)
    }

    /// Records an attempt's answer, one verdict for each parcel.
    pub fn settle(
        &mut self,
        line: LineId,
        parcels: &[Parcel],
        verdicts: &[Verdict],
        now: Time,
    ) -> Result<()> {
        let mut setback = None;
        for (parcel, verdict) in parcels.iter().zip(verdicts) {
            if matches!(verdict, Verdict::Refused(_) | Verdict::Later(_)) && !parcel.doubtful {
                self.run("UPDATE outbox SET maybe_delivered = 0 WHERE seq = ?1", [parcel.seq])?;
            }
            match verdict {
                Verdict::Delivered(wake) => self.delivered(parcel.seq, wake.as_ref(), now)?,
                Verdict::Refused(error) => self.end(parcel.seq, Delivery::Refused, Some(error), now)?,
                Verdict::Later(error) | Verdict::Unknown(error) => {
                    self.note(&parcel.id, Event::Attempt, error, now)?;
                    setback.get_or_insert(error.as_str());
                }
            }
        }
        self.set_line_error(line, setback, now)
    }

    /// Records an attempt that failed before anything was sent. It counts against the line's head.
    pub fn unreached(&mut self, line: LineId, error: &str, now: Time) -> Result<()> {
        let head = "UPDATE outbox SET attempts = attempts + 1 WHERE seq =
            (SELECT min(seq) FROM outbox INDEXED BY outbox_queue WHERE line = ?1 AND state = 'queued') RETURNING id";
        if let Some(id) = self.one(head, [line.0], |row| row.parse(0))? {
            self.note(&id, Event::Attempt, error, now)?;
        }
        self.set_line_error(line, Some(error), now)
    }

    fn set_line_error(&mut self, line: LineId, error: Option<&str>, now: Time) -> Result<()> {
        let sql =
            "UPDATE lines SET error = ?2, failed_at = ?3 WHERE id = ?1 AND coalesce(error, ?2) IS NOT NULL";
        self.run(sql, (line.0, error, now.millis())).map(drop)
    }
}
