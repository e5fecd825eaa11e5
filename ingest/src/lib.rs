//! Work from outside the tailnet: sources, their events, and the routes that make messages of them.

mod cairn;
pub mod dispatch;
pub mod dry_run;
pub mod engine;
pub mod events;
pub mod refusals;
pub mod sources;
pub mod switchboard;
pub mod telegram;
