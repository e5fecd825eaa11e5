//! A command says what really happened: the exit of a wait, empty texts, late runs and refused results.

use serde_json::{Value, json};
use tailpost_testkit::{Machine, Running, World, eventually, script, until};

use crate::assert_has;
use crate::claims::{claim, office, reaches, row};
use crate::keys::next;
use crate::mcp::Client;
use crate::requests::{self, assert_holds, view};
use crate::worker::work;

/// Runs that do what the text of their message says.
const OBEDIENT: &str = r#"case $(cat "$TAILMSG_MSG_PATH") in
    *'"pass"'*) tailpost complete built ;;
    *'"fail"'*) tailpost fail broken ;;
    *'"reject"'*) tailpost request respond $TAILPOST_CLAIM_ID no --state rejected ;;
    *'"crash"'*) exit 7 ;;
    *'"ack"'*) tailpost ack $TAILPOST_CLAIM_ID ;;
    *'"ack-crash"'*) tailpost ack $TAILPOST_CLAIM_ID; exit 7 ;;
    *'"flake"'*) if mkdir flaked; then tailpost fail --retry again; else tailpost complete; fi ;;
    *'"give-up"'*) tailpost fail --retry again ;;
esac"#;

/// A worker for `a` that is known to be running.
fn worker(machine: &Machine, options: &str, script: &str) -> Running {
    let worker = machine.spawn(&work(options, script));
    let count = || machine.store().query_row("SELECT count(*) FROM workers", [], |row| row.get::<_, i64>(0));
    machine.ok("inbox");
    eventually("the worker", || count().unwrap() > 0);
    worker
}

fn pair(laptop: &Value, agent: &Value) -> (Machine, Machine) {
    let world = World::new();
    (world.daemon("laptop", laptop), world.daemon("server", &json!({"agents": {"a": agent}})))
}

#[test]
fn a_wait_on_this_machine_exits_0_only_for_work_that_succeeded() {
    let solo = office(&json!({"retry_backoff": "10ms"}));
    let _worker = worker(&solo, "", OBEDIENT);
    for text in ["pass", "ack", "flake"] {
        let sent = solo.json(&format!("send @a {text} --wait"));
        assert_eq!(sent["wait"]["work"]["state"], "done", "{text}");
    }
    for (line, words) in [
        ("send @a fail", "ended as failed"),
        ("send @a crash", "held, as delivery-failed"),
        ("send @a silent", "held, as run-exit-only"),
        ("send @a give-up", "held, as attempts-exhausted"),
        ("send @a ack-crash", "no outcome"),
        ("request send @a reject", "ended as rejected"),
    ] {
        let error = solo.error(&format!("{line} --wait"), "not_completed");
        assert_has(&error["message"], words);
        assert_eq!(error["details"]["wait"]["satisfied"], "invoke-exit");
    }
    let shown = solo.run("send @a fail --wait --key again");
    assert_eq!((shown.code, shown.stdout.contains("| broken")), (Some(1), true), "{shown:?}");
    solo.error("send @a fail --wait --key again", "not_completed");
    solo.ok("send @a fail --wait --until injected");
}

#[test]
fn mail_that_is_dismissed_or_overdue_is_no_success() {
    let solo = office(&json!({}));
    let mut waiter = solo.spawn("--json-envelope send @a job --wait");
    let id = until("the message", || solo.rows("inbox").pop())["id"].clone();
    solo.ok(&format!("ack {id}"));
    assert_eq!(next(&mut waiter)["error"]["code"], "not_completed");
    assert_has(
        &solo.error("request send @a job --timeout-seconds 1 --wait", "timeout")["message"],
        "overdue",
    );
}

#[test]
fn a_wait_on_a_peer_exits_0_only_for_completed() {
    let (laptop, server) = pair(&json!({}), &json!({"accept_from": ["laptop"]}));
    let _worker = worker(&server, "", OBEDIENT);
    for command in ["send", "request send", "request send --transport pull"] {
        laptop.ok(&format!("{command} server/a pass --wait"));
        for (rest, state) in [("a fail", "failed"), ("a reject", "rejected"), ("ghost pass", "rejected")] {
            let error = laptop.error(&format!("{command} server/{rest} --wait"), "not_completed");
            assert_eq!(error["details"]["wait"]["request"]["state"], state);
        }
        laptop.ok(&format!("{command} server/a fail --wait --until injected"));
        let error =
            laptop.error(&format!("{command} server/ghost pass --wait --until injected"), "not_completed");
        assert_eq!(error["details"]["wait"]["satisfied"], Value::Null);
    }
}

#[test]
fn empty_content_is_refused_at_every_door_and_costs_nothing() {
    let solo = office(&json!({}));
    let (plain, asked) = (solo.id("send @a hello"), solo.id("request send @a question"));
    let held = claim(&solo, &asked);
    for line in [
        "send @a TEXT".into(),
        "send @a TEXT --tag only".into(),
        "request send @a TEXT".into(),
        format!("reply {plain} TEXT"),
        format!("reply {held} TEXT"),
        format!("request respond {held} TEXT"),
        format!("request respond {held} TEXT --state running"),
        format!("complete {held} TEXT"),
        format!("fail {held} TEXT"),
        format!("fail {held} TEXT --retry"),
        format!("resolve {asked} TEXT --completed"),
    ] {
        for blank in ["''", "' \n\t'"] {
            assert_has(&solo.error(&line.replace("TEXT", blank), "usage")["message"], "empty");
        }
        for input in ["", "\r\n", "\u{feff}"] {
            let piped = solo.run_with_input(&line.replace("TEXT", "-"), input.as_bytes());
            assert_eq!((piped.code, piped.stderr.contains("empty")), (Some(2), true), "{line}: {piped:?}");
        }
    }
    std::fs::write(solo.world.path("log"), "data").unwrap();
    solo.error(&format!("reply {held} - --file log"), "usage");
    solo.ok(&format!("release {held}"));

    let mut client = Client::start(&solo, "a");
    client.call("claim", &json!({"id": asked}));
    for (tool, arguments) in [
        ("send", json!({"to": "@b", "text": ""})),
        ("request", json!({"to": "@b", "text": " "})),
        ("reply", json!({"id": plain, "text": ""})),
        ("respond", json!({"id": asked, "text": ""})),
        ("finish", json!({"id": asked, "outcome": "completed", "text": ""})),
        ("finish", json!({"id": asked, "outcome": "retry", "text": ""})),
    ] {
        assert_has(&client.call(tool, &arguments)["error"]["message"], "empty");
    }
    assert_eq!(solo.texts(), ["hello", "question"]);
    client.call("respond", &json!({"id": asked, "text": "answer"}));
    assert_eq!(solo.ok(&format!("request wait {asked}")), "answer\n");
    for line in ["send @a '' --file log", "send @a '' --payload 1", &format!("complete {plain}")] {
        solo.ok(line);
    }
}

#[test]
fn an_overdue_request_that_is_requeued_runs_and_its_result_is_late() {
    let (laptop, server) = pair(&json!({}), &json!({"accept_from": ["laptop"]}));
    let asked = [(&laptop, "server/a"), (&laptop, "server/a --transport pull"), (&server, "@a")]
        .map(|(from, to)| (from, from.id(&format!("request send {to} job --timeout-seconds 3"))));
    let held = claim(&server, &asked[2].1);
    for (from, id) in &asked {
        from.error(&format!("request wait {id}"), "timed_out");
    }
    assert_has(server.ok(&format!("release {held}")), "overdue, so nobody is given it");
    let _worker = worker(&server, "--complete-on-exit", "echo done");
    for (from, id) in &asked {
        assert_has(&server.error(&format!("claim {id}"), "nothing_to_claim")["hint"], "--requeue");
        assert_has(server.ok(&format!("why {id}")), "--requeue");
        assert_eq!(server.ok(&format!("resolve {id} --requeue")), format!("{id}  ready\n"));
        assert_eq!(requests::reaches(from, id, "completed")["late"], true);
        assert_eq!(from.ok(&format!("request wait {id}")), "done\n");
    }
}

#[test]
fn a_request_that_was_running_unclaimed_is_handed_out_once_it_is_requeued() {
    let solo = office(&json!({}));
    let id = solo.id("request send @a job");
    solo.ok(&format!("request respond {id} started --state running"));
    solo.error("claim --agent a", "nothing_to_claim");
    solo.ok(&format!("resolve {id} --requeue"));
    assert_eq!(solo.json("claim --agent a")["id"], id);
}

#[test]
fn a_finished_request_is_not_woken_again() {
    let solo = office(&json!({"wake_adapter": script("echo $TAILMSG_MSG_ID >> woken")}));
    let id = solo.id("request send @a job");
    solo.ok(&format!("wake {id}"));
    let result = solo.json(&format!("fail {id} broken"))["response"]["response_id"].clone();
    assert_has(&solo.error(&format!("wake {id}"), "wrong_state")["message"], "finished");
    solo.error(&format!("wake {result}"), "wrong_state");
    assert_eq!(solo.lines("woken"), [id]);
}

#[test]
fn a_result_that_the_asker_refuses_shows_on_both_sides_until_it_is_taken() {
    for transport in ["push", "pull"] {
        let (laptop, server) = pair(&json!({"max_fetch_bytes": 10}), &json!({}));
        std::fs::write(server.world.path("report"), "more than ten bytes").unwrap();
        let id = laptop.id(&format!("request send server/a job --notify --transport {transport}"));
        requests::reaches(&laptop, &id, "received");
        server.ok(&format!("reply {id} done --file report"));
        for machine in [&laptop, &server] {
            eventually("the refusal", || view(machine, &id)["refusal"]["overcome"] == false);
            for command in ["request status", "why"] {
                assert_has(
                    machine.ok(&format!("{command} {id}")),
                    "refused the result: the files are too large",
                );
            }
        }
        assert_has(&laptop.error(&format!("request wait {id}"), "refused")["message"], "too large");
        assert_has(laptop.texts().concat(), "refused its result");

        laptop.configure(&json!({}));
        assert_eq!(laptop.ok(&format!("request wait {id}")), "done\n");
        for machine in [&laptop, &server] {
            eventually("the word that it came", || view(machine, &id)["refusal"]["overcome"] == true);
            assert_eq!(machine.json(&format!("why {id}"))["next"], Value::Null);
        }
    }
}

#[test]
fn a_long_result_that_cannot_be_pushed_is_fetched_or_else_named() {
    let (laptop, server) = pair(&json!({"max_msg_bytes": 4096}), &json!({}));
    server.configure(&json!({"max_msg_bytes": 4 << 20}));
    let answer = |bytes| {
        let id = laptop.id("request send server job");
        requests::reaches(&laptop, &id, "received");
        assert_eq!(server.run_with_input(&format!("reply {id} -"), &vec![b'x'; bytes]).code, Some(0));
        id
    };
    let long = answer(10_000);
    requests::reaches(&laptop, &long, "completed");
    eventually("the word that it came", || view(&server, &long)["refusal"]["overcome"] == true);
    let huge = answer(3 << 20);
    assert_has(&laptop.error(&format!("request wait {huge}"), "refused")["message"], "max_msg_bytes");
}

#[test]
fn mail_that_a_worker_takes_is_not_said_to_wake_nobody() {
    let (laptop, server) = pair(&json!({}), &json!({"accept_from": ["laptop"]}));
    let running = worker(&server, "--complete-on-exit", "true");
    for (from, to) in [(&laptop, "server/a"), (&server, "@a")] {
        for wake in ["batch", "now"] {
            let said = from.ok(&format!("request send {to} job --wake {wake} --wait"));
            assert!(said.contains("a worker takes it") && !said.contains("nobody"), "{said}");
        }
        assert_has(from.ok(&format!("send {to} job --wake none")), "nobody woken");
    }
    drop(running);
    assert_has(laptop.ok("send server/a job"), "nobody woken");
    let _picky = worker(&server, "--complete-on-exit --wake-only", "true");
    assert_has(laptop.ok("send server/a job"), "nobody woken");
}

#[test]
fn a_send_inside_a_run_goes_out_as_its_agent() {
    let solo = office(&json!({}));
    let adapter = script(&format!("'{}' send @b woken", env!("CARGO_BIN_EXE_tailpost")));
    solo.configure(&json!({"self_agent": "b", "agents": {"a": {"wake_adapter": adapter}, "b": {}}}));
    let id = solo.id("send @a job");
    solo.ok(&format!("wake {id}"));
    let script =
        "tailpost send @b plain && tailpost request send @b asked && tailpost send @b named --as operator";
    solo.ok(&work("--drain --complete-on-exit", script));
    let senders: Vec<_> = solo.rows("inbox --agent b").iter().map(|row| row["from_agent"].clone()).collect();
    assert_eq!(senders, ["a", "a", "a", "operator"]);
}

#[test]
fn an_agent_that_only_reads_sends_through_no_door() {
    let solo = office(&json!({"allow_replies": false}));
    let (own, other) = (solo.id("send @a job"), solo.id("send @b hello"));
    for line in ["send @b hi --as a", "request send @b hi --as a", &format!("reply {other} hi --as a")] {
        solo.error(line, "replies_disabled");
    }
    let script = format!(
        "tailpost send @b hi || tailpost send @b hi --as b || tailpost reply {other} hi || echo mute"
    );
    solo.ok(&work("--drain --complete-on-exit", &script));
    assert_holds(&reaches(&solo, &own, "done")["outcome"], &json!({"text": "mute\n"}));
    solo.configure(&json!({"self_agent": "a", "agents": {"a": {"allow_replies": false}, "b": {}}}));
    assert_has(&solo.error("send @b hi", "replies_disabled")["hint"], "--as operator");
    assert_eq!(solo.texts(), ["job", "hello"]);
    assert_eq!(row(&solo, &solo.id("send @b hi --as operator"))["from_agent"], "operator");
}

#[test]
fn a_refused_send_is_an_error_for_a_model_too() {
    let (laptop, _server) = pair(&json!({}), &json!({"accept_from": ["tag:ci"]}));
    for tool in ["send", "request"] {
        let error =
            &Client::start(&laptop, "operator").call(tool, &json!({"to": "server/a", "text": "hi"}))["error"];
        assert_eq!([&error["code"], &error["details"]["sent"][0]["state"]], ["refused", "refused"]);
    }
}
