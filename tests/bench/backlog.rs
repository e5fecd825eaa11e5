//! Draining an outbox to a peer that has come back.

use serde_json::json;
use tailpost_config::{Config, NodeId, Time};
use tailpost_mailbox::home::Bell;
use tailpost_mailbox::outbox::{Route, Target};
use tailpost_mailbox::{Envelope, Home, Store};

use crate::TEXT_BYTES;
use crate::report::{RUNS, line, median, timed};
use crate::support::{Machine, eventually};

const BACKLOG: u32 = 10_000;

pub fn open_store(machine: &Machine) -> Store {
    Store::open(&Home::open(Some(&machine.home), false).unwrap(), Bell::Command).unwrap()
}

/// Queues messages as `send` would, but in one transaction.
pub fn queue(from: &Machine, to: &Machine, count: u32, shape: impl Fn(&mut Envelope)) {
    let route = Route { target: Target::Node(NodeId(to.world.net.node(&to.name).id)), port: from.port() };
    let fill = |tx: &mut tailpost_mailbox::Tx<'_>| {
        (0..count).try_for_each(|n| {
            let mut envelope =
                Envelope { text: Some(format!("{n:0TEXT_BYTES$}")), ..Envelope::new(Time::now()) };
            shape(&mut envelope);
            tx.post(&Config::default(), &route, envelope.into(), Time::now()).map(drop)
        })
    };
    open_store(from).write(fill).unwrap();
}

fn drain() -> f64 {
    let world = crate::world();
    let [sender, receiver] = ["sender", "receiver"].map(|name| world.daemon(name, &json!({})));
    world.net.update("receiver", |node| node.online = false);
    queue(&sender, &receiver, BACKLOG, |_| {});
    let store = open_store(&sender);
    let time = timed(|| {
        world.net.update("receiver", |node| node.online = true);
        eventually("the drain", || store.read(|db| db.busy_lines()).unwrap().is_empty());
    });
    assert!(receiver.texts().iter().map(|text| text.parse::<u32>().unwrap()).eq(0..BACKLOG));
    time
}

pub fn run() {
    let time = median((0..RUNS).map(|_| drain()).collect());
    line(&format!(
        "  {BACKLOG} messages drained in order in {time:.0} ms, {:.0} a second",
        f64::from(BACKLOG) * 1000.0 / time
    ));
}
