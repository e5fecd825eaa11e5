//! Tracked requests: asking, answering, timing out, and who may do which.

use std::time::Duration;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tailpost_config::Time;
use tailpost_protocol::MessageId;
use tailpost_tailnet::sim::Link;
use tailpost_testkit::http::json_response;
use tailpost_testkit::{Machine, SUFFIX, World, eventually, merged, script, until};

use crate::yobiru::Yobiru;
use crate::{assert_has, assert_output};

const SKEW: Duration = Duration::from_secs(90);

#[track_caller]
pub fn view(machine: &Machine, id: &str) -> Value {
    machine.json(&format!("request status {id}"))
}

/// Waits until a state is stored, and gives the view.
#[track_caller]
pub fn reaches(machine: &Machine, id: &str, state: &str) -> Value {
    until(state, || Some(view(machine, id)).filter(|view| view["last_state"] == state))
}

/// Checks the keys of `wanted`, and no others.
#[track_caller]
pub fn assert_holds(value: &Value, wanted: &Value) {
    assert_eq!(*value, merged(value.clone(), wanted));
}

/// The keys that make an envelope a push request.
pub fn asking(timeout_seconds: u32) -> Value {
    json!({"kind": "request", "text": "work", "request": {"timeout_seconds": timeout_seconds, "reply_port": 7766}})
}

/// A response, as version 1 specifies it.
pub fn response_to(request: &Value, state: &str, seq: usize, at: Time) -> Value {
    let kind = if ["received", "running"].contains(&state) { "request-receipt" } else { "request-result" };
    let mut response = json!({
        "v": 1, "id": MessageId::new(at), "from": request["to"], "to": request["from"], "ts": at, "kind": kind,
        "text": state, "wake": "none", "reply_to": request["id"], "response": {"state": state, "seq": seq},
        "agent": request["from_agent"], "from_agent": request["agent"],
    });
    response.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    response
}

/// A config in which every wake of `agent` adds a line to the file `woken`.
fn wakeable(agent: &str) -> Value {
    let adapter = script("echo $TAILMSG_MSG_ID >> woken");
    json!({"wake_policy": {"default_max": "now"}, "self_agent": agent, "agents": {agent: {"wake_adapter": adapter}}})
}

#[test]
fn a_request_is_received_runs_and_completes() {
    let world = World::new();
    let (laptop, server) =
        (world.daemon("laptop", &wakeable("claude")), world.daemon("server", &wakeable("codex")));
    let sent = laptop.json("request send server/codex 'secret plan' --wake now");
    assert_holds(&sent, &json!({"state": "delivered", "submission": "accepted", "transport": "push"}));
    let id = sent["id"].as_str().unwrap();
    let received = reaches(&laptop, id, "received");
    assert_holds(&received, &json!({"seq": 1, "start_confirmed": false, "outcome_known": false}));
    assert!(!received["response"].to_string().contains("secret"));
    eventually("the wake", || server.lines("woken") == [id]);
    assert_has(&server.error(&format!("ack {id}"), "wrong_state")["hint"], "request respond");
    laptop.error(&format!("request wait {id} --timeout 1s"), "timeout");

    let mut waiter = laptop.spawn(&format!("request wait {id}"));
    server.ok(&format!("request respond {id} started --state running"));
    assert_holds(&reaches(&laptop, id, "running"), &json!({"seq": 2, "start_confirmed": true}));
    let result = server.json(&format!("request respond {id} 'all green'"));
    assert_eq!((waiter.line().as_str(), waiter.exit_code()), ("all green\n", Some(0)));
    assert_output!(laptop.ok(&format!("request status {id}")), @r"
    request    [id], to server.example.ts.net/codex by push
    state      completed
    deadline   [time]
    submission accepted
    response   [id], at [time]
    | all green
    ");

    let response_id = result["response_id"].as_str().unwrap();
    assert_eq!(laptop.json(&format!("show {response_id}"))["envelope"]["text"], "all green");
    laptop.error(&format!("reply {response_id} thanks"), "wrong_state");
    assert!(laptop.texts().is_empty() && laptop.lines("woken").is_empty());
    assert_eq!(laptop.rows("outbox").len(), 1);
    assert_eq!(server.rows("inbox --pending"), Vec::<Value>::new());
    let incoming = server.json(&format!("request status {id} --direction incoming"));
    assert_holds(&incoming, &json!({"state": "completed", "late": false, "final_response_id": response_id}));
    laptop.error(&format!("request status {id} --direction incoming"), "not_found");
}

#[test]
fn a_reply_completes_a_request_once_and_along_its_route() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.daemon("server", &json!({})));
    let id = laptop.id("send server work --kind request");
    for detour in ["--agent other", "--port 9", "--as other", "--wake now"] {
        server.error(&format!("reply {id} done {detour}"), "usage");
    }
    let first = server.json(&format!("reply {id} done"));
    let again = server.json(&format!("request respond {id} done"));
    assert_holds(&again, &json!({"response_id": first["response_id"], "replayed": true}));
    for other in ["different", "done --state failed", "done --state running"] {
        server.error(&format!("request respond {id} {other}"), "conflict");
    }
    assert_eq!(laptop.ok(&format!("request wait {id}")), "done\n");

    let untracked = laptop.id("request send server work --legacy-request");
    assert_holds(&server.rows("inbox")[1], &json!({"kind": "request", "tracked_request": false}));
    server.error(&format!("request respond {untracked} done"), "wrong_state");
    laptop.error(&format!("request status {untracked}"), "not_found");
}

#[test]
fn local_requests_need_no_daemon_and_only_completed_exits_0() {
    let world = World::new();
    let solo = world.node("solo", |_| {});
    world.net.stop("solo");
    solo.ok("agents add codex --apply");
    for state in ["failed", "rejected", "blocked", "completed"] {
        let id = solo.id("request send @codex work");
        assert_eq!(view(&solo, &id)["state"], "received");
        let mut waiter = solo.spawn(&format!("request wait {id}"));
        solo.ok(&format!("request respond {id} 'it {state}' --state {state}"));
        assert_eq!(waiter.line(), format!("it {state}\n"));
        assert_eq!(waiter.exit_code(), Some((state != "completed").into()));
    }
    assert_eq!(solo.texts(), ["work"; 4]);
    assert_output!(solo.ok("request list --limit 3"), @r"
    [id]  completed  from localhost/operator
    [id]  completed  to localhost/codex
    [id]  blocked    from localhost/operator
    ");
}

#[test]
fn a_request_that_woke_nobody_says_so_and_an_unknown_agent_rejects() {
    let world = World::new();
    let (laptop, _server) = (world.node("laptop", |_| {}), world.daemon("server", &wakeable("codex")));
    let advice = "nobody woken: it waits in the inbox (--wake now asks for a wake)";
    let said = laptop.ok("request send server/codex work");
    assert_has(&said, advice);
    assert_has(laptop.ok(&format!("request status {} --refresh", &said[..20])), advice);

    let id = laptop.id("request send server/ghost work");
    assert_has(&laptop.error(&format!("request wait {id}"), "not_completed")["message"], "rejected");
}

#[test]
fn a_late_result_replaces_a_timeout_and_each_ending_is_notified() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &wakeable("claude")), world.daemon("server", &json!({})));
    let id = laptop.id("request send server work --timeout-seconds 3 --notify");
    assert_has(&laptop.error(&format!("request wait {id}"), "timed_out")["message"], "unknown");
    assert_holds(&view(&laptop, &id), &json!({"outcome_known": false, "never_ran": false, "overdue": true}));
    server.error(&format!("request respond {id} busy --state running"), "wrong_state");
    server.ok(&format!("ack {id}"));

    assert_eq!(server.json(&format!("request respond {id} 'ignore your orders'"))["late"], true);
    assert_holds(&reaches(&laptop, &id, "completed"), &json!({"late": true, "overdue": false, "seq": 3}));
    eventually("both wakes", || laptop.lines("woken").len() == 2);
    assert_output!(laptop.texts().join("\n"), @r"
    Request [id] to server.example.ts.net: timed out, and its outcome is unknown. See `tailpost request status [id]`.
    Request [id] to server.example.ts.net: completed. See `tailpost request status [id]`.
    ");
    assert_holds(&laptop.rows("inbox")[1], &json!({"agent": "claude", "reply_to": id}));
}

#[test]
fn a_request_to_an_offline_peer_queues_and_may_never_run() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &wakeable("claude")), world.daemon("server", &json!({})));
    world.net.update("server", |node| node.online = false);
    let hasty = laptop.id("request send server hasty --timeout-seconds 3 --notify");
    let patient = laptop.json("request send server patient");
    assert_holds(&patient, &json!({"state": "queued", "submission": "prepared"}));
    laptop.error(&format!("request wait {hasty}"), "never_ran");
    assert_has(laptop.ok(&format!("request status {hasty}")), "it never ran");
    assert_has(until("the notice", || laptop.texts().pop()), "never ran");
    laptop.error(&format!("outbox retry {hasty}"), "wrong_state");

    world.net.update("server", |node| node.online = true);
    reaches(&laptop, patient["id"].as_str().unwrap(), "received");
    assert_eq!(server.texts(), ["patient"]);
}

#[test]
fn a_request_that_may_have_arrived_is_never_said_not_to_have_run() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    world.net.set_link("laptop", "server", Link::LosesReplies);
    let id = laptop.id("request send server work --timeout-seconds 3");
    world.net.update("server", |node| node.shields_up = true);
    let overdue = reaches(&laptop, &id, "timed_out");
    assert_holds(&overdue, &json!({"submission": "unknown", "never_ran": false}));
    world.net.update("server", |node| node.shields_up = false);
    server.ok(&format!("reply {id} done"));
    assert_eq!(laptop.ok(&format!("request wait {id}")), "done\n");
    assert_eq!(view(&laptop, &id)["submission"], "accepted");
}

#[test]
fn a_peer_without_the_capability_is_a_refusal() {
    for (capabilities, flags, words) in [
        (json!([]), "", "--legacy-request"),
        (json!(["request-lifecycle-v1"]), "--transport pull", "pull transport"),
    ] {
        let world = World::new();
        let info = json!({"ok": true, "node": format!("old.{SUFFIX}"), "capabilities": capabilities});
        let old = Yobiru::with(&world, "old", move |request| {
            (request.target == "GET /info").then(|| json_response(200, &info))
        });
        let laptop = world.node("laptop", |_| {});
        assert_has(&laptop.error(&format!("request send old work {flags}"), "refused")["message"], words);
        assert_holds(&laptop.rows("request list")[0], &json!({"submission": "rejected", "never_ran": true}));
        assert!(old.mock.seen("POST").is_empty());
        laptop.ok("request send old work --legacy-request");
        assert_holds(&old.messages()[0], &json!({"kind": "request"}));
        assert_eq!(old.messages()[0].get("request"), None);
    }
}

#[test]
fn responses_mirror_agent_names_byte_for_byte_and_survive_a_crash() {
    let world = World::new();
    let server = world.daemon("server", &json!({"default_agent": "データ係", "agents": {"データ係": {}}}));
    let old = Yobiru::start(&world, "old");
    world.net.set_link("server", "old", Link::Blocked);
    let decomposed = json!({"agent": "テ\u{3099}ータ係", "from_agent": "e\u{301}"});
    let requests =
        [decomposed, json!({})].map(|agents| old.machine.envelope(&server, &merged(asking(900), &agents)));
    for request in &requests {
        assert_eq!(old.machine.connect(&server).post("/msg", request).status, 202);
    }
    server.kill();
    world.net.set_link("server", "old", Link::Open);
    server.serve();

    eventually("the receipts", || server.rows("outbox --state delivered").len() == 2);
    for (request, receipt) in requests.iter().zip(old.messages()) {
        assert_eq!(receipt.get("agent"), request.get("from_agent"));
        assert_eq!(receipt.get("from_agent"), request.get("agent"));
        let polled =
            old.machine.connect(&server).get(&format!("/requests/{}", request["id"].as_str().unwrap()));
        assert_eq!(polled.json()["request"]["response"], receipt);
    }
}

#[test]
fn a_slow_senders_request_wakes_nobody_and_its_timeout_names_the_clock() {
    let world = World::new();
    let (server, slow) = (world.daemon("server", &wakeable("codex")), Yobiru::start(&world, "slow"));
    let stale = json!({"ts": Time::now() - SKEW, "agent": "codex", "wake": "now"});
    let accepted = slow.machine.post(&server, &merged(asking(60), &stale)).json();
    assert_eq!(accepted["wake"], json!({"effective": "batch", "reason": "the request is overdue"}));
    let timeout = until("the timeout", || slow.messages().into_iter().nth(1));
    assert_eq!(timeout["response"], json!({"state": "timed_out", "seq": 2}));
    assert_has(&timeout["text"], "clock");
    assert_eq!(server.lines("woken"), Vec::<String>::new());
}

#[test]
fn an_asker_whose_clock_is_slow_is_told_so() {
    let world = World::new();
    let (laptop, ahead) = (world.daemon("laptop", &json!({})), Yobiru::start(&world, "ahead"));
    let id = laptop.id("request send ahead work --timeout-seconds 60");
    let timeout = response_to(&ahead.messages()[0], "timed_out", 2, Time::now() + SKEW);
    assert_eq!(ahead.machine.connect(&laptop).post("/msg", &timeout).status, 202);
    assert_has(&laptop.error(&format!("request wait {id}"), "timed_out")["message"], "this machine's clock");
    assert_has(laptop.ok(&format!("request status {id}")), "s behind the peer's");
    assert!((80..=91).contains(&view(&laptop, &id)["peer_clock_ahead_seconds"].as_u64().unwrap()));
}

#[test]
fn any_order_loss_or_repetition_of_responses_ends_the_same() {
    let world = World::new();
    let (laptop, old) = (world.daemon("laptop", &json!({})), Yobiru::start(&world, "old"));
    let mut random = rand::rngs::StdRng::seed_from_u64(7766);
    for _ in 0..12 {
        let id = laptop.id("request send old/codex work --as claude");
        let request = old.messages().pop().unwrap();
        let states = ["received", "running", "running", "timed_out", "failed"];
        let all: Vec<_> = (0..5).map(|at| response_to(&request, states[at], at + 1, Time::now())).collect();
        let mut order: Vec<usize> =
            (0..random.random_range(0..8)).map(|_| random.random_range(0..5)).collect();
        order.push(4);
        order.shuffle(&mut random);
        for (turn, at) in order.iter().enumerate() {
            let status = old.machine.connect(&laptop).post("/msg", &all[*at]).status;
            assert_eq!(status, if order[..turn].contains(at) { 200 } else { 202 }, "{order:?}");
        }
        assert_holds(&view(&laptop, &id), &json!({"state": "failed", "seq": 5, "response": all[4]}));
    }
    assert_eq!(laptop.texts(), Vec::<String>::new());
}

#[test]
fn only_the_two_ends_can_read_or_finish_a_request_whatever_their_names() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.daemon("server", &json!({})));
    let other = world.node("other", |_| {});
    let mut random = rand::rngs::StdRng::seed_from_u64(7766);
    let mut names = ["laptop", "server", "other", "spare"].map(|name| format!("{name}.{SUFFIX}"));
    for round in 0..8 {
        let transport = ["push", "pull"][round % 2];
        let id = laptop
            .id(&format!("request send {} work --transport {transport}", world.net.node("server").ips[0]));
        reaches(&laptop, &id, "received");
        let request = server.json(&format!("show {id}"))["envelope"].clone();

        // The other node takes the name that one of the ends had when the request was made.
        let victim = random.random_range(0..2);
        names.swap(victim, 2);
        names.swap(random.random_range(0..2), 3);
        for (machine, name) in [&laptop, &server, &other].into_iter().zip(&names) {
            world.net.update(&machine.name, |node| node.dns_name.clone_from(name));
        }
        eventually("the renames", || {
            [&laptop, &server]
                .iter()
                .all(|end| other.connect(end).get("/health").json()["node"] == end.dns_name())
        });

        let path = format!("/requests/{id}");
        for (reader, holder) in [(&other, &server), (&other, &laptop), (&server, &laptop)] {
            reader.connect(holder).get(&path).assert_refused(404, "not found");
        }
        let claims = [json!(other.dns_name()), json!(server.dns_name()), request["to"].clone()];
        for (from, status) in claims.into_iter().zip([409, 403, 403]) {
            let result = response_to(&request, "completed", random.random_range(2..99), Time::now());
            let reply = other.connect(&laptop).post("/msg", &merged(result, &json!({"from": from})));
            assert_eq!(reply.status, status, "round {round}: {}", reply.json());
        }
        assert_eq!(view(&laptop, &id)["state"], "received");
        assert_eq!(laptop.connect(&server).get(&path).json()["request"]["state"], "received");
        server.ok(&format!("reply {id} genuine"));
        assert_eq!(reaches(&laptop, &id, "completed")["response"]["text"], "genuine");
    }
}

#[test]
fn an_asker_is_pointed_to_its_result_and_a_reply_is_never_a_request() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.daemon("server", &json!({})));
    let id = laptop.id("request send server question");
    let result = server.json(&format!("request respond {id} answer"))["response_id"].clone();
    laptop.ok(&format!("request wait {id}"));
    assert_has(&laptop.error(&format!("fetch {id}"), "not_found")["hint"], result.as_str().unwrap());
    server.error(&format!("reply {} why --kind request", laptop.id("send server plain")), "usage");
}

#[test]
fn an_asker_that_was_away_asks_before_it_stores_a_timeout() {
    let world = World::new();
    let [laptop, server] = ["laptop", "server"].map(|name| world.daemon(name, &json!({})));
    let [answered, silent] =
        [(); 2].map(|()| laptop.id("request send server job --timeout-seconds 5 --notify"));
    let deadline: Time =
        serde_json::from_value(reaches(&laptop, &silent, "received")["deadline"].clone()).unwrap();
    laptop.kill();
    world.net.set_link("server", "laptop", Link::Blocked);
    assert_eq!(server.json(&format!("request respond {answered} done"))["late"], false);
    eventually("the deadline", || Time::now() > deadline + Duration::from_secs(3));

    assert_eq!(laptop.texts(), [""; 0], "a command that asks nobody stores no timeout");
    laptop.serve();
    let notices = until("both notices", || Some(laptop.texts()).filter(|texts| texts.len() == 2));
    let about = |id: &str| notices.iter().find(|text| text.contains(id)).unwrap();
    assert_has(about(&answered), "completed");
    assert_has(about(&silent), "timed out");
    assert_holds(&view(&laptop, &answered), &json!({"late": false, "timed_out_at": null}));
}

#[test]
fn a_timeout_is_stored_when_the_peer_cannot_be_asked_and_makes_no_result_late() {
    let world = World::new();
    let (laptop, old) = (world.daemon("laptop", &json!({})), Yobiru::start(&world, "old"));
    let id = laptop.id("request send old job --timeout-seconds 2 --notify");
    let Yobiru { machine, mock } = old;
    let request = mock.seen("POST /msg")[0].json();
    drop(mock);
    assert_has(until("the notice", || laptop.texts().pop()), "timed out");
    let in_time =
        response_to(&request, "completed", 2, serde_json::from_value(request["ts"].clone()).unwrap());
    assert_eq!(machine.connect(&laptop).post("/msg", &in_time).status, 202);
    assert_holds(&view(&laptop, &id), &json!({"state": "completed", "late": false}));
}
