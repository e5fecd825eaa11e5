//! `send` until delivered, against the least that a durable sender could do.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use serde_json::json;
use tailpost_testkit::Machine;
use tailpost_testkit::http::{Mock, json_response};

use crate::TEXT_BYTES;
use crate::curl::curl;
use crate::report::Goal::AtMost;
use crate::report::{compare, in_turn, timed, timed_with};
use crate::size::samples;
use crate::store::count;

/// Passes each request to the second machine as the first, which gives curl an identity.
fn forwarder(machines: &Arc<[Machine; 2]>) -> Mock {
    // A strong one would keep the daemons alive for as long as the mock's thread.
    let machines = Arc::downgrade(machines);
    Mock::start(0, move |request| {
        let [from, to] = &*machines.upgrade().unwrap();
        let reply = from.connect(to).post("/msg", &request.json());
        json_response(reply.status, &reply.json())
    })
}

pub fn run() {
    let (world, text) = (crate::world(), "x".repeat(TEXT_BYTES));
    let machines = Arc::new(["sender", "receiver"].map(|name| world.daemon(name, &json!({}))));
    let ([sender, receiver], forwarder) = (&*machines, forwarder(&machines));
    let mut journal = File::create(world.path("journal")).unwrap();

    let mut send = || {
        let (time, sent) = timed_with(|| sender.json(&format!("send receiver {text}")));
        assert_eq!(sent["state"], "delivered");
        time
    };
    let mut post = || {
        let mut curl = curl(forwarder.port, "/msg");
        curl.args(["--header", "Content-Type: application/json", "--data-binary"]);
        curl.arg(sender.envelope(receiver, &json!({"text": text})).to_string());
        timed(|| assert!(curl.output().unwrap().status.success()))
    };
    let mut sync = || timed(|| journal.write_all(text.as_bytes()).and_then(|()| journal.sync_all()).unwrap());
    let [ours, post, sync] = in_turn(samples(), [&mut send, &mut post, &mut sync]);
    assert_eq!(count(receiver, "messages"), 2 * samples());
    compare("send, until delivered, ms", ours, ("curl + 2 fsyncs", post + 2.0 * sync), AtMost(1.5));
}
