//! The one budget that all unverified callers share. When it is spent, whoever dawdles makes room.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tailpost_store::mailbox::lock;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// Further callers wait in the system's queue: a forge never tries again, so none is refused.
const SEATS: usize = 512;
/// For bodies, which are held in memory. The disk is the mail's.
const BYTES: usize = 36 << 20;
/// Part of that is kept for bodies no larger than [`SMALL`], which nearly all are.
const KEPT_FOR_SMALL: usize = 8 << 20;
const SMALL: usize = 1 << 20;
/// How far a caller may fall behind [`PACE`], in bytes a second, before it counts as dawdling.
const SLACK: Duration = Duration::from_secs(1);
const PACE: f64 = 65_536.0;
const LOOK_AGAIN: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Lobby(Mutex<Guests>);

#[derive(Default)]
struct Guests {
    seated: HashMap<u64, Guest>,
    next: u64,
}

struct Guest {
    bytes: usize,
    /// `None` while it waits for us.
    dawdles_at: Option<Instant>,
    leave: CancellationToken,
}

impl Guests {
    /// Sends away the one that has dawdled longest, among those that hold at least `bytes`.
    fn evict(&mut self, bytes: usize, now: Instant) -> bool {
        let dawdlers = self.seated.iter().filter(|(_, guest)| guest.bytes >= bytes);
        let longest =
            dawdlers.filter_map(|(id, guest)| Some((guest.dawdles_at.filter(|at| *at <= now)?, *id))).min();
        longest.and_then(|(_, id)| self.seated.remove(&id)).map(|guest| guest.leave.cancel()).is_some()
    }

    fn seat(&mut self, now: Instant) -> Option<(u64, CancellationToken)> {
        if self.seated.len() >= SEATS && !self.evict(0, now) {
            return None;
        }
        self.next += 1;
        let leave = CancellationToken::new();
        self.seated
            .insert(self.next, Guest { bytes: 0, dawdles_at: Some(now + 2 * SLACK), leave: leave.clone() });
        Some((self.next, leave))
    }

    fn reserve(&mut self, id: u64, bytes: usize, now: Instant) -> bool {
        let most = if bytes > SMALL { BYTES - KEPT_FOR_SMALL } else { BYTES };
        loop {
            let others: usize =
                self.seated.iter().filter(|(other, _)| **other != id).map(|(_, guest)| guest.bytes).sum();
            let Some(guest) = self.seated.get_mut(&id) else { return false };
            if others + bytes <= most {
                (guest.bytes, guest.dawdles_at) = (bytes, Some(now + SLACK));
                return true;
            }
            if !self.evict(1, now) {
                return false;
            }
        }
    }
}

/// One connection's place.
pub(super) struct Seat {
    lobby: Arc<Lobby>,
    id: u64,
    /// It has been sent away, and must close.
    pub leave: CancellationToken,
}

impl Lobby {
    pub async fn enter(self: &Arc<Self>) -> Seat {
        loop {
            if let Some((id, leave)) = lock(&self.0).seat(Instant::now()) {
                return Seat { lobby: self.clone(), id, leave };
            }
            sleep(LOOK_AGAIN).await;
        }
    }
}

impl Seat {
    /// Waits for room for a body of so many bytes.
    pub async fn reserve(&self, bytes: usize) {
        while !lock(&self.lobby.0).reserve(self.id, bytes, Instant::now()) {
            sleep(LOOK_AGAIN).await;
        }
    }

    pub fn handle_bytes(&self, bytes: usize) {
        let earned = Duration::from_secs_f64(f64::from(u32::try_from(bytes).unwrap_or(u32::MAX)) / PACE);
        self.update(|guest| {
            guest.dawdles_at = guest.dawdles_at.map(|at| (at + earned).min(Instant::now() + SLACK))
        });
    }

    /// Its body has arrived, so the next move is ours.
    pub fn handle_body_end(&self) {
        self.update(|guest| guest.dawdles_at = None);
    }

    /// Only a caller that has proved itself earns time for another request.
    pub fn handle_answer(&self, is_stored: bool) {
        let slack = if is_stored { 2 * SLACK } else { Duration::ZERO };
        self.update(|guest| (guest.bytes, guest.dawdles_at) = (0, Some(Instant::now() + slack)));
    }

    fn update(&self, change: impl FnOnce(&mut Guest)) {
        if let Some(guest) = lock(&self.lobby.0).seated.get_mut(&self.id) {
            change(guest);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.lobby.0).seated.remove(&self.id);
    }
}
