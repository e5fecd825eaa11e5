//! What the asynchronous tasks of every room have in common.

use tailpost_config::Time;
use tailpost_protocol::{Result, bug};
use tokio::task::JoinError;
use tokio::time::sleep;

/// A task's result, with a panic as an error.
pub fn joined<T>(ended: Result<T, JoinError>) -> Result<T> {
    ended.map_err(|_| bug("a background task panicked"))
}

/// Sleeps until a moment, or for ever.
pub async fn sleep_until(moment: Option<Time>) {
    match moment {
        Some(moment) => sleep(moment.since(Time::now())).await,
        None => std::future::pending().await,
    }
}

/// Runs disk work away from the thread that serves the network.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    joined(tokio::task::spawn_blocking(work).await)?
}

/// Runs a future that reads the store or the config away from the thread that serves the network. It is not cancelled.
pub async fn apart<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let runtime = tokio::runtime::Handle::current();
    blocking(move || runtime.block_on(work)).await
}
