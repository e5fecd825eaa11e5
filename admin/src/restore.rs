//! `resolve --restored`: letting go of what a restore has held.

use serde::Serialize;
use tailpost_config::text;
use tailpost_protocol::Result;
use tailpost_store::Mailbox;
use tailpost_store::restore::{Holdings, Restored};

use super::plan::Plan;

/// A restore that still needs a person.
#[derive(Debug, Serialize)]
pub struct Unreleased {
    #[serde(flatten)]
    pub restored: Restored,
    pub held: Holdings,
}

impl Unreleased {
    /// Each kind that is held, with what releasing it does.
    fn parts(&self) -> impl Iterator<Item = (String, &'static str)> {
        let Holdings { messages, wakes, sent, events } = self.held;
        [
            (messages, "received message", "make ready"),
            (wakes, "wake", "run"),
            (sent, "queued message", "send"),
            (events, "event", "route"),
        ]
        .into_iter()
        .filter(|(count, ..)| *count > 0)
        .map(|(count, noun, verb)| (text::count(count, noun), verb))
    }
}

impl std::fmt::Display for Unreleased {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let held = text::list(self.parts().map(|(what, _)| what));
        write!(f, "{}; held: {}", self.restored, if held.is_empty() { "nothing" } else { &held })
    }
}

pub(crate) fn unreleased(mailbox: &Mailbox) -> Result<Option<Unreleased>> {
    Ok(mailbox.read(|db| db.unreleased())?.map(|(restored, held)| Unreleased { restored, held }))
}

pub async fn release_restored(mailbox: &Mailbox, apply: bool) -> Result<Plan> {
    let mut plan = Plan { applied: apply, ..Plan::default() };
    let Some(unreleased) = unreleased(mailbox)? else { return Ok(plan) };
    plan.changes.extend(unreleased.parts().map(|(what, verb)| format!("{verb} {what}")));
    if apply {
        mailbox.change(|tx, config, now| tx.release_restored(config, now)).await?;
    } else if !plan.changes.is_empty() {
        plan.notes.push(
            "any of it may have been done already; first `ack` what `inbox --unresolved` lists, and `outbox cancel` what `outbox --state held` lists, if that must not happen again".into(),
        );
    }
    plan.changes.push(format!("stop reporting that {}", unreleased.restored));
    Ok(plan)
}
