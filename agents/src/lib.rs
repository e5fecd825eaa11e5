//! What a wake or a job runs: a program, a webhook, a worker, Codex or Claude Code.

pub mod bridge;
pub mod check;
mod exec;
mod handover;
pub mod wakes;
mod webhook;
pub mod worker;
