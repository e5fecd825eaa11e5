//! What `doctor` finds by reading the whole store.

use tailpost_protocol::{Cause, Result};
use tailpost_store::Mailbox;
use tailpost_store::aside::{Kind, SetAside};

use super::{Finding, Findings, MOST_NAMED, mail};
use crate::{restore, status};

pub(super) async fn check_store(mailbox: &Mailbox, found: &mut Findings) {
    let locked = mailbox.write(|_| Ok(())).await.err().filter(|error| error.cause == Some(Cause::Busy));
    found.0.extend(locked.map(|error| Finding::of("store_locked", &error, "")));
    if let Ok(Some(unreleased)) = restore::unreleased(mailbox) {
        let fix = "look at what is held, then release it with `tailpost resolve --restored --apply`";
        if unreleased.restored.lost_commits.is_some() && !unreleased.restored.released {
            found.error(
                "store_damaged",
                unreleased.to_string(),
                format!("check the disk, and tell the senders; {fix}"),
            );
        } else {
            found.warn("store_restored", unreleased.to_string(), fix);
        }
    }
    if let Err(damage) = mailbox.read(|db| db.check_pages(true)) {
        return found.0.push(Finding::damaged_store(&damage));
    }
    let checked = check_rows(mailbox, found).await.and_then(|()| check_senders(mailbox, found));
    if let Err(error) = checked.and_then(|()| mail::check_mail(mailbox, found)) {
        found.0.push(Finding::of(
            "store_unchecked",
            &error,
            "run `tailpost doctor` again once that has passed",
        ));
    }
}

/// Sets aside what cannot be read, as whatever came to it next would.
async fn check_rows(mailbox: &Mailbox, found: &mut Findings) -> Result<()> {
    for kind in Kind::ALL {
        let mut next = Some(0);
        while let Some(after) = next {
            let searched = mailbox.read(|db| db.search_unreadable(kind, after))?;
            next = searched.next;
            if !searched.unreadable.is_empty() {
                mailbox
                    .change(move |tx, _, now| {
                        searched
                            .unreadable
                            .iter()
                            .try_for_each(|(row, why)| tx.put_aside(kind, *row, why, now))
                    })
                    .await?;
            }
        }
    }
    let all = mailbox.read(|db| db.set_aside())?;
    for SetAside { kind, id, why } in all.iter().take(MOST_NAMED) {
        let what = if *kind == Kind::Sent { "sent message".into() } else { kind.to_string() };
        found.warn(
            "set_aside",
            format!("the {what} {id} is set aside: {why}"),
            format!("`tailpost ack {id}` dismisses it"),
        );
    }
    if all.len() > MOST_NAMED {
        found.warn(
            "set_aside",
            format!("{} more rows are set aside", all.len() - MOST_NAMED),
            "ack those above to see them",
        );
    }
    Ok(())
}

fn check_senders(mailbox: &Mailbox, found: &mut Findings) -> Result<()> {
    for sender in status::at_limit(mailbox)?.into_iter().take(MOST_NAMED) {
        found.warn(
            "sender_at_limit",
            format!("{} is at its limit, so its mail may have to wait: {}", sender.sender, sender.reason),
            "ack its pending mail, and remove what is archived or finished with `tailpost prune --older-than 1d --apply`",
        );
    }
    Ok(())
}
