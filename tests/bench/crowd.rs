//! One peer's messages, while another holds a thousand connections that go nowhere.

use serde_json::json;
use tailpost_testkit::crowd::Crowd;

use crate::accepts::Tailpost;
use crate::report::Goal::AtMost;
use crate::report::{compare, in_turn, median, timed};
use crate::size::{runs, samples};

/// Each message takes a new connection, so that it waits wherever the crowd does.
fn post_millis(connections: usize) -> f64 {
    let Tailpost { sender, receiver, .. } = &Tailpost::start(&json!({}), &json!({}));
    let _crowd = Crowd::gather(&sender.world.node("noisy", |_| {}), receiver, connections);
    median(
        (0..samples()).map(|_| timed(|| assert_eq!(sender.post(receiver, &json!({})).status, 202))).collect(),
    )
}

pub fn run() {
    let [ours, base] = in_turn(runs(), [&mut || post_millis(1000), &mut || post_millis(0)]);
    compare("a POST beside 1,000 slow connections, p50 ms", ours, ("beside none", base), AtMost(2.0));
}
