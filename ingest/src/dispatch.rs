//! The daemon's task that routes new events, a page at a time.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailpost_node::LocalNode;
use tailpost_node::tasks::joined;
use tailpost_protocol::Result;
use tailpost_store::Mailbox;
use tailpost_store::aside::Kind;
use tailpost_store::ingest::Stored;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::switchboard::{self, Switchboard};

/// How long an event that could not be completed waits for its next try.
const REST: Duration = Duration::from_secs(5);
const FETCHES_AT_ONCE: usize = 4;
/// How long the routes' process waits for the next event.
const ENGINE_KEPT: Duration = Duration::from_secs(30);

/// Routes events in one transaction, and gives the rows of those that must be tried again.
async fn route_all(
    mailbox: &Mailbox,
    mut board: Switchboard,
    events: Vec<(Stored, String)>,
) -> Result<Vec<i64>> {
    let traces =
        board.trace(events.iter().map(|(stored, payload)| (&stored.event, payload.as_str()))).await?;
    let (mut decided, mut put_off) = (Vec::new(), Vec::new());
    // Those that have no trace stay new, and meet the config afresh.
    for ((stored, payload), trace) in events.into_iter().zip(traces) {
        let (seq, id) = (stored.seq, stored.id.clone());
        match board.decide(stored, payload, trace, false).await {
            Ok(it) => decided.push(it),
            Err(error) => {
                tracing::warn!(event = %id, %error, "not routed yet");
                put_off.push(seq);
            }
        }
    }
    for (seq, error) in switchboard::store_decided(mailbox, decided).await? {
        tracing::warn!(%error, "not routed yet");
        put_off.push(seq);
    }
    Ok(put_off)
}

/// Handoffs wait for Cairn, so they are routed beside the other events.
pub async fn route_new_events(here: LocalNode) -> Result<()> {
    let (mut resting, mut fetching) = (HashMap::<i64, Instant>::new(), HashSet::new());
    let (mut handoffs, turns) = (JoinSet::new(), Arc::new(Semaphore::new(FETCHES_AT_ONCE)));
    let (mut board, mut last_used) = (None, Instant::now());
    loop {
        board.take_if(|_| last_used.elapsed() > ENGINE_KEPT);
        resting.retain(|_, since| since.elapsed() < REST);
        let busy: Vec<i64> = resting.keys().chain(&fetching).copied().collect();
        let (rows, mut events) = (here.read(|db| db.new_events(&busy))?, Vec::new());
        let is_idle = rows.is_empty();
        for (seq, read) in rows {
            match read {
                Err(error) if error.is_isolated() => {
                    here.change(move |tx, _, now| tx.put_aside(Kind::Event, seq, &error, now)).await?
                }
                read => events.push(read?),
            }
        }
        let (slow, quick): (Vec<_>, Vec<_>) =
            events.into_iter().partition(|(stored, _)| stored.event.kind == "handoff");
        let mut next_board = || {
            let next = board.as_ref().map_or_else(|| Switchboard::new(&here), Switchboard::renewed);
            last_used = Instant::now();
            board.insert(next).clone()
        };
        for event in slow {
            let (here, board, turns, seq) = (here.clone(), next_board(), turns.clone(), event.0.seq);
            fetching.insert(seq);
            handoffs.spawn(async move {
                let _turn = turns.acquire().await;
                route_all(&here, board, vec![event]).await.map(|put_off| (seq, put_off))
            });
        }
        let mut put_off =
            if quick.is_empty() { Vec::new() } else { route_all(&here, next_board(), quick).await? };
        let ended = tokio::select! {
            biased;
            Some(ended) = handoffs.join_next() => Some(ended),
            () = here.signals.events.notified(), if is_idle => None,
            () = std::future::ready(()), if !is_idle => None,
        };
        if let Some(ended) = ended {
            let (seq, rows) = joined(ended)??;
            fetching.remove(&seq);
            put_off.extend(rows);
        }
        resting.extend(put_off.into_iter().map(|seq| (seq, Instant::now())));
    }
}
