//! A machine's store, opened directly: to set a scene, and to check that work was done.

use tailpost_config::{Config, NodeId, Time};
use tailpost_protocol::Envelope;
use tailpost_protocol::outbox::{Route, Target};
use tailpost_store::home::Bell;
use tailpost_store::{Home, Store};
use tailpost_testkit::Machine;

use crate::TEXT_BYTES;

pub fn open_store(machine: &Machine) -> Store {
    Store::open(&Home::open(Some(&machine.home), false).unwrap(), Bell::Command).unwrap()
}

/// Queues messages as `send` would, but in one transaction.
pub fn queue(from: &Machine, to: &Machine, count: u32, shape: impl Fn(&mut Envelope)) {
    let route = Route { target: Target::Node(NodeId(to.world.net.node(&to.name).id)), port: from.port() };
    let fill = |tx: &mut tailpost_store::Tx<'_>| {
        (0..count).try_for_each(|n| {
            let mut envelope =
                Envelope { text: Some(format!("{n:0TEXT_BYTES$}")), ..Envelope::new(Time::now()) };
            shape(&mut envelope);
            tx.post(&Config::default(), &route, envelope.into(), Time::now()).map(drop)
        })
    };
    open_store(from).write(fill).unwrap();
}

/// Counts the rows of a table, whose name may be followed by a `WHERE` clause.
pub fn count(machine: &Machine, rows: &str) -> usize {
    count_in(&machine.home.join("state/tailpost.db"), rows)
}

pub fn count_in(database: &std::path::Path, rows: &str) -> usize {
    let store = rusqlite::Connection::open(database).unwrap();
    store.query_row(&format!("SELECT count(*) FROM {rows}"), [], |row| row.get::<_, u32>(0)).unwrap() as usize
}
