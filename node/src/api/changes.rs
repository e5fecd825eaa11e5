//! What has changed since a cursor, so that a live view reads only that again.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tailpost_config::{Period, Time};
use tailpost_protocol::Result;
use tailpost_store::feed::{Feed, FeedCursor};

use crate::tasks::sleep_until;
use crate::{Api, clock};

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Since {
    /// Without one, the feed is empty and its `next` is the present. Take that before the first listing.
    pub cursor: Option<FeedCursor>,
    /// How long to wait for a change, if there has been none.
    pub wait: Option<Period>,
}

impl Api {
    /// An agent is told only of the mail that it has received or sent. Safe to drop.
    pub async fn changes(&self, Since { mut cursor, wait }: Since) -> Result<Feed> {
        let agent = self.agent_for(None)?;
        let give_up_at = Time::now() + wait.map_or(Duration::ZERO, |wait| wait.0);
        let mut commits = self.here.changes();
        clock::catch_up_if_able(&self.here).await;
        loop {
            let feed = self.here.read(|db| db.feed(cursor, agent.as_ref()))?;
            if cursor.is_none() || feed.missed || !feed.changed.is_empty() || Time::now() >= give_up_at {
                return Ok(feed);
            }
            cursor = Some(feed.next);
            tokio::select! {
                () = commits.next() => {}
                passed = clock::pass_next(&self.here) => passed?,
                () = sleep_until(Some(give_up_at)) => {}
            }
        }
    }
}
