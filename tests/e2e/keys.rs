//! Sending work: titles, payloads, request keys and roles. And watching it come.

use std::collections::HashSet;

use serde_json::{Value, json};
use tailpost_testkit::{Running, World};

use crate::assert_has;
use crate::claims::{claim, office};
use crate::yobiru::Yobiru;

#[test]
fn a_title_a_payload_and_tags_arrive_as_written() {
    let world = World::new();
    let (laptop, server) =
        (world.node("laptop", |_| {}), world.daemon("server", &json!({"agents": {"a": {}}})));
    std::fs::write(world.path("job.json"), "{\n  \"n\": 12345678901234567890123\n}\n").unwrap();
    for (from, dest) in
        [(&laptop, "server/a"), (&laptop, "server --to a"), (&server, "--to a"), (&server, "@a")]
    {
        let id = from.id(&format!("send {dest} --title Build --payload @job.json --tag ci --tag red"));
        assert_has(server.ok(&format!("--json show {id}")), "12345678901234567890123");
        let row = server.rows("inbox --agent a").pop().unwrap();
        assert_eq!([&row["id"], &row["title"], &row["text_preview"]], [&id, "Build", ""]);
        assert_eq!(row["tags"], json!(["ci", "red"]));
    }
    for bad in ["@a", "--to a", "@a x --payload {", "@a x --payload @absent", "@a --title ' '", "@a x --to b"]
    {
        server.error(&format!("send {bad}"), "usage");
    }
    assert_eq!(server.texts().len(), 4);

    let old = Yobiru::start(&world, "old");
    laptop.error("send old --title Build", "refused");
    assert_eq!(old.messages().len(), 0);
}

#[test]
fn a_key_gives_the_first_receipt_even_once_the_work_is_done() {
    let solo = office(&json!({}));
    let line = r#"send @a job --key k --payload '{"x":1,"y":2}'"#;
    let first = solo.json(line);
    assert_eq!((&first["replayed"], &first["requestKey"]), (&json!(false), &json!("k")));
    solo.ok(&format!("complete {}", claim(&solo, "")));

    let keep = "send @a other --request-key k --on-conflict keep";
    for same in [line, r#"send job --to a --key k --payload '{"y": 2, "x": 1}'"#, keep] {
        let again = solo.json(same);
        assert_eq!(
            [&again["id"], &again["replayed"], &again["requestKey"]],
            [&first["id"], &json!(true), &json!("k")]
        );
    }
    assert_has(solo.ok(line), "nothing new was sent");
    for other in [
        line.replace("job", "other"),
        line.replace("@a", "@b"),
        line.replace('2', "3"),
        format!("{line} --tag t"),
    ] {
        assert_eq!(solo.error(&other, "request_key_conflict")["details"]["id"], first["id"]);
    }
    solo.error("send @a job --key ' '", "usage");
    assert_eq!(solo.texts().len(), 1);
    assert_eq!(solo.json(&format!("{line} --from b"))["replayed"], false);
}

#[test]
fn a_key_covers_what_its_files_hold() {
    let solo = office(&json!({}));
    let send = "send @a job --key k --file input";
    std::fs::write(solo.world.path("input"), "one").unwrap();
    assert_eq!(solo.id(send), solo.id(send));
    std::fs::write(solo.world.path("input"), "two").unwrap();
    solo.error(send, "request_key_conflict");
}

#[test]
fn senders_that_race_with_one_key_send_once() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.daemon("server", &json!({})));
    let mut racers: Vec<_> = (0..8).map(|_| laptop.spawn("--json send server job --key k")).collect();
    let receipts: Vec<_> = racers.iter_mut().map(next).collect();
    assert_eq!(receipts.iter().map(|receipt| &receipt["id"]).collect::<HashSet<_>>().len(), 1);
    assert_eq!(receipts.iter().filter(|receipt| receipt["replayed"] == false).count(), 1);
    laptop.ok("send server last --wait --until delivered");
    assert_eq!(server.texts(), ["job", "last"]);
}

#[test]
fn a_role_is_exactly_one_agent_here_or_on_a_peer() {
    let world = World::new();
    let agents = json!({"a": {"roles": ["build", "review"]}, "b": {"roles": ["review"]}});
    let laptop = world.node("laptop", |_| {});
    let server = world.daemon("server", &json!({"agents": agents, "roles": ["vacant"]}));
    for (from, send) in [(&server, "send job"), (&laptop, "send server job")] {
        from.ok(&format!("{send} --role build"));
        let details =
            |role: &str, code| from.error(&format!("{send} --role {role}"), code)["details"].clone();
        assert_eq!(details("review", "role_unresolved"), json!({"count": 2, "candidates": ["a", "b"]}));
        assert_eq!(details("vacant", "role_unresolved"), json!({"count": 0, "candidates": []}));
        assert_eq!(details("cook", "unknown_role"), json!({"known": ["build", "review", "vacant"]}));
        details("build --to a", "usage");
    }
    assert_eq!((server.rows("inbox --agent a").len(), server.texts().len()), (2, 2));
}

#[test]
fn the_sender_is_self_agent_or_else_the_operator_who_gets_replies() {
    let solo = office(&json!({}));
    solo.ok(&format!("reply {} answer", solo.id("send question --to a")));
    assert_eq!(solo.json("claim --agent operator")["record"]["envelope"]["text"], "answer");
    solo.configure(&json!({"self_agent": "b", "agents": {"a": {}, "b": {}}}));
    solo.ok("send @a two");
    solo.ok("send @a three --from a");
    let senders: Vec<_> = solo.rows("inbox --agent a").iter().map(|row| row["from_agent"].clone()).collect();
    assert_eq!(senders, ["operator", "b", "a"]);
}

/// The next line of JSON.
#[track_caller]
pub fn next(process: &mut Running) -> Value {
    serde_json::from_str(&process.line()).unwrap()
}

#[test]
fn watch_gives_each_message_once_across_a_restart_and_consumes_nothing() {
    let world = World::new();
    let laptop = world.node("laptop", |_| {});
    let server = world.daemon("server", &json!({"agents": {"a": {}, "b": {}}}));
    server.ok(&format!("ack {}", server.id("send @a acked")));
    server.ok("send @a pending");
    let mut watch = server.spawn("watch --agent a");
    let first = next(&mut watch);
    assert_eq!(first["text_preview"], "pending");

    laptop.ok("send server/b other");
    laptop.ok("send server/a archived --wake none");
    laptop.ok("send server/a before");
    server.kill();
    server.ok("send @a during");
    server.serve();
    laptop.ok("send server/a after");
    let mut resumed = server.spawn(&format!("--json-envelope watch --agent a --after {}", first["cursor"]));
    for text in ["before", "during", "after"] {
        assert_eq!(
            [&next(&mut watch)["text_preview"], &next(&mut resumed)["data"]["text_preview"]],
            [text; 2]
        );
    }
    server.ok("send @a last");
    assert_eq!(next(&mut watch)["text_preview"], "last");
    assert_eq!(server.rows("inbox --agent a --state ready").len(), 5);
    server.error("watch --after 999", "usage");
    server.error("watch --agent ghost", "unknown_agent");
}
