//! The operations behind commands and MCP tools. Each gives data, and prints nothing.

mod agent_view;
pub mod agents;
pub mod await_work;
pub mod backup;
pub mod doctor;
pub mod explain;
pub mod import;
pub mod inbox;
pub mod ingest;
pub mod init;
mod order;
pub mod outbox;
pub mod peers;
pub mod plan;
pub mod policy;
mod prune;
pub mod requests;
pub mod restore;
pub mod roles;
pub mod send;
pub mod service;
pub mod sessions;
pub mod status;
pub mod wake_config;
mod warnings;
pub mod why;
pub mod work;
