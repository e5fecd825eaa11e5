//! Real daemons and commands on a simulated tailnet, for the tests and the benchmark.
#![cfg(unix)]

pub mod crowd;
pub mod http;
mod machine;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use machine::*;
use serde_json::{Value, json};
use tailpost_tailnet::sim::{SimNode, Tailnet};
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub const SUFFIX: &str = "example.ts.net";

/// The binary under test: the one in `TAILPOST`, or else the one that cargo has built.
pub fn program() -> PathBuf {
    let named = std::env::var_os("TAILPOST").or_else(|| std::env::var_os("CARGO_BIN_EXE_tailpost"));
    named.expect("run this through cargo, or set TAILPOST").into()
}

/// One tailnet, and the folder that holds its machines' homes.
#[derive(Clone)]
pub struct World {
    pub net: Tailnet,
    pub runtime: Arc<Runtime>,
    folder: Arc<TempDir>,
}

impl World {
    pub fn new() -> Self {
        Self::within(&std::env::temp_dir())
    }

    pub fn within(parent: &Path) -> Self {
        let folder = tempfile::Builder::new().prefix("tp").tempdir_in(parent).unwrap();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self {
            net: Tailnet::new(folder.path(), SUFFIX),
            runtime: Arc::new(runtime),
            folder: Arc::new(folder),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A node with a tailscaled and a home, but no daemon yet.
    pub fn node(&self, name: &str, shape: impl FnOnce(&mut SimNode)) -> Machine {
        self.net.add(name, shape).unwrap();
        let machine = Machine::new(self, name);
        machine.start_tailscale();
        machine.configure(&json!({}));
        machine
    }

    /// A node whose daemon is listening.
    pub fn daemon(&self, name: &str, config: &Value) -> Machine {
        let machine = self.node(name, |_| {});
        machine.configure(config);
        machine.serve();
        machine
    }
}

impl Default for World {
    fn default() -> Self {
        Self::new()
    }
}

/// Waits for a condition, and gives its value.
#[track_caller]
pub fn until<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(started.elapsed() < Duration::from_mins(1), "gave up waiting for {what}");
        std::thread::sleep(
            (started.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || holds().then_some(()));
}

/// `base`, with the keys of `extra` on top.
pub fn merged(mut base: Value, extra: &Value) -> Value {
    base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    base
}

/// An adapter that runs a shell script in the home. The record's path is its `$1`.
pub fn script(body: &str) -> Value {
    json!({"type": "exec", "argv": ["/bin/sh", "-c", body, "adapter"]})
}
