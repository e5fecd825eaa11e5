//! One peer holds a thousand connections that say nothing, or too little.

use serde_json::json;
use tailpost_testkit::crowd::Crowd;
use tailpost_testkit::{World, eventually};

#[test]
fn a_thousand_silent_or_slow_connections_stop_nobody_else_and_leave_nothing_behind() {
    let world = World::new();
    let (noisy, polite) = (world.node("noisy", |_| {}), world.node("polite", |_| {}));
    let server = world.daemon("server", &json!({}));
    assert_eq!(polite.post(&server, &json!({})).status, 202);
    let before = server.descriptors();

    let mut crowd = Crowd::gather(&noisy, &server, 1000);
    assert_eq!(polite.json("send server hello")["state"], "delivered");
    assert_eq!(noisy.post(&server, &json!({})).status, 429, "the crowd had gone before it proved anything");

    let mut statuses: Vec<u16> = crowd.0.iter_mut().map(|wire| wire.receive().unwrap().status).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [[408].repeat(128), [429].repeat(872)].concat());
    drop(crowd);
    // It may have opened a few more connections to tailscaled, and keeps them.
    eventually("the descriptors to be closed", || server.descriptors() <= before + 4);
    assert_eq!(noisy.post(&server, &json!({})).status, 202);
}
