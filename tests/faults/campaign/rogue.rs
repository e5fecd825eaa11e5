//! An admitted peer that does all it can to hurt a machine, short of sending so fast as to starve it.

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use tailpost_testkit::Machine;
use tailpost_testkit::crowd::Crowd;

pub const NAME: &str = "rogue";

/// Whether a row of an inbox, an outbox or `status` is about its mail.
pub fn has_caused(row: &Value) -> bool {
    ["from", "to", "peer"].iter().any(|key| row[key].as_str().is_some_and(|name| name.starts_with(NAME)))
}

/// Sends what is awkward until its quota is spent, and gives the connections that it then holds open.
/// The machine may be down, or go down meanwhile.
pub fn attack(rogue: &Machine, victim: &Machine, random: &mut StdRng) -> Option<Crowd> {
    let mut wire = rogue.try_connect(victim)?;
    let mut send = |extras: Vec<Value>| {
        let lines: Vec<_> = extras.iter().map(|extra| rogue.envelope(victim, extra).to_string()).collect();
        let typed = [("Content-Type", "application/x-ndjson")];
        wire.send(&tailpost_testkit::http::request_bytes(
            "POST /v1/batch",
            &typed,
            Some(lines.join("\n").as_bytes()),
        ));
        wire.receive().map(|reply| reply.json().to_string())
    };
    let ask = |agent: &str, port: u16| json!({"kind": "request", "agent": agent, "request": {"timeout_seconds": 1, "reply_port": port}});
    let deep = (0..120).fold(json!(0), |inner, _| json!([inner]));
    send(vec![
        json!({"agent": "service", "ext": {"origin": {"$serde_json::private::RawValue": "0"}}}),
        json!({"agent": "mail", "wake": "now", "ext": {"payload": deep}}),
        tailpost_testkit::merged(
            ask("service", 1),
            &json!({"from": format!("{}{}", rogue.dns_name(), ".".repeat(261_000))}),
        ),
    ])?;
    send((0..100).map(|_| json!({"agent": format!("ghost-{}", random.random::<u32>())})).collect())?;
    send((0..50).map(|_| ask("nobody", random.random_range(1..=u16::MAX))).collect())?;
    for _ in 0..20 {
        if send(vec![json!({"wake": "none", "text": "x".repeat(250_000)}); 8])?.contains("429") {
            break;
        }
    }
    Crowd::try_gather(rogue, victim, 140)
}
