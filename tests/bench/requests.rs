//! Tracked requests: how many are accepted, and how soon a result reaches whoever waits for it.

use std::time::Duration;

use serde_json::{Value, json};
use tailpost_tailnet::sim::Link;

use crate::accepts::{SENDERS, Tailpost, plain_rate};
use crate::load::{Server, drive};
use crate::report::Goal::{AtLeast, AtMost};
use crate::report::{compare, in_turn, median, timed_with};
use crate::size::{runs, sized};
use crate::store::count;

/// What Yobiru, which polls, was recorded to take.
const YOBIRU_MILLIS: f64 = 800.0;
/// Long enough for `request wait` to start and be held by the peer.
const SETTLING: Duration = Duration::from_millis(200);

/// The keys that make an envelope a tracked request.
pub fn tracked() -> Value {
    json!({"kind": "request", "request": {"timeout_seconds": 3600, "reply_port": 7766}})
}

/// The sender has no daemon, so each receipt is stored and stays queued.
fn tracked_rate() -> f64 {
    let pair = Tailpost::start(&json!({}), &tracked());
    let rate = drive(&pair, SENDERS, 1).per_second;
    assert_eq!([count(&pair.receiver, "requests"), count(&pair.receiver, "outbox")], [pair.stored(); 2]);
    rate
}

fn result_delay() -> f64 {
    let world = crate::world();
    let (asker, server) = (world.node("asker", |_| {}), world.daemon("server", &json!({})));
    world.net.set_link("server", "asker", Link::Blocked);
    let delay = |_| {
        let id = asker.id("request send server work --transport pull");
        let mut waiter = asker.spawn(&format!("request wait {id} --timeout 30s"));
        std::thread::sleep(SETTLING);
        server.ok(&format!("request respond {id} done"));
        let (time, status) = timed_with(|| waiter.child.wait().unwrap());
        assert!(status.success());
        assert_eq!(waiter.line(), "done\n");
        time
    };
    median((0..sized(9, 1)).map(delay).collect())
}

pub fn run() {
    let [ours, plain] = in_turn(runs(), [&mut tracked_rate, &mut plain_rate]);
    compare("tracked, 64 senders, a second", ours, ("plain", plain), AtLeast(0.5));
    compare("respond to a pull waiter's exit, ms", result_delay(), ("Yobiru", YOBIRU_MILLIS), AtMost(0.1));
}
