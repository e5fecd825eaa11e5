//! The daemon: the supervisor of its tasks, and the two doors that face the network.

mod hooks;
mod server;
mod supervisor;

pub use supervisor::serve;
