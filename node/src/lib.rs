//! One open home on a tailnet: the typed operations that every door calls, and the tasks that move its mail.

pub mod agents;
pub mod api;
pub mod clock;
pub mod courier;
pub mod files;
pub mod link;
mod local;
pub mod lookout;
pub mod outside;
pub mod poller;
pub mod process;
pub mod prune;
pub mod sessions;
pub mod sweeper;
pub mod tasks;
pub mod way_in;

pub use api::Api;
pub use local::{LocalNode, unavailable};
