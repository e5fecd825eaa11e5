//! One `send` to every node with a tag, when some of them are dead.

use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use serde_json::json;
use tailpost_tailnet::sim::Link;
use tailpost_testkit::http::{Mock, json_response};
use tailpost_testkit::{World, eventually};

use crate::TEXT_BYTES;
use crate::report::Goal::AtMost;
use crate::report::{compare, in_turn, millis};
use crate::size::{runs, sized};
use crate::store::count;

/// A tagged node that accepts anything, and reports when.
fn node(world: &World, name: &str, arrivals: Sender<Instant>) -> Mock {
    let node = world.net.add(name, |node| node.tags = vec!["tag:x".into()]).unwrap();
    Mock::start(node.port, move |request| {
        if request.target != "POST /msg" {
            return json_response(200, &json!({"ok": true, "v": 1}));
        }
        let _ = arrivals.send(Instant::now());
        json_response(202, &json!({"ok": true, "id": request.json()["id"]}))
    })
}

/// The dead are the worse kind: they show as online, and never answer.
fn last_arrival_millis(nodes: usize, is_dead: fn(usize) -> bool) -> f64 {
    let (world, (report, arrivals)) = (crate::world(), channel());
    let mut live = Vec::new();
    for n in 0..nodes {
        let name = format!("node{n}");
        let mock = node(&world, &name, report.clone());
        if is_dead(n) { world.net.set_link("sender", &name, Link::Blocked) } else { live.push(mock) }
    }
    let sender = world.daemon("sender", &json!({}));

    let started = Instant::now();
    let _sending = sender.spawn(&format!("send tag:x {}", "x".repeat(TEXT_BYTES)));
    let last = live.iter().map(|_| arrivals.recv_timeout(Duration::from_mins(1)).unwrap()).max().unwrap();
    eventually("the receipts", || count(&sender, "outbox WHERE state = 'delivered'") == live.len());
    assert!(live.iter().all(|node| node.seen("POST /msg").len() == 1));
    assert_eq!(count(&sender, "outbox"), nodes);
    millis(last - started)
}

pub fn run() {
    let nodes = sized(200, 20);
    let [ours, base] = in_turn(
        runs(),
        [&mut || last_arrival_millis(nodes, |n| n % 10 == 0), &mut || last_arrival_millis(nodes, |_| false)],
    );
    compare(&format!("{nodes} nodes, a tenth dead, ms"), ours, ("none dead", base), AtMost(1.5));
}
