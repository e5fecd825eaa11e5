//! The five machines. Each has a disk and a clock of its own, a daemon and a worker.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, RwLock};

use serde_json::json;
use tailpost_testkit::{Machine, Running, World, script};

/// The one machine whose rule lets it wake nobody.
pub const CAPPED: &str = "e";

/// Both logs are outside the home, so that a full disk cannot hide a repeat.
const ADAPTER: &str = r#"echo "$TAILMSG_MSG_ID" >>"$TAILPOST_HOME.woken"; sleep 0.1"#;
const SERVICE: &str = r#"echo "$TAILMSG_MSG_ID" >>"$TAILPOST_HOME.runs"; sleep 0.1
    [ ! -d "$TAILPOST_FILES" ] || cp "$TAILPOST_FILES"/* "$TAILPOST_RESULT_FILES" && echo "did $TAILMSG_MSG_ID""#;

pub struct Site {
    pub hosts: [Host; 5],
    pub rogue: Machine,
    /// What each probe was, and whether it arrived.
    pub probes: Mutex<Vec<(String, bool)>>,
    /// The ids and texts of the messages that a restore may have lost, or set back.
    pub in_doubt: Mutex<HashSet<String>>,
}

pub struct Host {
    worker: Mutex<Option<Running>>,
    pub machine: Machine,
    pub config: String,
    /// Held by each sender while it runs a command, and by whoever replaces the home.
    pub commands: RwLock<()>,
}

impl Site {
    pub fn start() -> Self {
        let world = World::new();
        let hosts = ["a", "b", "c", "d", CAPPED].map(|name| Host::start(&world, name));
        let rogue = world.node(super::rogue::NAME, |node| node.user = "rogue@example.com".into());
        let site = Self { hosts, rogue, probes: Mutex::default(), in_doubt: Mutex::default() };
        for host in &site.hosts {
            host.attend(&site);
        }
        site
    }
}

impl Host {
    fn start(world: &World, name: &str) -> Self {
        std::fs::create_dir(world.path(name)).unwrap();
        let mounted = Command::new("mount").args(["-t", "tmpfs", "tmpfs"]).arg(world.path(name)).status();
        assert!(mounted.unwrap().success(), "tests/faults/run gives these tests the right to mount");
        let mut machine =
            world.node(name, |node| node.tags.extend((name == CAPPED).then(|| "tag:ci".into())));
        machine.configure(&json!({
            "wake_policy": {"peers": {"user:me@example.com": "now"}},
            "wake_rate": 1_000_000,
            "min_free_bytes": 0,
            "max_pending_bytes": 32 << 20,
            "agents": {
                "mail": {"wake_adapter": script(ADAPTER)},
                "service": {"accept_from": ["user:me@example.com", "tag:ci", "user:rogue@example.com"]},
            },
        }));
        machine.environment = vec![
            ("LD_PRELOAD", std::env::var_os("FAKETIME_LIBRARY").unwrap()),
            ("FAKETIME_TIMESTAMP_FILE", world.path(&format!("{name}.clock")).into()),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
            ("NO_FAKE_STAT", "1".into()),
        ];
        let config = std::fs::read_to_string(machine.home.join("config.json")).unwrap();
        let host = Self { worker: Mutex::default(), machine, config, commands: RwLock::default() };
        host.set_clock(0);
        host.machine.serve();
        host
    }

    /// The file beside the home that has this ending.
    pub fn beside(&self, ending: &str) -> PathBuf {
        self.machine.home.with_extension(ending)
    }

    /// The ids that the adapter or the service has logged.
    pub fn log(&self, ending: &str) -> Vec<String> {
        self.machine.lines(self.beside(ending).to_str().unwrap())
    }

    pub fn set_clock(&self, seconds_ahead: i32) {
        std::fs::write(self.beside("next"), format!("{seconds_ahead:+}")).unwrap();
        std::fs::rename(self.beside("next"), self.beside("clock")).unwrap();
    }

    /// Fails if the disk already holds more than that.
    pub fn resize_disk(&self, size: &str) -> bool {
        let mut mount = Command::new("mount");
        mount.args(["-o", &format!("remount,size={size}")]).arg(&self.machine.home);
        mount.stderr(Stdio::null()).status().unwrap().success()
    }

    pub fn kill_worker(&self) {
        self.worker.lock().unwrap().take();
    }

    pub fn signal_worker(&self, name: &str) {
        if let Some(worker) = &*self.worker.lock().unwrap() {
            worker.signal(name);
        }
    }

    /// Starts a worker if there is none, as a service manager would.
    pub fn keep_worker(&self) {
        let mut worker = self.worker.lock().unwrap();
        if worker.as_mut().is_none_or(|worker| worker.child.try_wait().unwrap().is_some()) {
            let mut work = self.machine.command("work --agent service --complete-on-exit --concurrency 3 --");
            work.args(["/bin/sh", "-c", SERVICE]).stdout(Stdio::null()).stderr(Stdio::null());
            *worker = Some(Running::start(&mut work));
        }
    }

    /// Does what the machine's owner would: fails the requests that are held, or overdue and unclaimed.
    pub fn attend(&self, site: &Site) {
        let machine = &self.machine;
        assert!(machine.with_daemon(|daemon| daemon.child.try_wait().unwrap().is_none()), "a daemon gave up");
        self.keep_worker();
        let held = machine.rows("inbox --unresolved");
        let repeats = held.iter().filter(|row| row["reason"] == "restored");
        site.in_doubt.lock().unwrap().extend(repeats.map(|row| row["text_preview"].as_str().unwrap().into()));
        let requests = machine.rows("request list --limit 1000000");
        let is_overdue = |id| requests.iter().any(|view| view["id"] == id && view["state"] == "timed_out");
        for row in machine.rows("inbox --pending --agent service") {
            if row["state"] == "held" || row["state"] == "ready" && is_overdue(row["id"].clone()) {
                machine.run(&format!("resolve {} --failed 'given up'", row["id"]));
            }
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.kill_worker();
        self.machine.kill();
        let _ = Command::new("umount").arg("--lazy").arg(&self.machine.home).status();
    }
}
