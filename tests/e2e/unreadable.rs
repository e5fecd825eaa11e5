//! What a door accepts reads back, and a row that does not hurts only itself.

use serde_json::{Value, json};
use tailpost_testkit::{Machine, World, eventually, merged, script};

use crate::assert_has;
use crate::claims::{office, reaches, row};
use crate::crew::{Hub, SECRET, issue, mail};
use crate::mcp::Client;
use crate::requests::asking;

fn nested(levels: usize) -> String {
    format!("{}0{}", r#"{"a":"#.repeat(levels), "}".repeat(levels))
}

/// JSON that some parser would choke on, with words of its refusal.
fn awkward() -> [(String, &'static str); 5] {
    [
        (r#"{"$serde_json::private::RawValue":"0"}"#.into(), ""),
        (r#"{"a":[{"b":1,"$serde_json::private::RawValue":"0"}]}"#.into(), ""),
        (r#"{"a":1,"\u0024serde_json::private::Number":"0"}"#.into(), "reserved"),
        (nested(110), "100 levels"),
        (nested(5000), ""),
    ]
}

#[test]
fn json_that_would_not_read_back_is_refused_at_every_door() {
    let world = World::new();
    let hub = Hub::start(&world, |config| config["sources"]["any"] = json!({"type": "generic"}));
    let laptop = world.node("laptop", |_| {});
    let claimed = hub.id("send @lead job");
    let token = hub.json("claim --agent lead")["token"].clone();
    for (json, words) in awkward() {
        for key in ["origin", "payload", "unknown"] {
            let envelope =
                laptop.envelope(&hub, &json!({"ext": {key: "HERE"}})).to_string().replace(r#""HERE""#, &json);
            let typed = [("Content-Type", "application/json")];
            laptop
                .connect(&hub)
                .request("POST /msg", &typed, Some(envelope.as_bytes()))
                .assert_refused(400, words);
        }
        for (source, body) in
            [("gh", format!(r#"{{"issue":{json}}}"#)), ("any", format!(r#"{{"key":"k","more":{json}}}"#))]
        {
            hub.try_send(&hub.signed(source, "issues", SECRET, body.as_bytes()))
                .unwrap()
                .assert_refused(400, words);
        }
        assert_has(hub.error(&format!("send @lead hello --payload '{json}'"), "usage"), words);
        hub.error(
            &format!("handoff {claimed} --token {token} --state dispatching --notes '{json}'"),
            "usage",
        );
    }
    let notes: Value = serde_json::from_str(&nested(110)).unwrap();
    let mut client = Client::start(&hub, "analyst");
    let id = hub.id("send @analyst job");
    client.call("claim", &json!({}));
    assert_has(
        client.call("handoff", &json!({"id": id, "state": "dispatching", "notes": notes})),
        "100 levels",
    );
    for key in ["from", "to"] {
        let mut envelope = laptop.envelope(&hub, &asking(60));
        envelope[key] = format!("{}{}", envelope[key].as_str().unwrap(), ".".repeat(255)).into();
        laptop.connect(&hub).post("/msg", &envelope).assert_refused(400, "255 bytes");
    }
    assert_eq!((hub.texts().len(), hub.rows("events").len()), (2, 0));
}

#[test]
fn the_deepest_json_that_is_accepted_reads_back_in_every_form() {
    let world = World::new();
    let studio = crate::crew::studio(&world);
    let hub = Hub::start(&world, |config| {
        config["sources"]["any"] = json!({"type": "generic"});
        config["routes"] = json!([{"id": "all", "expr": "true", "action": {"to": ["studio/reviewer"]}}]);
    });
    let body = format!(r#"{{"key":"k","payload":{0},"more":{0}}}"#, nested(99));
    let event = hub.settled(&hub.deliver("any", "", body.as_bytes()));
    assert_eq!(event["state"], "routed");
    hub.ok(&format!("send studio/reviewer deep --payload '{}'", nested(100)));
    let mut client = Client::start(&studio, "reviewer");
    for id in mail(&studio, 2, "id") {
        assert_has(client.call("read", &json!({"id": id})), &nested(99));
        let claimed: Value =
            serde_json::from_str(&studio.ok(&format!("--json-envelope claim {id}"))).unwrap();
        assert_has(&claimed, &nested(99));
        let token = &claimed["data"]["token"];
        studio.ok(&format!("handoff {id} --token {token} --state dispatching --notes '{}'", nested(100)));
        assert_has(studio.json(&format!("show {id}")), &nested(100));
    }
    assert_eq!(studio.finding("set_aside"), None);
}

#[test]
fn the_longest_names_leave_room_for_every_response() {
    let world = World::new();
    let (laptop, server) =
        (world.node("laptop", |_| {}), world.daemon("server", &json!({"max_msg_bytes": 1300})));
    let name = "\u{1f980}".repeat(64);
    let mut request = laptop.envelope(
        &server,
        &merged(asking(1), &json!({"agent": name, "from_agent": name, "ts": "2020-01-01T00:00:00Z"})),
    );
    for key in ["from", "to"] {
        request[key] = format!("{:.<255}", request[key].as_str().unwrap()).into();
    }
    assert_eq!(laptop.connect(&server).post("/msg", &request).status, 202);
    assert_eq!(server.rows("outbox").len(), 3, "a receipt, a timeout and a rejection");
}

fn spoil(machine: &Machine, sql: &str, id: &str) {
    assert_eq!(machine.store().execute(sql, [id]).unwrap(), 1, "{sql}");
}

/// It is listed by `doctor`, until it is acked.
#[track_caller]
fn ack_set_aside(machine: &Machine, id: &str) {
    assert_has(machine.finding("set_aside").unwrap(), id);
    machine.ok(&format!("ack {id}"));
    assert_eq!(machine.finding("set_aside"), None);
}

#[test]
fn a_message_that_cannot_be_read_stops_no_listing_claim_tick_or_wake() {
    let seq = "(SELECT seq FROM messages WHERE id = ?1)";
    for sql in [
        "UPDATE messages SET envelope = substr(envelope, 2) WHERE id = ?1".to_owned(),
        "UPDATE messages SET envelope = CAST(x'ff' AS TEXT) || envelope WHERE id = ?1".into(),
        "UPDATE messages SET envelope = replace(envelope, ?1, 'another-id') WHERE id = ?1".into(),
        "UPDATE messages SET origin = 999 WHERE id = ?1".into(),
        "UPDATE messages SET agent_status = 'odd' WHERE id = ?1".into(),
        format!("INSERT INTO work (seq, due_at, record) VALUES ({seq}, 1, '{{')"),
        "UPDATE requests SET progress = '{' WHERE id = ?1 AND direction = 'incoming'".into(),
    ] {
        let solo = office(&json!({"wake_adapter": script("echo $TAILMSG_MSG_ID >>woken")}));
        let bad = solo.id("request send @a bad --wake now");
        let good = solo.id("request send @a good --wake now");
        spoil(&solo, &sql, &bad);

        assert_eq!(solo.rows("inbox").len(), 2, "{sql}");
        assert_has(solo.ok("request list"), &good);
        solo.serve();
        eventually("the wake", || solo.lines("woken").contains(&good));
        solo.ok("work --agent a --drain --complete-on-exit -- true");
        assert_eq!(row(&solo, &good)["state"], "done", "{sql}");
        assert!(reaches(&solo, &bad, "held")["set_aside"].is_string(), "{sql}");
        assert_has(solo.ok(&format!("why {bad}")), "set aside");
        assert_has(solo.ok("status"), "set aside");
        assert_eq!(solo.finding("daemon_degraded"), None, "{sql}");

        ack_set_aside(&solo, &bad);
        assert_eq!(solo.json("status")["pending"], json!([]));
        solo.ok("prune --older-than 0s --apply");
        assert_eq!(solo.texts(), [""; 0], "{sql}");
    }
}

#[test]
fn a_request_that_cannot_be_advanced_stops_no_other_timeout() {
    let solo = office(&json!({}));
    let [stuck, fine] = ["stuck", "fine"].map(|text| solo.id(&format!("request send @a {text}")));
    let sql = format!(
        "CREATE TRIGGER spoil BEFORE UPDATE OF progress ON requests WHEN old.id = '{stuck}' BEGIN SELECT RAISE(ABORT, 'no'); END;
         UPDATE requests SET due_at = 1 WHERE direction = 'incoming'"
    );
    solo.store().execute_batch(&sql).unwrap();
    assert_eq!(solo.json(&format!("request status {fine}"))["last_state"], "timed_out");
    assert_eq!(row(&solo, &stuck)["state"], "held");
    ack_set_aside(&solo, &stuck);
}

#[test]
fn a_sent_message_that_cannot_be_read_stops_no_other() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    let [bad, asked] = ["send server bad", "request send server asked"].map(|line| laptop.id(line));
    spoil(&laptop, "UPDATE outbox SET envelope = '{' WHERE id = ?1", &bad);
    spoil(&laptop, "UPDATE requests SET notes = '[' WHERE id = ?1", &asked);
    server.serve();
    assert_eq!(laptop.json("send server good")["state"], "delivered");
    assert_eq!(server.texts(), ["asked", "good"]);
    assert_has(&laptop.rows("outbox --state refused")[0]["error"], "set aside");
    laptop.ok(&format!("ack {asked}"));
    ack_set_aside(&laptop, &bad);
}

#[test]
fn an_event_that_cannot_be_read_or_sent_stops_no_other() {
    let hub = Hub::start(&World::new(), |_| {});
    let ids = ["bad", "unsendable", "good"]
        .map(|title| hub.event("gh", "issues", &issue("octocat", title))["id"].clone());
    let [bad, unsendable, good] = ids.each_ref().map(|id| id.as_str().unwrap());
    hub.kill();
    let sql = "UPDATE events SET state = 'new', routing = '{}';
        CREATE TRIGGER spoil BEFORE INSERT ON messages WHEN new.envelope LIKE '%unsendable%' BEGIN SELECT RAISE(ABORT, 'no'); END";
    hub.store().execute_batch(sql).unwrap();
    spoil(&hub, "UPDATE events SET event = '{' WHERE id = ?1", bad);
    hub.serve();
    assert_eq!([unsendable, good].map(|id| hub.settled(id)["state"].clone()), ["failed", "routed"]);
    assert_eq!(hub.rows("events").len(), 2);
    ack_set_aside(&hub, bad);
}
