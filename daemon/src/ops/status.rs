//! `status`: the whole machine on one screen.

use serde::Serialize;
use tailpost_config::Dest;
use tailpost_mailbox::Result;
use tailpost_mailbox::account::AtLimit;
use tailpost_mailbox::census::Census;
use tailpost_mailbox::inbox::{Count, State};
use tailpost_tailnet::Me;

use crate::{App, Report};

#[derive(Debug, Serialize)]
pub struct Status {
    /// `None` if none runs.
    pub daemon: Option<Report>,
    pub tailnet: Option<Me>,
    pub tailnet_error: Option<String>,
    /// Why the last good config is in force instead of the file.
    pub config_error: Option<String>,
    /// A restore whose holds have not been released.
    pub restore: Option<super::restore::Unreleased>,
    pub pending: Vec<Count>,
    pub holds: u64,
    pub outbox: Vec<Waiting>,
    /// Senders whose next message may be turned away.
    pub at_limit: Vec<AtLimit>,
    #[serde(flatten)]
    pub census: Census,
}

/// The mail that is queued in one line.
#[derive(Debug, Serialize)]
pub struct Waiting {
    pub to: Dest,
    pub queued: u64,
    pub error: Option<String>,
}

impl App {
    pub async fn status(&self) -> Result<Status> {
        self.tick_if_able().await;
        let me = self.me().await;
        let (mut pending, census) = self.read(|db| Ok((db.inbox_counts()?, db.census()?)))?;
        pending.retain(|count| count.state.is_pending());
        Ok(Status {
            daemon: Report::of(&self.home)?,
            tailnet_error: me.as_ref().err().map(ToString::to_string),
            tailnet: me.ok(),
            config_error: self.config_problem().map(|problem| problem.to_string()),
            holds: pending.iter().filter(|count| count.state == State::Held).map(|count| count.count).sum(),
            pending,
            outbox: self.waiting()?,
            at_limit: self.at_limit()?,
            restore: self.unreleased()?,
            census,
        })
    }

    pub(super) fn at_limit(&self) -> Result<Vec<AtLimit>> {
        let config = self.config();
        self.read(|db| db.senders_at_limit(&config))
    }

    /// A peer's mail and responses count together.
    pub(crate) fn waiting(&self) -> Result<Vec<Waiting>> {
        let mut all: Vec<Waiting> = Vec::new();
        for line in self.read(|db| db.busy_lines())? {
            let (to, queued) = (self.line_address(&line), self.read(|db| db.queued_in(line.id))?);
            match all.iter_mut().find(|other| other.to == to) {
                Some(other) => other.queued += queued,
                None => all.push(Waiting { to, queued, error: line.failure.map(|(error, _)| error) }),
            }
        }
        Ok(all)
    }
}
