//! Everything tailpost does: the operations that the CLI and MCP share, and the daemon's tasks.

mod app;
mod bell;
pub mod bridge;
mod courier;
mod directory;
mod files;
mod health;
mod holders;
mod ingest;
mod link;
pub mod ops;
mod poller;
mod process;
mod secret;
pub mod serve;
mod server;
mod settings;
mod wake;
mod way_in;
pub mod worker;
mod writer;

pub use app::App;
pub use bell::Changes;
pub use files::Fetched;
pub use health::Report;
pub use ingest::run_route_engine;
pub use link::{AgentInfo, Info};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Locks a mutex whose data stays usable if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
