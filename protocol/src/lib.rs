//! What tailpost says and decides: the envelope, the wire's types and every state machine.
//! There is no SQL, no I/O and no clock here: callers pass `now`.

pub mod clock;
pub mod deadline;
pub mod envelope;
mod error;
pub mod event;
pub mod file_names;
mod hint;
mod id;
pub mod json;
mod origin;
pub mod outbox;
pub mod prune;
pub mod request;
pub mod wake;
pub mod wire;
pub mod work;

pub use envelope::Envelope;
pub use error::{Cause, Code, Error, Result, bug, damaged, disk_full, unreadable_json};
pub use hint::Hint;
pub use id::{MessageId, new_token};
pub use origin::{LOCALHOST, Origin, Sender, same_name};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
