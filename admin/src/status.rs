//! `status`: the whole machine on one screen.

use serde::Serialize;
use tailpost_config::Dest;
use tailpost_node::api::outbox::line_address;
use tailpost_node::{LocalNode, clock};
use tailpost_protocol::Result;
use tailpost_protocol::work::State;
use tailpost_store::Mailbox;
use tailpost_store::account::AtLimit;
use tailpost_store::census::Census;
use tailpost_store::inbox::Count;
use tailpost_store::mailbox::health::DaemonReport;
use tailpost_tailnet::Me;

use crate::restore;

#[derive(Debug, Serialize)]
pub struct Status {
    /// `None` if none runs.
    pub daemon: Option<DaemonReport>,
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

pub async fn status(here: &LocalNode) -> Result<Status> {
    clock::catch_up_if_able(here).await;
    let me = here.me().await;
    let (mut pending, census) = here.read(|db| Ok((db.inbox_counts()?, db.census()?)))?;
    pending.retain(|count| count.state.is_pending());
    Ok(Status {
        daemon: DaemonReport::of(&here.home)?,
        tailnet_error: me.as_ref().err().map(ToString::to_string),
        tailnet: me.ok(),
        config_error: here.config_problem().map(|problem| problem.to_string()),
        holds: pending.iter().filter(|count| count.state == State::Held).map(|count| count.count).sum(),
        pending,
        outbox: waiting_mail(here)?,
        at_limit: at_limit(here)?,
        restore: restore::unreleased(here)?,
        census,
    })
}

pub(crate) fn at_limit(mailbox: &Mailbox) -> Result<Vec<AtLimit>> {
    let config = mailbox.config();
    mailbox.read(|db| db.senders_at_limit(&config))
}

/// A peer's mail and responses count together.
pub fn waiting_mail(here: &LocalNode) -> Result<Vec<Waiting>> {
    let mut all: Vec<Waiting> = Vec::new();
    for line in here.read(|db| db.busy_lines())? {
        let (to, queued) = (line_address(&here.config(), &line), here.read(|db| db.queued_in(line.id))?);
        match all.iter_mut().find(|other| other.to == to) {
            Some(other) => other.queued += queued,
            None => all.push(Waiting { to, queued, error: line.failure.map(|(error, _)| error) }),
        }
    }
    Ok(all)
}
