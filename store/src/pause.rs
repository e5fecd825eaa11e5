//! Keeps Ctrl-Z from stopping a process inside a transaction, where it would hold up all the others.

use std::sync::{PoisonError, RwLock, RwLockReadGuard};

static TRANSACTIONS: RwLock<()> = RwLock::new(());

/// While this is held, [`between_transactions`] waits. One thread must not hold two.
pub(crate) fn put_off() -> RwLockReadGuard<'static, ()> {
    TRANSACTIONS.read().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `stop` once this process has no transaction open, and lets none begin meanwhile.
pub fn between_transactions(stop: impl FnOnce()) {
    let _none_open = TRANSACTIONS.write().unwrap_or_else(PoisonError::into_inner);
    stop();
}
