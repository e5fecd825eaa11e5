//! Fetches files on arrival, so that the sender's laptop can close.

use std::collections::HashSet;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_protocol::{Code, Result};
use tailpost_store::aside::Kind;
use tokio::task::JoinSet;

use super::fetch;
use crate::LocalNode;
use crate::tasks::{joined, sleep_until};

const AT_ONCE: usize = 32;
/// The longest that one sender has its place at a time. What has arrived by then is kept for the next try.
const LONGEST_TURN: Duration = Duration::from_mins(10);

/// The daemon's task. It takes one message at a time from each sender.
pub async fn prefetch(here: LocalNode) -> Result<()> {
    let (mut returned, mut called) = (here.signals.returned.subscribe(), here.signals.called.subscribe());
    let (mut fetches, mut busy) = (JoinSet::new(), HashSet::<String>::new());
    loop {
        let next = here.read(|db| db.next_prefetch(&busy.iter().map(String::as_str).collect::<Vec<_>>()))?;
        let next = next.filter(|_| busy.len() < AT_ONCE);
        if let Some((seq, sender, _)) = next.clone().filter(|(.., due_at)| *due_at <= Time::now()) {
            busy.insert(sender.clone());
            let here = here.clone();
            fetches.spawn(async move { attempt(&here, seq).await.map(|()| sender) });
            continue;
        }
        let back = tokio::select! {
            () = here.signals.files.notified() => continue,
            () = sleep_until(next.as_ref().map(|(.., due_at)| *due_at)) => continue,
            Some(ended) = fetches.join_next() => {
                busy.remove(&joined(ended)??);
                continue;
            }
            node = returned.recv() => node,
            node = called.recv(), if next.is_some() => node,
        };
        let sender = back.ok().flatten().map(|node| node.stable_name());
        if here.read(|db| db.awaits_sender(sender.as_deref(), Time::now()))? {
            here.change(move |tx, _, now| tx.hasten_prefetches(sender.as_deref(), now)).await?;
        }
    }
}

async fn attempt(here: &LocalNode, seq: i64) -> Result<()> {
    let message = match here.read(|db| db.message_at(seq)).and_then(|it| it.require_whole().map(|()| it)) {
        Err(error) if error.is_isolated() => {
            return here.change(move |tx, _, now| tx.put_aside(Kind::Message, seq, &error, now)).await;
        }
        read => read?,
    };
    let fetched = tokio::time::timeout(LONGEST_TURN, fetch::fetch_unasked(here, &message)).await;
    let Err(error) = fetched.unwrap_or_else(|_| Err(Code::Unreachable.because("the transfer is slow")))
    else {
        return Ok(());
    };
    // The error names a file, which is the sender's content and stays out of the log.
    tracing::info!(id = %message.id(), code = <&str>::from(error.code), "files not fetched");
    let may_pass =
        error.is_own_fault() || matches!(error.code, Code::Unreachable | Code::DiskFull | Code::OverQuota);
    here.record(move |tx, config, now| tx.prefetch_failed(config, &message, &error.message, may_pass, now))
        .await
}
