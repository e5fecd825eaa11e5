//! The envelope, the store, and the state machines over it. No network, and no clock: callers pass `now`.

// For the trial that the tests share with a fuzz target.
#[cfg(test)]
extern crate self as tailpost_mailbox;

pub mod account;
pub mod aside;
pub mod census;
#[cfg(test)]
mod doors;
pub mod envelope;
mod error;
pub mod files;
pub mod history;
pub mod home;
mod id;
pub mod import;
pub mod inbox;
pub mod ingest;
pub mod intake;
pub mod json;
pub mod keys;
mod origin;
pub mod outbox;
pub mod peers;
pub mod prune;
pub mod record;
pub mod refusals;
pub mod request;
pub mod restore;
pub mod store;
pub mod wakes;
pub mod work;

pub use envelope::Envelope;
pub use error::{Cause, Code, Error, Result};
pub use home::Home;
pub use id::MessageId;
pub use origin::{Origin, Sender};
pub use store::{Db, Store, Tx};
