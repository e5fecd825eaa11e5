//! Tells the log, and `/health`, of a store that is damaged or has gone back.

use std::time::Duration;

use tailpost_node::LocalNode;
use tailpost_node::tasks::blocking;
use tailpost_protocol::{Cause, Result};
use tailpost_store::Store;
use tailpost_store::home::Bell;

const EVERY: Duration = Duration::from_hours(24);

/// The daemon's task. A bad page that nothing reads would otherwise show only when it is needed.
pub(super) async fn run(here: LocalNode) -> Result<()> {
    loop {
        // The check opens the store by its path, which must not make a new one.
        if here.write(|_| Ok(())).await.is_err_and(|error| error.cause == Some(Cause::Replaced)) {
            tokio::time::sleep(EVERY).await;
            continue;
        }
        let home = here.home.clone();
        match blocking(move || Store::open(&home, Bell::Command)?.read(|db| db.check_pages(false))).await {
            Err(damage) if damage.cause == Some(Cause::Damage) => {
                here.signals.health.set("store_damaged", Some(damage.to_string()))
            }
            checked => checked?,
        }
        if let Ok(Some((restored, _))) = here.read(|db| db.unreleased()) {
            tracing::warn!("{restored}; see `tailpost resolve --restored`");
        }
        tokio::time::sleep(EVERY).await;
    }
}
