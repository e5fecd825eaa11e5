//! Who is calling. Only WhoIs can say, and its answer belongs to one connection for a short time.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tailpost_config::Principal;
use tailpost_node::LocalNode;
use tailpost_node::tasks::apart;
use tailpost_protocol::{Code, Origin, Result, Sender};
use tailpost_tailnet::Me;
use tokio::sync::{Mutex, Semaphore};

/// Grants can change without a bus event, so no answer is trusted for longer.
const LIFETIME: Duration = Duration::from_secs(2);
/// A failure is remembered only long enough to spare tailscaled a stampede.
const FAILURE_LIFETIME: Duration = Duration::from_millis(100);
/// A loopback miss holds tailscaled's main lock, so lookups must not pile up.
const LOOKUPS_AT_ONCE: usize = 8;
/// How long to wait before asking again about a caller that is not known.
const SECOND_LOOK: Duration = Duration::from_millis(50);

/// An identified caller.
pub(crate) struct Caller {
    pub peer: Principal,
    pub origin: Arc<Origin>,
}

/// An answer, until it is too old or the bus has rung.
pub(crate) struct Memo<T>(Mutex<Option<(Result<T>, Instant, u64)>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> Memo<T> {
    /// The last answer, however old, if it was good.
    pub async fn last(&self) -> Option<T> {
        self.0.lock().await.as_ref().and_then(|(answer, ..)| answer.clone().ok())
    }

    async fn get<F: Future<Output = Result<T>>>(
        &self,
        epoch: &AtomicU64,
        ask: impl FnOnce() -> F,
    ) -> Result<T> {
        let mut memo = self.0.lock().await;
        let (asked, epoch) = (Instant::now(), epoch.load(Ordering::Acquire));
        match &*memo {
            Some((answer, until, then)) if asked < *until && *then == epoch => answer.clone(),
            _ => {
                // Boxed, so that the rare lookup does not swell every request's future.
                let answer = Box::pin(ask()).await;
                let until = if answer.is_ok() { asked + LIFETIME } else { Instant::now() + FAILURE_LIFETIME };
                memo.insert((answer, until, epoch)).0.clone()
            }
        }
    }
}

pub(crate) struct Identities {
    here: LocalNode,
    /// Counts bus events.
    epoch: AtomicU64,
    me: Memo<Arc<Me>>,
    lookups: Semaphore,
}

impl Identities {
    pub fn new(here: &LocalNode) -> Self {
        Self {
            here: here.clone(),
            epoch: AtomicU64::new(0),
            me: Memo::default(),
            lookups: Semaphore::new(LOOKUPS_AT_ONCE),
        }
    }

    /// Drops every remembered answer.
    pub fn forget(&self) {
        self.epoch.fetch_add(1, Ordering::AcqRel);
    }

    pub async fn me(&self) -> Result<Arc<Me>> {
        self.me.get(&self.epoch, async || self.ask_for_me().await.map(Arc::new)).await
    }

    async fn ask_for_me(&self) -> Result<Me> {
        let here = self.here.clone();
        apart(async move { here.me().await }).await
    }

    /// The caller at `address`. `memo` is its connection's own.
    pub async fn caller(&self, address: SocketAddr, memo: &Memo<Arc<Caller>>) -> Result<Arc<Caller>> {
        memo.get(&self.epoch, || self.look_up(address)).await
    }

    async fn ask(&self, me: &Arc<Me>, address: SocketAddr) -> Result<Option<Principal>> {
        let _turn = self.lookups.acquire().await;
        let (here, me) = (self.here.clone(), me.clone());
        apart(async move { here.who_is_at(&me, address).await }).await
    }

    async fn look_up(&self, address: SocketAddr) -> Result<Arc<Caller>> {
        let me = self.me().await?;
        let ip = address.ip().to_canonical();
        let relayed = me.userspace && ip.is_loopback();
        if !relayed && !tailpost_tailnet::is_tailnet_address(ip) {
            return Err(Code::Forbidden.because("not a tailnet address"));
        }
        let mut found = self.ask(&me, address).await?;
        // tailscaled may learn of a node a moment before its owner. For loopback it has already waited.
        if found.is_none() && !relayed {
            tokio::time::sleep(SECOND_LOOK).await;
            found = self.ask(&me, address).await?;
        }
        let Some(mut peer) = found else {
            // A tailscaled that has just logged out knows nobody. That must not read as a final refusal.
            self.ask_for_me().await?;
            return Err(Code::Forbidden.because("unknown tailnet peer"));
        };
        if !relayed {
            peer.ip = ip;
        }
        let origin = Origin::new(Sender::Peer(peer.clone()), me.node.name(), me.node.id.wire_name());
        Ok(Arc::new(Caller { peer, origin: Arc::new(origin) }))
    }
}
