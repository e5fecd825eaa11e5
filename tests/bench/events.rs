//! Signed webhook deliveries, accepted and routed to an agent.

use std::cell::Cell;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use hmac::{Hmac, KeyInit, Mac};
use serde_json::json;
use sha2::Sha256;
use tailpost_testkit::http::request_bytes;
use tailpost_testkit::{Machine, eventually};

use crate::TEXT_BYTES;
use crate::accepts::{SENDERS, plain_rate};
use crate::load::{Server, WARM_UP, drive_for, is_http_success, length, per_second};
use crate::report::Goal::AtLeast;
use crate::report::{compare, in_turn, line, median};
use crate::size::runs;
use crate::store::count;

const SECRET: &str = "a secret for the benchmark alone";

/// A daemon with a GitHub source, whose issues go to one agent.
struct Hooks {
    machine: Machine,
    port: u16,
    /// An opened issue, cut where its number goes. The number makes each delivery a new event.
    payload: (String, String),
    issues: Cell<u32>,
}

impl Hooks {
    fn start() -> Self {
        let (world, port) = (crate::world(), tailpost_tailnet::sim::free_port().unwrap());
        let secret = world.path("secret");
        std::fs::write(&secret, SECRET).unwrap();
        std::fs::set_permissions(&secret, PermissionsExt::from_mode(0o600)).unwrap();
        let config = json!({
            "max_pending_bytes": 1u64 << 40,
            "agents": {"lead": {}},
            "ingest_listen": format!("127.0.0.1:{port}"),
            "sources": {"gh": {"type": "github", "secret_file": secret, "authors": ["octocat"]}},
            "routes": [{"id": "issues", "expr": ".kind == \"issue\"", "action": {"to": ["@lead"], "wake": "batch"}}],
        });
        let machine = world.daemon("receiver", &config);
        eventually("the hooks' listener", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let (user, text) = (json!({"login": "octocat"}), "x".repeat(TEXT_BYTES));
        let issue = json!({"number": "N", "title": "It broke", "body": text, "user": user});
        let payload =
            json!({"action": "opened", "issue": issue, "repository": {"full_name": "a/b"}, "sender": user});
        let payload = payload.to_string().split_once("\"N\"").map(|(a, b)| (a.into(), b.into())).unwrap();
        Self { machine, port, payload, issues: Cell::default() }
    }

    fn await_routing(&self) {
        eventually("the routing", || count(&self.machine, "events WHERE state = 'new'") == 0);
    }
}

impl Server for Hooks {
    fn connect(&self, _: usize) -> TcpStream {
        TcpStream::connect(("127.0.0.1", self.port)).unwrap()
    }

    fn request(&self, _: usize, count: usize, bytes: &mut Vec<u8>) {
        assert_eq!(count, 1, "a delivery holds one event");
        self.issues.update(|issues| issues + 1);
        let body = format!("{}{}{}", self.payload.0, self.issues.get(), self.payload.1);
        let mac = Hmac::<Sha256>::new_from_slice(SECRET.as_bytes()).unwrap().chain_update(&body).finalize();
        let signature = format!("sha256={}", data_encoding::HEXLOWER.encode(&mac.into_bytes()));
        let headers = [
            ("Content-Type", "application/json"),
            ("X-GitHub-Event", "issues"),
            ("X-Hub-Signature-256", signature.as_str()),
        ];
        bytes.extend(request_bytes("POST /hooks/gh", &headers, Some(body.as_bytes())));
    }

    fn is_answered(&self, _: usize, bytes: &[u8]) -> bool {
        is_http_success(bytes)
    }

    fn stored(&self) -> usize {
        count(&self.machine, "events")
    }
}

/// The events a second that were answered, and the same with the time until the last was routed.
fn rates() -> (f64, f64) {
    let hooks = Hooks::start();
    drive_for(WARM_UP, &hooks, SENDERS, 1);
    hooks.await_routing();
    let started = Instant::now();
    let figures = drive_for(length(), &hooks, SENDERS, 1);
    hooks.await_routing();
    let routed = per_second(figures.accepted, started.elapsed());
    assert_eq!(count(&hooks.machine, "messages"), hooks.stored(), "each event makes one message");
    (figures.per_second, routed)
}

pub fn run() {
    let mut accepted = Vec::new();
    let mut routed = || {
        let (answered, routed) = rates();
        accepted.push(answered);
        routed
    };
    let [ours, plain] = in_turn(runs(), [&mut routed, &mut plain_rate]);
    compare("accepted and routed, 64 senders, a second", ours, ("/msg", plain), AtLeast(0.25));
    line(&format!("    accepted alone: {:.0} a second", median(accepted)));
}
