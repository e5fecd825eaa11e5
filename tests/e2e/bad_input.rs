//! Input that is broken, too large or hostile gets a clear answer, and stops nobody else.

use serde_json::{Value, json};
use tailpost_testkit::http::Reply;
use tailpost_testkit::{Machine, World, eventually};

use crate::assert_has;

fn post_raw(from: &Machine, to: &Machine, path: &str, kind: &str, body: &[u8]) -> Reply {
    from.connect(to).request(&format!("POST {path}"), &[("Content-Type", kind)], Some(body))
}

fn batch(from: &Machine, to: &Machine, lines: &[String]) -> Reply {
    post_raw(from, to, "/v1/batch", "application/x-ndjson", lines.join("\r\n").as_bytes())
}

fn statuses(reply: &Reply) -> Vec<Value> {
    reply.json()["results"].as_array().unwrap().iter().map(|result| result["status"].clone()).collect()
}

#[test]
fn broken_and_oversized_bodies_are_named() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    let with_text = |text: &str| {
        laptop.envelope(&server, &json!({"text": "TEXT"})).to_string().replace("TEXT", text).into_bytes()
    };
    let deep = laptop.envelope(&server, &json!({"ext": {"payload": "DEEP"}})).to_string();
    for (body, status, words) in [
        (b"{\"v\":1,".to_vec(), 400, "invalid json"),
        (b"[1,\"abcdefgh\"]".to_vec(), 400, "object"),
        (b"{\"text\":\"\xff\"}".to_vec(), 400, "UTF-8"),
        (with_text("\\ud83d"), 400, "invalid json"),
        (
            deep.replace("\"DEEP\"", &("[".repeat(50_000) + &"]".repeat(50_000))).into_bytes(),
            400,
            "invalid json",
        ),
        (with_text(&"x".repeat(8 << 20)), 413, "max 262144 bytes"),
    ] {
        post_raw(&laptop, &server, "/msg", "application/json", &body).assert_refused(status, words);
    }
    assert_has(laptop.run_with_input("send server -", &vec![b'x'; 300_000]).stderr, "max 262144 bytes");
    assert_has(laptop.run_with_input("send server -", b"\xff").stderr, "not UTF-8");
    assert_eq!(laptop.rows("outbox"), Vec::<Value>::new());
    assert_eq!(
        post_raw(&laptop, &server, "/msg", "application/json", &with_text("\\ud83d\\ude00")).status,
        202
    );
    assert_eq!(server.texts(), ["😀"]);
}

#[test]
fn a_batch_gives_each_line_its_status_and_stops_at_the_first_retryable_one() {
    let world = World::new();
    let (laptop, server) =
        (world.node("laptop", |_| {}), world.daemon("server", &json!({"max_pending_bytes": 1000})));
    let line = |id: &str, text: &str| laptop.envelope(&server, &json!({"id": id, "text": text})).to_string();
    let first = line("message-1", "one");
    let lines = [
        first.clone(),
        "{".into(),
        first.clone(),
        line("message-1", "other"),
        line("message-2", &"x".repeat(900)),
        line("message-3", "3"),
    ];
    let reply = batch(&laptop, &server, &lines);
    assert_eq!(statuses(&reply), [202, 400, 200, 409, 429, 429]);
    assert_eq!(reply.json()["results"][5]["id"], "message-3");
    assert_eq!(server.texts(), ["one"]);
    batch(&laptop, &server, &vec![first; 1001]).assert_refused(413, "max 1000 envelopes");
}

#[test]
fn a_full_disk_refuses_new_mail_but_knows_a_duplicate_and_loses_nothing() {
    let world = World::new();
    let [laptop, server] = ["laptop", "server"].map(|name| world.daemon(name, &json!({})));
    let early = laptop.envelope(&server, &json!({"text": "early"}));
    assert_eq!(laptop.connect(&server).post("/msg", &early).status, 202);
    server.configure(&json!({"min_free_bytes": 1u64 << 60}));

    assert_eq!(laptop.connect(&server).post("/msg", &early).status, 200);
    assert_has(&laptop.json("send server late")["error"], "disk is full");
    server.error("send localhost local", "disk_full");
    server.ok(&format!("ack {}", early["id"]));
    server.configure(&json!({}));
    eventually("the delivery", || server.texts() == ["early", "late"]);
}

#[test]
fn silent_clients_are_limited_and_dropped_while_others_are_served() {
    let world = World::new();
    let (noisy, laptop, server) =
        (world.node("noisy", |_| {}), world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    let mut silent: Vec<_> = (0..128).map(|_| noisy.connect(&server)).collect();
    assert!(silent.iter_mut().all(|wire| wire.get("/health").status == 200));
    silent[0].send(b"POST /msg HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 50\r\n\r\n{");
    silent[1].send(b"POST /msg HTTP/1.1\r\nContent-");
    noisy.connect(&server).get("/info").assert_refused(429, "max 128");
    assert_eq!(laptop.json("send server hello")["state"], "delivered");

    silent[0].receive().unwrap().assert_refused(408, "body did not arrive");
    silent[1].receive().unwrap().assert_refused(408, "10 s");
    eventually("a free seat", || noisy.connect(&server).get("/info").status == 200);
}

#[test]
fn escapes_and_bidi_controls_print_harmlessly() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    let nasty = "a\u{1b}]0;title\u{7}\u{9b}2J\u{202e}b\u{7f}\rc\nstate      done";
    let extra = json!({"id": "nasty-id", "text": nasty, "kind": "\u{1b}[31m", "agent": "x\u{202e}y", "ext": {"title": nasty}});
    assert_eq!(laptop.post(&server, &extra).status, 202);
    for line in
        ["inbox", "inbox --json", "show nasty-id", "show nasty-id --json", "show nasty-id --json-envelope"]
    {
        let output = server.ok(line);
        assert!(
            !output.contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{202e}', '\u{7f}', '\r']),
            "{line}: {output:?}"
        );
        assert!(!output.contains("\nstate      done"), "{line}: {output}");
    }
    assert_eq!(server.texts(), [nasty]);
}

#[test]
fn a_listing_ends_quietly_when_its_reader_leaves() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    let lines: Vec<_> =
        (0..1000).map(|_| laptop.envelope(&server, &json!({"text": "x".repeat(200)})).to_string()).collect();
    assert_eq!(statuses(&batch(&laptop, &server, &lines)), [202; 1000]);
    assert_eq!(server.rows("inbox --limit 700").len(), 700);
    let mut listing = server.command("inbox").stderr(std::process::Stdio::piped()).spawn().unwrap();
    drop(listing.stdout.take());
    let output = listing.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
