//! The home and its SQLite store. No network, and no clock: callers pass `now`.

// For the trial that the tests share with a fuzz target.
#[cfg(test)]
extern crate self as tailpost_store;

pub mod account;
pub mod aside;
pub mod census;
pub mod db;
#[cfg(test)]
mod doors;
#[cfg(test)]
mod exchanges;
pub mod feed;
pub mod files;
pub mod history;
pub mod home;
pub mod import;
pub mod inbox;
pub mod ingest;
pub mod intake;
pub mod keys;
pub mod mailbox;
pub mod outbox;
pub mod pause;
pub mod peers;
pub mod prune;
pub mod record;
pub mod refusals;
pub mod request;
pub mod restore;
mod timers;
pub mod wakes;
pub mod work;

pub use db::{Db, Store, Tx};
pub use home::Home;

pub use mailbox::Mailbox;
