//! One delivery attempt: what is recorded before it, and what its answer means.

use tailpost_config::Time;
use tailpost_protocol::clock::Skew;
use tailpost_protocol::envelope::Upload;
use tailpost_protocol::outbox::{Addressing, Delivery, Dispatch, LineId, Movement, Verdict};
use tailpost_protocol::wake::WakeReport;
use tailpost_protocol::{Envelope, MessageId, Result};

use crate::Tx;
use crate::aside::Kind;
use crate::db::{Json, Row};
use crate::history::Occurrence;

/// An entry on its way.
#[derive(Clone, Debug)]
pub struct Parcel {
    pub id: MessageId,
    /// What it must keep its order with: its recipient agent, a response's request, or a greeting's chat.
    pub strand: String,
    /// This one included.
    pub attempts: u32,
    pub json: String,
    /// For a pull request, which travels alone: the files to upload first.
    pub uploads: Option<Vec<Upload>>,
    /// For a greeting: the chat that it goes to, in place of the source's own.
    pub chat: Option<i64>,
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

fn read_parcel(row: &Row<'_>) -> Result<(Parcel, Envelope)> {
    let parcel = Parcel {
        id: row.parse(1)?,
        json: row.get(2)?,
        uploads: None,
        doubtful: row.get(3)?,
        attempts: row.get::<u32>(4)?.saturating_add(1),
        strand: row.get(5)?,
        chat: row.get(6)?,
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
            "SELECT seq, id, envelope, maybe_delivered, attempts, iif(strand = '', ?3, strand) AS whose, chat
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
        for (parcel, verdict) in parcels.iter().zip(verdicts) {
            let attempt = Dispatch { number: parcel.attempts, doubtful: parcel.doubtful };
            let wake = match verdict {
                Verdict::Delivered(reported) => parcel.wake(reported.as_ref()),
                _ => None,
            };
            let movement = self.step_entry(&parcel.id, wake.as_ref(), now, |transit| {
                Ok(transit.handle_verdict(attempt, verdict, now))
            })?;
            if let Some(error) = verdict.setback() {
                is_set_back = true;
                if movement == Movement::SetBack {
                    self.note(&parcel.id, Occurrence::Attempt, error, now)?;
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
            self.note(&id, Occurrence::Attempt, error, now)?;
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
