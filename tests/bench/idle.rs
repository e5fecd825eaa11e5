//! What a daemon costs while it waits for a peer that is offline.

use std::time::Duration;

use serde_json::json;
use tailpost_protocol::Envelope;
use tailpost_testkit::eventually;

use crate::process::{cpu_percent, daemon_id, megabytes};
use crate::report::Goal::AtMost;
use crate::report::{compare, line};
use crate::requests::tracked;
use crate::size::sized;
use crate::store::{count, queue};

const SETTLING: Duration = Duration::from_secs(1);

fn make_request(envelope: &mut Envelope) {
    envelope.kind = Some("request".into());
    envelope.request = serde_json::from_value(tracked()["request"].take()).unwrap();
}

/// Half of the requests were accepted before the peer went, and half are still queued.
pub fn run() {
    let (world, half) = (crate::world(), sized(2500, 100));
    let [asker, peer] = ["asker", "peer"].map(|name| world.daemon(name, &json!({})));
    queue(&asker, &peer, half, make_request);
    eventually("the receipts", || count(&peer, "outbox WHERE state = 'delivered'") == half as usize);
    world.net.update("peer", |node| node.online = false);
    peer.kill();
    queue(&asker, &peer, half, make_request);
    asker.serve();
    std::thread::sleep(SETTLING);

    let cpu = cpu_percent(daemon_id(&asker), Duration::from_secs(sized(10, 1)));
    let memory = megabytes(daemon_id(&asker), "VmRSS").unwrap();
    let own = megabytes(daemon_id(&asker), "RssAnon").unwrap();
    let open = 2 * half;
    let rows = asker.rows(&format!("request list --limit {open}"));
    let is_open = |row: &&serde_json::Value| row["outcome_known"] == false && row["overdue"] == false;
    assert_eq!(rows.iter().filter(is_open).count(), open as usize);
    compare(&format!("{open} open requests, resident MB"), memory, ("limit", 15.0), AtMost(1.0));
    line(&format!("    {own:.1} MB are its own; the rest are mapped files, mostly the program"));
    compare(&format!("{open} open requests, % of a core"), cpu, ("limit", 0.1), AtMost(1.0));
}
