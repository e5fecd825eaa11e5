//! The trace that every refusal leaves, in the log and for `policy show`.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::response::Response;
use futures_util::FutureExt;
use tailpost_config::{NodeId, Principal, Time, text};
use tailpost_store::mailbox::lock;
use tailpost_store::refusals;

use super::Server;
use super::context::Connection;
use super::reply::{Refusal, RefusedPeers};

/// For so long a trace stands for the same refusal again.
const WINDOW: Duration = Duration::from_secs(10);
/// How many different refusals of one caller are traced in that time.
const IN_WINDOW: usize = 20;
const LONGEST_REASON: usize = 400;

/// What was traced lately, so that a refused caller cannot fill the log or keep the disk busy.
/// Callers that are not identified count as one.
#[derive(Default)]
pub(super) struct Recent(HashMap<Option<NodeId>, Vec<(Instant, String)>>);

impl Recent {
    fn is_due(&mut self, caller: Option<NodeId>, what: String, now: Instant) -> bool {
        self.0.retain(|_, traced| {
            traced.retain(|(at, _)| now.duration_since(*at) < WINDOW);
            !traced.is_empty()
        });
        let traced = self.0.entry(caller).or_default();
        let is_due = traced.len() < IN_WINDOW && traced.iter().all(|(_, earlier)| *earlier != what);
        if is_due {
            traced.push((now, what));
        }
        is_due
    }
}

impl Server {
    /// Traces what an answer refuses, if anything. Every answer passes through here.
    pub(super) async fn trace_answer(&self, connection: &Connection, response: &mut Response) {
        let refusals = match (response.extensions_mut().remove(), response.status()) {
            (Some(RefusedPeers(refusals)), _) => refusals,
            (None, status) if status.is_client_error() => vec![Refusal::new(status, status.to_string())],
            (None, _) => return,
        };
        // Boxed, so that the rare refusal does not swell every request's future.
        Box::pin(async {
            for refusal in &refusals {
                self.trace_on(connection, refusal).await;
            }
        })
        .await;
    }

    pub(super) async fn trace_on(&self, connection: &Connection, refusal: &Refusal) {
        let caller = connection.caller.last().await;
        if let Some(caller) = caller.as_ref().filter(|_| refusal.status == StatusCode::PAYLOAD_TOO_LARGE) {
            self.look_for_results(&caller.peer).await;
        }
        let stored = self.trace(connection.address.ip(), caller.as_ref().map(|caller| &caller.peer), refusal);
        // The refusal goes out even if the store is held up, which may be its very reason.
        if !refusal.status.is_server_error() {
            let _ = tokio::time::timeout(Duration::from_secs(1), stored).await;
        }
    }

    /// Logs a refusal and starts to store it. The future only waits for that, so it is safe to drop.
    pub(super) fn trace(
        &self,
        ip: IpAddr,
        peer: Option<&Principal>,
        refusal: &Refusal,
    ) -> impl Future<Output = ()> + use<> {
        let (ip, status, at) = (ip.to_canonical(), refusal.status.as_u16(), Time::now());
        let reason = match &refusal.by_policy {
            Some(refused) => refused.to_string(),
            None => text::prefix(&refusal.error, LONGEST_REASON).into(),
        };
        let is_due = lock(&self.refusals).is_due(
            peer.map(|peer| peer.id.clone()),
            format!("{ip} {reason}"),
            Instant::now(),
        );
        let stored = is_due.then(|| {
            tracing::info!(
                peer = peer.map_or_else(|| ip.to_string(), Principal::name),
                status,
                reason,
                "refused"
            );
            let (peer, by_policy) = (peer.cloned(), refusal.by_policy.clone());
            self.here.write(move |tx| match (peer.clone(), reason.clone()) {
                (Some(peer), reason) => {
                    let admitted_by = by_policy.as_ref().and_then(|refused| refused.admitting_rule(&peer));
                    tx.note_refusal(&refusals::RefusedPeer { at, peer, reason, admitted_by }, status)
                }
                (None, reason) => tx.note_unidentified(&refusals::Unidentified { at, ip, reason }, status),
            })
        });
        futures_util::future::OptionFuture::from(stored).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short_and_hides_no_other_callers_refusal() {
        let (mut recent, start) = (Recent::default(), Instant::now());
        assert!(recent.is_due(None, "same".into(), start));
        assert!(!recent.is_due(None, "same".into(), start + WINDOW / 2));
        let traced = (0..1000).filter(|n| recent.is_due(None, n.to_string(), start)).count();
        assert_eq!(traced, IN_WINDOW - 1);
        assert!(recent.is_due(Some(NodeId("a".into())), "same".into(), start));
        assert!(recent.is_due(None, "same".into(), start + WINDOW));
    }
}
