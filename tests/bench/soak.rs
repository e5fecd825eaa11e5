//! Ten minutes of every kind of traffic, to see whether memory and descriptors stay flat.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::json;
use tailpost_testkit::crowd::Crowd;
use tailpost_testkit::http::Wire;
use tailpost_testkit::{Machine, script};

use crate::accepts::Tailpost;
use crate::process::{daemon_id, megabytes};
use crate::report::Goal::AtMost;
use crate::report::{compare, line, median};
use crate::size::sized;
use crate::store::count;

/// The second of these parts is compared with the last. In the first, caches fill.
const PARTS: u32 = 5;

fn round(pair: &Tailpost, refused: &Machine, hooks: &str, n: u32) {
    let Tailpost { sender, receiver, .. } = pair;
    let mut wire = sender.connect(receiver);
    for count in [1, 1, 1, 200] {
        pair.post(&mut wire, count);
    }
    assert_eq!(wire.post("/msg", &json!({"v": 2})).status, 400);
    assert_eq!(refused.post(receiver, &json!({})).status, 403);
    drop(Crowd::gather(sender, receiver, 3));
    let event = json!({"key": n.to_string()}).to_string();
    let mut wire = Wire::new(TcpStream::connect(hooks).unwrap());
    assert_eq!(
        wire.request("POST /hooks/ci", &[("Authorization", "Bearer UTC")], Some(event.as_bytes())).status,
        202
    );

    let id = sender.id("send receiver/mail hello --wake now --file file");
    receiver.ok(&format!("reply {id} hello --file file"));
    receiver.ok(&format!("ack {id}"));
    for transport in ["push", "pull"] {
        let id =
            sender.id(&format!("request send receiver/service work --file file --transport {transport}"));
        sender.ok(&format!("request wait {id}"));
    }
    if n.is_multiple_of(50) {
        receiver.ok(&format!("wake-config --rate {} --replace --apply", 1_000_000 + n));
        receiver.start_tailscale();
        receiver.ok("prune --older-than 1m --apply");
    }
}

pub fn run() {
    let hooks = format!("127.0.0.1:{}", tailpost_tailnet::sim::free_port().unwrap());
    let config = json!({
        "deny": ["refused"],
        "wake_policy": {"default_max": "now"},
        "agents": {"mail": {"wake_adapter": script("true")}, "service": {"accept_from": ["user:me@example.com"]}},
        "ingest_listen": hooks,
        "sources": {"ci": {"type": "generic", "secret_env": "TZ"}},
        "routes": [{"id": "all", "expr": "true", "action": {"to": ["sender"]}}],
    });
    let pair = Tailpost::start(&config, &json!({}));
    let (machines, refused) = ([&pair.sender, &pair.receiver], pair.sender.world.node("refused", |_| {}));
    std::fs::write(pair.sender.world.path("file"), vec![b'x'; 100_000]).unwrap();
    pair.sender.serve();
    let mut work = pair.receiver.command("work --agent service --complete-on-exit -- true");
    let _worker = tailpost_testkit::Running::start(
        work.stderr(std::process::Stdio::null()).stdout(std::process::Stdio::null()),
    );

    let (length, mut rounds) = (Duration::from_secs(sized(600, 5)), 0);
    let mut part = |_| {
        let (started, mut samples) = (Instant::now(), Vec::new());
        while started.elapsed() < length / PARTS {
            round(&pair, &refused, &hooks, rounds);
            rounds += 1;
            // A daemon that has just lost its tailscaled answers 503 for a moment.
            std::thread::sleep(Duration::from_millis(150));
            let descriptors = |machine: &Machine| f64::from(u32::try_from(machine.descriptors()).unwrap());
            samples.push(machines.map(|it| [megabytes(daemon_id(it), "VmRSS").unwrap(), descriptors(it)]));
        }
        samples
    };
    let parts: Vec<_> = (0..PARTS).map(&mut part).collect();
    line(&format!("  {rounds} rounds, {} messages", count(&pair.receiver, "messages")));
    for (place, machine) in machines.iter().enumerate() {
        for (figure, what) in ["resident MB", "descriptors"].iter().enumerate() {
            let of =
                |part: &Vec<[[f64; 2]; 2]>| median(part.iter().map(|sample| sample[place][figure]).collect());
            let what = format!("the {}'s {what}, last fifth", machine.name);
            compare(&what, of(parts.last().unwrap()), ("second fifth", of(&parts[1])), AtMost(1.1));
        }
    }
}
