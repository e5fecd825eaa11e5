//! How the running daemon is doing, for `/health` and for the commands that ask.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Mutex;

use crate::Home;
use serde::{Deserialize, Serialize};
use tailpost_protocol::{Cause, Error, Result, VERSION};

use super::lock;

/// What a daemon says of itself. It is a file, so that it can tell of a store that has failed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DaemonReport {
    pub pid: u32,
    pub version: String,
    /// Differs from one start to the next.
    pub instance: Option<String>,
    pub listening: Vec<SocketAddr>,
    /// By the part that has them.
    pub problems: BTreeMap<String, String>,
}

fn path(home: &Home) -> PathBuf {
    home.state().join("daemon.json")
}

impl DaemonReport {
    /// `None` if no daemon runs.
    pub fn of(home: &Home) -> Result<Option<Self>> {
        let read = || serde_json::from_slice(&fs_err::read(path(home)).ok()?).ok();
        Ok(home.daemon_runs()?.then(|| read().unwrap_or_default()))
    }
}

#[derive(Default)]
pub struct Health {
    report: Mutex<DaemonReport>,
    /// Only a daemon publishes.
    home: Option<Home>,
}

impl Health {
    pub fn published(home: &Home) -> Self {
        let instance = Some(format!("{:016x}", rand::random::<u64>()));
        let report = DaemonReport {
            pid: std::process::id(),
            version: VERSION.into(),
            instance,
            ..DaemonReport::default()
        };
        let health = Self { report: Mutex::new(report), home: Some(home.clone()) };
        health.publish(&lock(&health.report));
        health
    }

    /// Records a part's problem, or that it has none. Only a change is logged.
    pub fn set(&self, part: &'static str, problem: Option<String>) {
        let mut report = lock(&self.report);
        if report.problems.get(part) == problem.as_ref() {
            return;
        }
        if let Some(problem) = problem {
            tracing::warn!(part, problem, "degraded");
            report.problems.insert(part.into(), problem);
        } else {
            tracing::info!(part, "recovered");
            report.problems.remove(part);
        }
        self.publish(&report);
    }

    /// Records how a transaction went. `Ok` has the number of rows written.
    pub fn note_write(&self, outcome: Result<u64, &Error>) {
        let error = match outcome {
            Ok(rows) => {
                self.set("store_locked", None);
                self.set("store_replaced", None);
                // Writing nothing works on a full disk too.
                if rows > 0 {
                    self.set("store", None);
                }
                return;
            }
            Err(error) if error.is_isolated() => return,
            Err(error) => error,
        };
        let part = match error.cause {
            Some(Cause::Busy) => "store_locked",
            Some(Cause::Replaced) => "store_replaced",
            Some(Cause::Damage) => "store_damaged",
            _ => "store",
        };
        self.set(part, Some(error.to_string()));
    }

    pub fn set_listening(&self, mut addresses: Vec<SocketAddr>) {
        addresses.sort();
        let mut report = lock(&self.report);
        if report.listening != addresses {
            report.listening = addresses;
            self.publish(&report);
        }
    }

    pub fn report(&self) -> DaemonReport {
        lock(&self.report).clone()
    }

    pub fn troubled_parts(&self) -> Vec<String> {
        lock(&self.report).problems.keys().cloned().collect()
    }

    /// If this is lost, `/health` and the log still have it.
    fn publish(&self, report: &DaemonReport) {
        if let Some(home) = &self.home {
            home.keep_note(&path(home), serde_json::json!(report).to_string().as_bytes());
        }
    }
}
