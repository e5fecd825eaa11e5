//! Black-box tests: the real binary, real sockets, and a simulated tailnet.
#![cfg(unix)]

mod access;
mod bad_input;
mod bridges;
mod claims;
mod clocks;
mod config;
mod crashes;
mod crew;
mod daemon;
mod damage;
mod doctor;
mod files;
mod folders;
mod gitea;
mod homes;
mod hooks;
mod import;
mod keys;
mod layout;
mod mail;
mod manual;
mod mcp;
mod nodes;
mod outbox;
mod outcomes;
mod platforms;
mod pull;
mod quotas;
mod requests;
mod restores;
mod routes;
mod simulator;
mod slips;
mod sources;
mod stalls;
mod strays;
mod telegram;
mod unreadable;
mod upgrade;
mod upkeep;
mod vectors;
mod waits;
mod waking;
mod worker;
mod yobiru;

/// Checks that a text has some words in it, and shows the text if not.
#[track_caller]
fn assert_has(text: impl std::fmt::Display, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "expected {words:?} in:\n{text}");
}

/// The folder of recorded vectors, which is not part of this project. Tests that need it are ignored.
fn vectors_folder() -> std::path::PathBuf {
    std::env::var_os("TAILPOST_VECTORS").expect("TAILPOST_VECTORS is not set").into()
}

fn read_json(path: &std::path::Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Compares output with an inline snapshot, with ids, times, ports and temporary paths masked.
macro_rules! assert_output {
    ($text:expr, @$snapshot:literal) => {
        insta::with_settings!({filters => vec![
            (r"\b[0-9a-z]{20}\b", "[id]"),
            (r"(\d{4}-)?\d\d-\d\d \d\d:\d\d(:\d\d)?", "[time]"),
            (r"/\S*/tp\w{6}/", "[tmp]/"),
            (r"([a-z]):\d{4,5}\b", "$1:[port]"),
        ]}, { insta::assert_snapshot!($text, @$snapshot) })
    };
}
pub(crate) use assert_output;
