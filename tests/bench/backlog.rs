//! Draining an outbox to a peer that has come back.

use serde_json::json;
use tailpost_testkit::eventually;

use crate::report::{line, median, timed};
use crate::size::{runs, sized};
use crate::store::{open_store, queue};

fn drain(backlog: u32) -> f64 {
    let world = crate::world();
    let [sender, receiver] = ["sender", "receiver"].map(|name| world.daemon(name, &json!({})));
    world.net.update("receiver", |node| node.online = false);
    queue(&sender, &receiver, backlog, |_| {});
    let store = open_store(&sender);
    let time = timed(|| {
        world.net.update("receiver", |node| node.online = true);
        eventually("the drain", || store.read(|db| db.busy_lines()).unwrap().is_empty());
    });
    assert!(receiver.texts().iter().map(|text| text.parse::<u32>().unwrap()).eq(0..backlog));
    time
}

pub fn run() {
    let backlog = sized(10_000, 500);
    let time = median((0..runs()).map(|_| drain(backlog)).collect());
    line(&format!(
        "  {backlog} messages drained in order in {time:.0} ms, {:.0} a second",
        f64::from(backlog) * 1000.0 / time
    ));
}
