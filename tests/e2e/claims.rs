//! Claims, leases, handoffs and holds, by hand.

use serde_json::{Value, json};
use tailpost_testkit::{Machine, World, eventually, until};

use crate::keys::next;
use crate::worker::work;
use crate::{assert_has, assert_output};

/// A machine with no daemon, and the agents `a`, which has this config, and `b`.
pub fn office(agent: &Value) -> Machine {
    let solo = World::new().node("solo", |_| {});
    solo.configure(&json!({"agents": {"a": agent, "b": {}}}));
    solo
}

/// A claim as arguments: `ID --token T`.
fn arguments(claim: &Value) -> String {
    format!("{} --token {}", claim["id"], claim["token"])
}

#[track_caller]
pub fn claim(machine: &Machine, options: &str) -> String {
    arguments(&machine.json(&format!("claim --agent a {options}")))
}

/// A message's row in the inbox.
#[track_caller]
pub fn row(machine: &Machine, id: &str) -> Value {
    machine.rows("inbox").into_iter().find(|row| row["id"] == id).unwrap()
}

/// Waits for a message to be in a state, and gives its row.
#[track_caller]
pub fn reaches(machine: &Machine, id: &str, state: &str) -> Value {
    until(state, || Some(row(machine, id)).filter(|row| row["state"] == state))
}

#[test]
fn claims_take_now_first_and_then_the_oldest() {
    let solo = office(&json!({}));
    let [old, new, urgent, _, other] =
        ["@a old", "@a new", "@a urgent --wake now", "@a archived --wake none", "@b other"]
            .map(|message| solo.id(&format!("send {message}")));
    for id in [&urgent, &old, &new] {
        let claim = solo.json("claim --agent a");
        assert_eq!([&claim["id"], &claim["record"]["envelope"]["id"]], [id.as_str(); 2]);
        assert_eq!((&claim["attempt"], claim["lease_until"].is_string()), (&json!(1), true));
    }
    solo.error("claim --agent a", "nothing_to_claim");
    solo.error("claim --agent a --wait --timeout 100ms", "nothing_to_claim");
    solo.error(&format!("claim {old}"), "nothing_to_claim");
    solo.error(&format!("claim {other} --agent a"), "wrong_state");
    solo.error("claim --agent ghost", "unknown_agent");

    let mut waiter = solo.spawn("--json claim --agent a --wait");
    assert_eq!(solo.json(&format!("claim {other}"))["id"], other);
    let late = solo.id("send @a late");
    assert_eq!(next(&mut waiter)["id"], late);
}

/// `TAILPOST_SENDS` sets the size; `.ci/run` uses 10,000.
#[test]
fn sixteen_racing_processes_claim_each_message_once() {
    let sends: usize = std::env::var("TAILPOST_SENDS").map_or(400, |count| count.parse().unwrap());
    let world = World::new();
    let laptop = world.node("laptop", |_| {});
    let server = world.daemon("server", &json!({"agents": {"a": {"accept_from": ["laptop"]}}}));
    let envelopes: Vec<_> = (0..sends).map(|_| laptop.envelope(&server, &json!({"agent": "a"}))).collect();
    for batch in envelopes.chunks(1000) {
        let body = batch.iter().map(Value::to_string).collect::<Vec<_>>().join("\n");
        let headers = [("Content-Type", "application/x-ndjson")];
        assert_eq!(
            laptop.connect(&server).request("POST /v1/batch", &headers, Some(body.as_bytes())).status,
            200
        );
    }
    server.kill();

    // A process for each claim is slow, so most of the racers are workers.
    let claim_one = || {
        let output = server.run("--json claim --agent a --lease 1h");
        assert!(matches!(output.code, Some(0 | 3)), "{output:#?}");
        Some(serde_json::from_str::<Value>(&output.stdout).ok()?["id"].as_str()?.to_owned())
    };
    let race = |racer| {
        if racer < 4 {
            return std::iter::from_fn(claim_one).take(sends).collect();
        }
        server.ok(&work("--drain --complete-on-exit", &format!("echo $TAILMSG_MSG_ID >> runs-{racer}")));
        server.lines(&format!("runs-{racer}"))
    };
    let shares: Vec<Vec<String>> = std::thread::scope(|scope| {
        let racers: Vec<_> = (0..16).map(|racer| scope.spawn(move || race(racer))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    assert!(shares.iter().filter(|share| !share.is_empty()).count() > 1);
    let mut sent: Vec<_> = envelopes.iter().map(|envelope| envelope["id"].as_str().unwrap()).collect();
    let mut claimed = shares.concat();
    sent.sort_unstable();
    claimed.sort();
    assert!(claimed == sent, "{} claims for {sends} messages", claimed.len());
}

#[test]
fn only_the_token_ends_a_claim_and_its_result_is_kept() {
    let solo = office(&json!({}));
    let id = solo.id("send @a job");
    let released = claim(&solo, "");
    solo.error(&format!("ack {id}"), "token_required");
    solo.error(&format!("complete {id}"), "token_required");
    assert_eq!(solo.json(&format!("release {released}"))["state"], "ready");

    let second = solo.json("claim --agent a");
    assert_eq!(
        (&second["attempt"], &second["earlier_attempts"][0]["ending"]),
        (&json!(2), &json!("released"))
    );
    for verb in ["heartbeat", "release", "complete", "ack"] {
        solo.error(&format!("{verb} {released}"), "stale_token");
    }
    let held = arguments(&second);
    let renewed = solo.json(&format!("heartbeat {held} --lease 1h"));
    assert!(renewed["lease_until"].as_str() > second["lease_until"].as_str());

    std::fs::write(solo.world.path("report"), "green").unwrap();
    let complete = format!("complete {held} 'all green' --link https://ci.example/1 --file report");
    assert_eq!(solo.json(&complete), solo.json(&complete));
    solo.error(&format!("fail {held} no"), "conflict");
    std::fs::remove_file(solo.world.path("report")).unwrap();
    let outcome = &solo.rows("inbox --state done")[0]["outcome"];
    assert_eq!(std::fs::read_to_string(outcome["files"][0].as_str().unwrap()).unwrap(), "green");
    assert_output!(solo.ok("inbox --state done"), @r"
    [id]  [time]  @operator -> @a
      job
      completed: all green
      https://ci.example/1
    ");
}

#[test]
fn a_lapsed_token_may_finish_until_someone_else_has_decided() {
    let solo = office(&json!({}));
    let lapse = || {
        let (id, held) = (solo.id("send @a job"), claim(&solo, "--lease 100ms"));
        assert_eq!(reaches(&solo, &id, "held")["reason"], "outcome-unknown");
        solo.error("claim --agent a", "nothing_to_claim");
        (id, held)
    };
    assert_eq!(solo.json(&format!("complete {} late", lapse().1))["outcome"]["text"], "late");
    assert_eq!(solo.json(&format!("heartbeat {} --lease 1h", lapse().1))["state"], "claimed");
    for decision in ["completed", "failed", "requeue"] {
        let (id, held) = lapse();
        let resolved = solo.json(&format!("resolve {id} --{decision} checked"));
        solo.error(&format!("complete {held} late"), "stale_token");
        assert_eq!(row(&solo, &id)["outcome"], resolved["outcome"]);
        if decision == "requeue" {
            assert_eq!(solo.json("claim --agent a")["attempt"], 2);
        } else {
            assert_eq!([&resolved["outcome"]["state"], &resolved["outcome"]["text"]], [decision, "checked"]);
            solo.error(&format!("resolve {id} --requeue"), "wrong_state");
        }
    }
}

#[test]
fn with_requeue_a_lapsed_claim_goes_to_a_waiter() {
    let solo = office(&json!({"on_lease_expiry": "requeue"}));
    solo.ok("send @a job");
    let (first, second) = (claim(&solo, "--lease 100ms"), claim(&solo, "--wait --timeout 30s"));
    solo.error(&format!("complete {first}"), "stale_token");
    solo.ok(&format!("complete {second}"));
}

#[test]
fn retries_back_off_and_run_out_and_each_trouble_is_escalated_once() {
    let solo = office(&json!({"retry_backoff": "50ms", "escalate_to": "b"}));
    let id = solo.id("send @a job");
    for (attempt, state) in [(1, "ready"), (2, "ready"), (3, "held")] {
        let held = claim(&solo, "--wait --timeout 30s");
        assert_eq!(solo.json(&format!("fail {held} 'error {attempt}' --retry"))["state"], state);
    }
    let held = &solo.rows("inbox --unresolved")[0];
    assert_eq!(
        json!([held["reason"], held["attempts"], held["last_error"]]),
        json!(["attempts-exhausted", 3, "error 3"])
    );
    let failed = solo.id("send @a another");
    let fail = format!("fail {} broken", claim(&solo, ""));
    assert_eq!(solo.json(&fail), solo.json(&fail));
    let notices: Vec<_> = solo.rows("inbox --agent b").iter().map(|row| row["reply_to"].clone()).collect();
    assert_eq!(notices, [id, failed]);

    let patient = office(&json!({}));
    patient.ok("send @a job");
    assert!(patient.json(&format!("fail {} later --retry", claim(&patient, "")))["retry_at"].is_string());
    patient.error("claim --agent a", "nothing_to_claim");
}

#[test]
fn a_resource_belongs_to_one_claim_or_unknown_outcome() {
    let solo = office(&json!({}));
    let [first, ..] = [(); 3].map(|()| solo.id("send @a job"));
    let held = claim(&solo, "--resource-key repo");
    let taken =
        || solo.error("claim --agent a --resource-key repo", "nothing_to_claim")["details"]["holder"].clone();
    assert_eq!(taken(), first);
    claim(&solo, "--resource-key other");
    solo.ok(&format!("heartbeat {held} --lease 100ms"));
    reaches(&solo, &first, "held");
    assert_eq!(taken(), first);
    let mut waiter = solo.spawn("--json claim --agent a --resource-key repo --wait");
    solo.ok(&format!("resolve {first} --failed"));
    assert_eq!(next(&mut waiter)["attempt"], 1);
}

#[test]
fn a_claimed_request_is_not_running_and_its_outcome_is_its_response() {
    let world = World::new();
    let laptop = world.daemon("laptop", &json!({}));
    let server = world.daemon("server", &json!({"agents": {"a": {}}}));
    let overdue = laptop.id("request send server/a overdue --timeout-seconds 3");
    server.ok(&format!("reply {} answered", laptop.id("request send server/a finished")));
    let status =
        |id: &str| server.json(&format!("request status {id} --direction incoming"))["state"].clone();
    eventually("the deadline", || status(&overdue) == "timed_out");
    server.error("claim --agent a", "nothing_to_claim");
    server.error(&format!("claim {overdue}"), "nothing_to_claim");

    let (id, held) = (laptop.id("request send server/a job"), claim(&server, ""));
    server.error(&format!("reply {id} mine"), "token_required");
    server.error(&format!("complete {id} --token wrong"), "stale_token");
    assert_eq!(status(&id), "received");
    server.ok(&format!("request respond {held} started --state running"));
    assert_eq!(status(&id), "running");
    server.ok(&format!("complete {held} 42 --link https://ci.example/1"));
    let result = laptop.run(&format!("request wait {id} --timeout 30s"));
    assert_eq!((result.code, result.stdout.as_str()), (Some(0), "42\n"));
    assert_has(result.stderr, "https://ci.example/1");
    assert_eq!(row(&server, &id)["acked"], true);

    let id = laptop.id("request send server/a job");
    server.ok(&format!("fail {} broken", claim(&server, "")));
    assert_eq!(laptop.run(&format!("request wait {id} --timeout 30s")).code, Some(1));
    assert_eq!(laptop.json(&format!("request status {id}"))["state"], "failed");
}

#[test]
fn a_handoff_leaves_one_owner_who_needs_no_heartbeat() {
    let solo = office(&json!({"on_lease_expiry": "requeue"}));
    let [id, _] = [(); 2].map(|()| solo.id("send @a job"));
    let (dispatcher, other) = (claim(&solo, ""), claim(&solo, ""));
    let target = r#"--thread t1 --host desk --project-path /src --project-id p1 --marker m1 --notes '{"may":"merge"}'"#;
    solo.ok(&format!("handoff {dispatcher} --state dispatching {target}"));
    solo.error(&format!("handoff {other} --state dispatching --marker m1"), "conflict");
    solo.error(&format!("handoff {dispatcher} --state dispatched"), "usage");
    solo.error(&format!("handoff {dispatcher} --state dispatched --owner o --thread t2"), "conflict");
    let handed = solo.json(&format!("handoff {dispatcher} --state dispatched --owner o"));
    let kept = ["owner", "thread", "host", "project_path", "project_id", "marker", "notes"]
        .map(|key| &handed["handoff"][key]);
    assert_eq!(json!(kept), json!(["o", "t1", "desk", "/src", "p1", "m1", {"may": "merge"}]));
    solo.error(&format!("complete {dispatcher}"), "stale_token");
    let owner = arguments(&handed);
    solo.error(&format!("handoff {owner} --state dispatched --owner p"), "wrong_state");

    // The second lease starts later, so once it has lapsed the owner's would have too.
    solo.ok(&format!("heartbeat {owner} --lease 100ms"));
    reaches(&solo, &solo.id(&format!("heartbeat {other} --lease 100ms")), "ready");
    assert_eq!(row(&solo, &id)["state"], "claimed");
    assert_eq!(solo.json(&format!("complete {owner}"))["state"], "done");
}

#[test]
fn a_dispatch_in_doubt_is_held_even_with_requeue() {
    let solo = office(&json!({"on_lease_expiry": "requeue"}));
    let [silent, _] = [(); 2].map(|()| solo.id("send @a job"));
    let (first, second) = (claim(&solo, ""), claim(&solo, ""));
    solo.ok(&format!("handoff {first} --state dispatching"));
    solo.ok(&format!("heartbeat {first} --lease 100ms"));
    assert_eq!(reaches(&solo, &silent, "held")["reason"], "outcome-unknown");

    let doubt = solo.json(&format!("handoff {second} --state dispatch_uncertain --owner o"));
    assert_eq!(doubt["hold"]["reason"], "outcome-unknown");
    solo.error(&format!("release {second}"), "wrong_state");
    solo.error("claim --agent a", "nothing_to_claim");
    assert_has(solo.ok(&format!("why {}", doubt["id"])), doubt["handoff"]["marker"].as_str().unwrap());
    let found = solo.json(&format!("handoff {second} --state dispatched"));
    assert_eq!(
        (&found["state"], &found["handoff"]["marker"]),
        (&json!("claimed"), &doubt["handoff"]["marker"])
    );
}

#[test]
fn an_agent_may_be_typed_with_its_at_sign_and_a_slip_is_pointed_out() {
    let solo = office(&json!({}));
    solo.ok("agents add @reviewer --apply");
    assert_has(solo.ok("agents list"), "reviewer");
    let sent = solo.run("send @reviewer hello --as @reviewer");
    assert_eq!((sent.code, sent.stderr.as_str()), (Some(0), ""));
    assert_eq!(solo.rows("inbox --agent @reviewer")[0]["from_agent"], "reviewer");
    for line in ["inbox --agent reveiwer", "send @a hello --as reveiwer"] {
        let output = solo.run(line);
        assert_eq!(output.code, Some(0));
        assert_has(output.stderr, "did you mean 'reviewer'?");
    }
}
