//! Tells the log, and `/health`, of a store that is damaged or has gone back.

use std::time::Duration;

use tailpost_mailbox::home::Bell;
use tailpost_mailbox::{Cause, Result, Store};

use crate::App;
use crate::files::blocking;

const EVERY: Duration = Duration::from_hours(24);

/// The daemon's task. A bad page that nothing reads would otherwise show only when it is needed.
pub(super) async fn run(app: App) -> Result<()> {
    loop {
        // The check opens the store by its path, which must not make a new one.
        if app.write(|_| Ok(())).await.is_err_and(|error| error.cause == Some(Cause::Replaced)) {
            tokio::time::sleep(EVERY).await;
            continue;
        }
        let home = app.home.clone();
        match blocking(move || Store::open(&home, Bell::Command)?.read(|db| db.check_pages(false))).await {
            Err(damage) if damage.cause == Some(Cause::Damage) => {
                app.signals.health.set("store_damaged", Some(damage.to_string()))
            }
            checked => checked?,
        }
        if let Ok(Some((restored, _))) = app.read(|db| db.unreleased()) {
            tracing::warn!("{restored}; see `tailpost resolve --restored`");
        }
        tokio::time::sleep(EVERY).await;
    }
}
