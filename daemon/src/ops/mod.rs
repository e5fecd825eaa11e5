//! The operations behind commands and MCP tools. Each gives data, and prints nothing.

pub mod agents;
pub mod explain;
pub mod inbox;
pub mod outbox;
pub mod peers;
pub mod plan;
pub mod policy;
pub mod requests;
pub mod send;
pub mod wake_config;
