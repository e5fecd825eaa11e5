//! Durable accepts a second.

use std::io::Write;

use serde_json::{Value, json};
use tailpost_config::Time;
use tailpost_protocol::MessageId;
use tailpost_testkit::http::Wire;
use tailpost_testkit::{Machine, merged};

use crate::TEXT_BYTES;
use crate::load::{Server, drive, is_http_success};
use crate::report::Goal::{AtLeast, AtMost};
use crate::report::{compare, in_turn, line};
use crate::rivals::{JetStream, Ntfy, Valkey};
use crate::size::runs;
use crate::store::count;

pub const SENDERS: usize = 64;

/// A daemon, and a peer that writes to it directly.
pub struct Tailpost {
    pub sender: Machine,
    pub receiver: Machine,
    /// An envelope, from just after its id.
    rest: String,
}

impl Tailpost {
    pub fn start(config: &Value, extra: &Value) -> Self {
        let world = crate::world();
        let config = merged(json!({"max_pending_bytes": 1u64 << 40}), config);
        let (sender, receiver) = (world.node("sender", |_| {}), world.daemon("receiver", &config));
        let mut pair = Self { sender, receiver, rest: String::new() };
        pair.shape(extra);
        pair
    }

    /// Stores `count` messages with one request.
    pub fn post(&self, wire: &mut Wire<std::net::TcpStream>, count: usize) {
        let mut bytes = Vec::new();
        self.request(0, count, &mut bytes);
        wire.send(&bytes);
        assert!(matches!(wire.receive().unwrap().status, 200 | 202));
    }

    /// From now on, envelopes have the keys of `extra` on top.
    pub fn shape(&mut self, extra: &Value) {
        let text = json!({"text": "x".repeat(TEXT_BYTES)});
        let mut envelope = self.sender.envelope(&self.receiver, &merged(text, extra));
        envelope.as_object_mut().unwrap().remove("id");
        self.rest = format!("\",{}\n", &envelope.to_string()[1..]);
    }
}

impl Server for Tailpost {
    fn connect(&self, _: usize) -> std::net::TcpStream {
        self.sender.connect(&self.receiver).0.into_inner()
    }

    fn request(&self, _: usize, count: usize, bytes: &mut Vec<u8>) {
        let (path, kind) = if count == 1 { ("/msg", "json") } else { ("/v1/batch", "x-ndjson") };
        let now = Time::now();
        let length = count * (27 + self.rest.len());
        write!(bytes, "POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/{kind}\r\n")
            .unwrap();
        write!(bytes, "Content-Length: {length}\r\n\r\n").unwrap();
        for _ in 0..count {
            // Ids as `tailpost send` makes them.
            for part in ["{\"id\":\"", MessageId::new(now).as_str(), &self.rest] {
                bytes.extend(part.as_bytes());
            }
        }
    }

    fn is_answered(&self, _: usize, bytes: &[u8]) -> bool {
        is_http_success(bytes)
    }

    fn stored(&self) -> usize {
        count(&self.receiver, "messages")
    }
}

fn rate(server: &dyn Server, senders: usize, count: usize) -> f64 {
    drive(server, senders, count).per_second
}

fn tailpost() -> Tailpost {
    Tailpost::start(&json!({}), &json!({}))
}

/// The rate that other ways in are held against: plain messages to `/msg`.
pub fn plain_rate() -> f64 {
    rate(&tailpost(), SENDERS, 1)
}

const PLAIN: &str = "/msg, 64 senders, a second";

pub fn one_by_one() {
    let [ours, valkey] = in_turn(runs(), [&mut plain_rate, &mut || rate(&Valkey::start(), SENDERS, 1)]);
    compare(PLAIN, ours, ("Valkey", valkey), AtLeast(0.8));

    let p50 = |server: &dyn Server| drive(server, 1, 1).p50_millis;
    let [ours, valkey] = in_turn(runs(), [&mut || p50(&tailpost()), &mut || p50(&Valkey::start())]);
    compare("/msg, 1 sender, p50 ms", ours, ("Valkey", valkey), AtMost(1.5));
}

pub fn in_batches() {
    let [ours, valkey] =
        in_turn(runs(), [&mut || rate(&tailpost(), 4, 1000), &mut || rate(&Valkey::start(), 4, 1000)]);
    compare("/v1/batch, 4 senders, a second", ours, ("Valkey, pipelined", valkey), AtLeast(1.3));
}

pub fn beside_brokers() {
    let jetstream = |streams| move || rate(&JetStream::start(streams), SENDERS, 1);
    let mut ntfy = || rate(&Ntfy::start(), SENDERS, 1);
    let [ours, ntfy, one, eight, each] = in_turn(
        runs(),
        [&mut plain_rate, &mut ntfy, &mut jetstream(1), &mut jetstream(8), &mut jetstream(SENDERS)],
    );
    compare(PLAIN, ours, ("ntfy", ntfy), AtLeast(20.0));
    compare(PLAIN, ours, ("JetStream's best", one.max(eight).max(each)), AtLeast(2.0));
    line(&format!("    JetStream with 1 stream {one:.0}, with 8 {eight:.0}, with {SENDERS} {each:.0}"));
}
