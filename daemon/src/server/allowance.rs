//! One peer's share of connections, uploads and memory.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use tailpost_protocol::{Code, Error};
use tailpost_store::mailbox::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const CONNECTIONS: usize = 128;

/// Callers that are not admitted have this many each, and [`CONNECTIONS`] between them.
const STRANGERS_CONNECTIONS: usize = 16;

/// Connections that are being told why they are not served. Further ones are told in haste.
const TURNED_AWAY: usize = 32;

const UPLOADS: usize = 8;

/// The bytes of one peer's bodies that are in memory at once. Further requests wait their turn.
pub(super) const BODY_BYTES: u32 = 16 << 20;

/// One peer's share.
pub(super) struct Allowance {
    connections: Arc<Semaphore>,
    /// Long polls. Further ones are answered at once.
    pub holds: Semaphore,
    pub body_bytes: Semaphore,
    /// The tokens that are being uploaded to.
    uploads: Mutex<HashSet<String>>,
    pub turned_away: Semaphore,
}

pub(super) struct Allowances {
    peers: Mutex<HashMap<String, Weak<Allowance>>>,
    strangers: Arc<Semaphore>,
}

impl Default for Allowances {
    fn default() -> Self {
        Self { peers: Mutex::default(), strangers: Arc::new(Semaphore::new(CONNECTIONS)) }
    }
}

/// One upload under way.
pub(super) struct Uploading<'a>(&'a Allowance, String);

impl Drop for Uploading<'_> {
    fn drop(&mut self) {
        lock(&self.0.uploads).remove(&self.1);
    }
}

impl Allowance {
    /// Room is reserved for each file once, so only one copy of it may be arriving.
    pub fn upload(&self, token: &str) -> Result<Uploading<'_>, Error> {
        let mut uploads = lock(&self.uploads);
        if uploads.len() >= UPLOADS || !uploads.insert(token.into()) {
            return Err(
                Code::OverQuota.because(format!("this file, or {UPLOADS} others, are still being uploaded"))
            );
        }
        Ok(Uploading(self, token.into()))
    }
}

impl Allowances {
    /// A place for one more of a caller's connections, or why there is none.
    pub fn seat(
        &self,
        allowance: &Allowance,
        is_stranger: bool,
    ) -> Result<[Option<OwnedSemaphorePermit>; 2], String> {
        let cost = if is_stranger { CONNECTIONS / STRANGERS_CONNECTIONS } else { 1 };
        let own = allowance.connections.clone().try_acquire_many_owned(cost.try_into().unwrap_or(1));
        let own = own.map_err(|_| format!("too many connections (max {} for a peer)", CONNECTIONS / cost))?;
        let shared = is_stranger.then(|| self.strangers.clone().try_acquire_owned()).transpose();
        let shared = shared.map_err(|_| "too many connections from callers that are not admitted")?;
        Ok([Some(own), shared])
    }

    pub fn of(&self, peer: String) -> Arc<Allowance> {
        let mut all = lock(&self.peers);
        all.get(&peer).and_then(Weak::upgrade).unwrap_or_else(|| {
            let fresh = Arc::new(Allowance {
                connections: Arc::new(Semaphore::new(CONNECTIONS)),
                holds: Semaphore::new(CONNECTIONS / 2),
                body_bytes: Semaphore::new(BODY_BYTES as usize),
                uploads: Mutex::default(),
                turned_away: Semaphore::new(TURNED_AWAY),
            });
            all.retain(|_, allowance| allowance.strong_count() > 0);
            all.insert(peer, Arc::downgrade(&fresh));
            fresh
        })
    }
}
