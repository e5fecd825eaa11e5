//! What a machine's owner does to it: plans for the config, `doctor`, the service, backups and imports.

pub mod agents;
pub mod backup;
pub mod bridges;
pub mod doctor;
pub mod explain;
pub mod import;
pub mod init;
pub mod plan;
pub mod policy;
pub mod restore;
pub mod service;
pub mod sources;
pub mod status;
pub mod wake_config;
mod warnings;
