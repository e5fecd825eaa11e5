//! What each sender makes this machine keep, and when that is too much.

use serde::Serialize;
use tailpost_config::{Config, Time};
use tailpost_protocol::outbox::LineKind;
use tailpost_protocol::work::State;
use tailpost_protocol::{Code, Envelope, Result};

use crate::db::Account;
use crate::{Db, Tx};

/// What a message's rows cost besides its text, and what is left of that once it is pruned.
const ROW_BYTES: i64 = 512;
const TOMBSTONE_BYTES: i64 = 128;
/// What a file or a folder costs besides its bytes. ext4 has one inode for this much disk.
const INODE_BYTES: u64 = 16 << 10;
/// A sender may hold this many times what is still free. So however much it takes, some is left for others.
const SHARE: u64 = 8;
/// A peer that holds less than this is not what has filled the disk.
const SMALL_HOLDING: u64 = 1 << 20;
/// Each port that a peer wants responses on is a line, with a courier and a lock.
const MOST_REPLY_PORTS: u64 = 32;
/// Pull requests that are prepared, and not yet committed.
const MOST_STAGED: u64 = 100;

/// What one message counts for.
#[derive(Clone, Debug)]
pub(crate) struct Charge<S = String> {
    /// Intake borrows it.
    pub sender: S,
    pub bytes: i64,
    pub files: i64,
    /// It is not pending, and yet nobody has dealt with it.
    pub unheeded: bool,
}

impl<S> Charge<S> {
    /// Whether it counts towards `max_pending_bytes`.
    pub fn waits(&self, state: State) -> bool {
        self.unheeded || !matches!(state, State::Done | State::Response)
    }

    fn in_state(&self, state: State) -> Account {
        let kept = ROW_BYTES + self.bytes + self.files;
        match state {
            State::Pruned => Account { kept: TOMBSTONE_BYTES, ..Account::default() },
            _ if self.waits(state) => Account { waiting: self.bytes, files: self.files, kept },
            _ => Account { kept, ..Account::default() },
        }
    }
}

/// What a message's files count for: each has an inode, and so do their two folders and their lock.
pub(crate) fn file_cost(count: usize, bytes: u64) -> u64 {
    if count == 0 { 0 } else { bytes.saturating_add((count as u64 + 3) * INODE_BYTES) }
}

pub(crate) fn signed(bytes: impl TryInto<i64>) -> i64 {
    // Far beyond any disk, and yet safe to add up.
    bytes.try_into().unwrap_or(i64::MAX).min(1 << 50)
}

fn unsigned(bytes: i64) -> u64 {
    bytes.try_into().unwrap_or(0)
}

/// One of the things that a sender can have too much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Mail,
    Files,
    Disk,
    ReplyPorts,
    Uploads,
}

impl Limit {
    pub fn describe(self, config: &Config) -> String {
        let most = config.max_pending_bytes;
        match self {
            Self::Mail => {
                format!("too much of this sender's mail is pending or archived (max_pending_bytes is {most})")
            }
            Self::Files => {
                format!("too many bytes of this sender's files are pending (max_pending_bytes is {most})")
            }
            Self::Disk => "this sender's mail has its full share of the receiver's disk".into(),
            Self::ReplyPorts => format!("this sender's requests have named {MOST_REPLY_PORTS} reply ports"),
            Self::Uploads => "too many of this sender's pull requests are waiting for their uploads".into(),
        }
    }

    pub(crate) fn refusal(self, config: &Config) -> tailpost_protocol::Error {
        Code::OverQuota.because(self.describe(config)).hint("the receiver must ack some of it, or prune")
    }
}

/// A sender whose next message may be turned away.
#[derive(Clone, Debug, Serialize)]
pub struct AtLimit {
    pub sender: String,
    pub limit: Limit,
    pub reason: String,
}

fn is_over_share(holding: u64, spare: u64, small: u64) -> bool {
    holding > small.max(spare.saturating_mul(SHARE))
}

impl Db<'_> {
    pub(crate) fn stored_account(&self, sender: &str) -> Result<Account> {
        let sql = "SELECT waiting, files, kept FROM accounts WHERE sender = ?1";
        let read = |row: crate::db::Row<'_>| {
            Ok(Account { waiting: row.get(0)?, files: row.get(1)?, kept: row.get(2)? })
        };
        Ok(self.one(sql, [sender], read)?.unwrap_or_default())
    }

    /// How many of a sender's pull requests are staged, and what their files count for.
    fn staged_by(&self, sender: &str) -> Result<(u64, u64)> {
        let sql = "SELECT count(*), sum(bytes) FROM staging WHERE sender = ?1";
        Ok(self.one(sql, [sender], |row| Ok((row.count(0)?, row.count(1)?)))?.unwrap_or_default())
    }

    fn reply_ports(&self, sender: &str) -> Result<u64> {
        let sql = "SELECT count(*) FROM lines WHERE target = ?1 AND kind = ?2 AND NOT retired";
        Ok(self.one(sql, (sender, <&str>::from(LineKind::Responses)), |row| row.count(0))?.unwrap_or(0))
    }

    pub fn senders_at_limit(&self, config: &Config) -> Result<Vec<AtLimit>> {
        let (most, spare) =
            (config.max_pending_bytes, self.1.free_bytes()?.checked_sub(config.min_free_bytes));
        let one_more = (config.max_msg_bytes as u64).min(most / 2);
        let sql = "SELECT sender, coalesce(p.name, sender) FROM (SELECT sender FROM accounts UNION SELECT sender FROM staging)
            LEFT JOIN peers p ON p.node = sender";
        let mut found = Vec::new();
        for (key, name) in
            self.all_readable(sql, [], |row| Ok((row.get::<String>(0)?, row.get::<String>(1)?)))?
        {
            let (account, (staged, staged_bytes)) = (self.stored_account(&key)?, self.staged_by(&key)?);
            let holding = unsigned(account.kept) + staged_bytes + one_more;
            let has_share = key != tailpost_protocol::LOCALHOST;
            let limits = [
                (Limit::Mail, unsigned(account.waiting) + one_more > most),
                (Limit::Files, unsigned(account.files) + staged_bytes > most - most / 10),
                // A disk with nothing to spare is nobody's in particular, and has a finding of its own.
                (
                    Limit::Disk,
                    has_share
                        && spare.is_some_and(|spare| {
                            is_over_share(holding, spare.saturating_sub(one_more), SMALL_HOLDING)
                        }),
                ),
                (Limit::ReplyPorts, self.reply_ports(&key)? >= MOST_REPLY_PORTS),
                (Limit::Uploads, staged >= MOST_STAGED),
            ];
            let reached = limits.into_iter().filter(|(_, is_reached)| *is_reached);
            found.extend(reached.map(|(limit, _)| AtLimit {
                sender: name.clone(),
                limit,
                reason: limit.describe(config),
            }));
        }
        Ok(found)
    }

    /// Works out every account afresh. It must agree with [`Charge::in_state`].
    pub(crate) fn recount_accounts(&self) -> Result<()> {
        self.run("DELETE FROM accounts", [])?;
        self.run(
            "INSERT INTO accounts SELECT sender, sum(waits * bytes), sum(waits * files), sum(kept) FROM (
                SELECT o.sender, octet_length(m.envelope) AS bytes, coalesce(d.charged, 0) AS files,
                    l.state != 'pruned' AND (l.state NOT IN ('done', 'response') OR m.unheeded IS 1) AS waits,
                    iif(l.state = 'pruned', ?2, ?1 + octet_length(m.envelope) + coalesce(d.charged, 0)) AS kept
                FROM messages m CROSS JOIN lanes l ON l.id = m.lane CROSS JOIN origins o ON o.id = m.origin
                    LEFT JOIN downloads d USING (seq)
                UNION ALL SELECT 'source:' || source, 0, 0, 0, octet_length(payload)
                FROM event_payloads CROSS JOIN events USING (seq)
            ) GROUP BY sender",
            (ROW_BYTES, TOMBSTONE_BYTES),
        )
        .map(drop)
    }
}

impl Tx<'_> {
    /// Counts a message into (`sign` 1) or out of (`sign` -1) its sender's account.
    pub(crate) fn book(&mut self, charge: &Charge<impl AsRef<str>>, state: State, sign: i64) -> Result<()> {
        let (change, account) = (charge.in_state(state), self.account(charge.sender.as_ref())?);
        account.waiting += sign * change.waiting;
        account.files += sign * change.files;
        account.kept += sign * change.kept;
        Ok(())
    }

    /// Refuses an envelope of `bytes` that its sender has no room left for.
    pub(crate) fn check_mail(&mut self, config: &Config, sender: &str, bytes: u64) -> Result<()> {
        if unsigned(self.account(sender)?.waiting) + bytes > config.max_pending_bytes {
            return Err(Limit::Mail.refusal(config));
        }
        self.check_space(bytes, config.min_free_bytes)
    }

    /// Refuses what would make a sender hold more than its share of the disk. Call it after `check_space`.
    pub(crate) fn check_share(&mut self, config: &Config, sender: &str, bytes: u64) -> Result<()> {
        // A forge never tries again, so a source is given far longer.
        let small = if sender.starts_with("source:") { config.min_free_bytes / 8 } else { 0 };
        let spare = self.free_bytes()?.saturating_sub(config.min_free_bytes);
        if is_over_share(unsigned(self.account(sender)?.kept) + bytes, spare, small.max(SMALL_HOLDING)) {
            return Err(Limit::Disk.refusal(config));
        }
        Ok(())
    }

    /// Refuses files that a peer has no room left for. `waits` is whether they will count as pending.
    pub(crate) fn check_files(
        &mut self,
        config: &Config,
        sender: &str,
        (count, bytes): (usize, u64),
        waits: bool,
        now: Time,
    ) -> Result<()> {
        let (account, cost) = (*self.account(sender)?, file_cost(count, bytes));
        let (_, staged) = self.staged_by(sender)?;
        // One message may always have up to `max_fetch_bytes`.
        let pending = unsigned(account.files) + staged;
        if waits && pending > 0 && pending.saturating_add(cost) > config.max_pending_bytes {
            return Err(Limit::Files.refusal(config));
        }
        let sql = "SELECT sum(missing) FROM staging WHERE expires_at > ?1";
        let reserved = self.one(sql, [now.millis()], |row| row.count(0))?.unwrap_or(0);
        let left = crate::home::room_left(
            self.free_bytes()?,
            bytes.saturating_add(reserved),
            config.min_free_bytes,
        )?;
        self.1.check_inodes(count as u64 + 3)?;
        if is_over_share(unsigned(account.kept) + staged + cost, left - config.min_free_bytes, SMALL_HOLDING)
        {
            return Err(Limit::Disk.refusal(config));
        }
        Ok(())
    }

    pub(crate) fn check_staging(&mut self, config: &Config, sender: &str) -> Result<()> {
        if self.staged_by(sender)?.0 >= MOST_STAGED { Err(Limit::Uploads.refusal(config)) } else { Ok(()) }
    }

    /// Refuses a request whose responses would need one line too many.
    pub(crate) fn check_reply_port(
        &mut self,
        config: &Config,
        sender: &str,
        envelope: &Envelope,
    ) -> Result<()> {
        let Some(asking) = envelope.request.as_ref().filter(|_| !envelope.is_pull()) else { return Ok(()) };
        let sql = "SELECT 1 FROM lines WHERE (target, port, kind) = (?1, ?2, ?3) AND NOT retired";
        let line = (sender, asking.reply_port.get(), <&str>::from(LineKind::Responses));
        let is_known = self.one(sql, line, |_| Ok(()))?.is_some();
        if !is_known && self.reply_ports(sender)? >= MOST_REPLY_PORTS {
            return Err(Limit::ReplyPorts.refusal(config));
        }
        Ok(())
    }
}
