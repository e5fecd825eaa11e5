//! `send --wait`, and `why` for what was sent.

use serde_json::{Value, json};
use tailpost_testkit::{Machine, Running, World, eventually, script, until};

use crate::assert_has;
use crate::claims::{claim, office, reaches, row};
use crate::keys::next;
use crate::waking::UNTIL_GO;
use crate::worker::{await_runs, go, slow_worker, work};

/// Starts a wait, and gives the id once its message is in the inbox of `to`.
fn wait(from: &Machine, to: &Machine, options: &str) -> (Running, String) {
    let before = to.rows("inbox").len();
    let waiter = from.spawn(&format!("--json-envelope send {}/a job --wait {options}", to.name));
    (waiter, until("the message", || Some(to.rows("inbox").get(before)?["id"].as_str()?.to_owned())))
}

fn satisfied(waiter: &mut Running) -> Value {
    let envelope = next(waiter);
    assert_eq!(envelope["ok"], true, "{envelope}");
    envelope["data"]["wait"]["satisfied"].clone()
}

#[track_caller]
fn assert_fails((mut waiter, id): (Running, String), code: &str) {
    let error = &next(&mut waiter)["error"];
    assert_eq!([&error["code"], &error["details"]["id"]], [code, &id], "{error}");
    assert_eq!(waiter.exit_code(), Some(1));
}

/// A worker that is busy with a first message.
fn busy_worker(machine: &Machine, options: &str) -> Running {
    machine.ok("send @a first");
    let worker = slow_worker(machine, options);
    await_runs(machine, 1);
    worker
}

#[test]
fn a_wait_follows_its_own_message_to_each_stage() {
    let solo = office(&json!({}));
    let (mut whole, _) = wait(&solo, &solo, "");
    let (mut early, second) = wait(&solo, &solo, "--until invoke-exit --until injected");
    assert_eq!(solo.json("send @a job --wait --until delivered")["wait"]["satisfied"], "delivered");
    let held = claim(&solo, &second);
    assert_eq!(satisfied(&mut early), "injected");
    solo.ok(&format!("complete {held} other"));
    solo.ok(&format!("complete {} own", claim(&solo, "")));
    let waited = &next(&mut whole)["data"]["wait"];
    assert_eq!([&waited["satisfied"], &waited["work"]["outcome"]["text"]], ["invoke-exit", "own"]);
}

#[test]
fn invoke_exit_waits_for_the_end_of_the_run_as_well_as_its_outcome() {
    let solo = office(&json!({}));
    let line = "send @a job --key k --wait";
    let id = solo.id("send @a job --key k");
    let _worker = solo.spawn(&work("", &format!("tailpost complete early; {UNTIL_GO}")));
    reaches(&solo, &id, "done");
    solo.error(&format!("{line} --timeout 300ms"), "timeout");
    go(&solo);
    assert_has(solo.ok(line), "| early");
}

#[test]
fn a_wait_that_fails_leaves_the_message_sent_and_gives_its_id() {
    let solo = office(&json!({}));
    let output = solo.run("send @a job --wait --timeout 100ms");
    assert_eq!(output.code, Some(1));
    assert_has(&output.stdout, solo.rows("inbox --state ready")[0]["id"].as_str().unwrap());
    assert_has(&output.stderr, "stays sent");
    assert_fails(wait(&solo, &solo, "--timeout 100ms"), "timeout");
    assert_has(&solo.error("send @a job --wake none --wait", "wait_stalled")["message"], "archived");
    solo.error("send tag:ci job --wait", "usage");
}

#[test]
fn a_lapsed_claim_is_not_a_run_that_ended() {
    let solo = office(&json!({}));
    let waiter = wait(&solo, &solo, "");
    claim(&solo, "--lease 100ms");
    assert_fails(waiter, "occupant_gone");
}

#[test]
fn the_worker_that_was_there_at_the_send_is_pinned() {
    let solo = office(&json!({}));
    let worker = busy_worker(&solo, "");
    let waiter = wait(&solo, &solo, "");
    drop(worker);
    assert_fails(waiter, "occupant_gone");

    let solo = office(&json!({}));
    let _worker = busy_worker(&solo, "");
    let waiter = wait(&solo, &solo, "");
    solo.ok(&work("--drain --complete-on-exit", "true"));
    assert_fails(waiter, "run_replaced");

    let solo = office(&json!({}));
    let _worker = busy_worker(&solo, "--lease 1s");
    assert_fails(wait(&solo, &solo, ""), "wait_stalled");
}

#[test]
fn a_released_message_that_nobody_takes_again_stalls() {
    let solo = office(&json!({}));
    let _worker = busy_worker(&solo, "--lease 2s");
    let waiter = wait(&solo, &solo, "--timeout 20s");
    solo.ok(&format!("release {}", claim(&solo, "")));
    assert_fails(waiter, "wait_stalled");
}

#[test]
fn for_a_peer_the_stages_are_running_and_final() {
    let world = World::new();
    let laptop = world.node("laptop", |_| {});
    let server = world.daemon("server", &json!({"agents": {"a": {"accept_from": ["laptop"]}}}));
    let (mut stored, plain) = wait(&laptop, &server, "--until delivered");
    assert_eq!(satisfied(&mut stored), "delivered");
    assert_eq!(row(&server, &plain)["tracked_request"], false);
    assert_fails(wait(&laptop, &server, "--until injected --timeout 200ms"), "timeout");

    let _worker = slow_worker(&server, "--concurrency 4");
    assert_eq!(satisfied(&mut wait(&laptop, &server, "--until injected --timeout 30s").0), "injected");
    let (mut whole, id) = wait(&laptop, &server, "--timeout 30s");
    go(&server);
    let waited = &next(&mut whole)["data"]["wait"];
    assert_eq!([&waited["satisfied"], &waited["request"]["response"]["text"]], ["invoke-exit", "result\n"]);
    assert_has(laptop.ok(&format!("why {id}")), "outcome    completed");
}

#[test]
fn why_shows_delivery_attempts_and_wakes_with_the_next_step() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    server.configure(&json!({"wake_policy": {"default_max": "now"}, "wake_attempts": 2, "wake_backoff_s": 0.01, "wake_adapter": script("exit 1")}));
    let id = laptop.id("send server job --wake now");
    let why = |machine: &Machine| machine.ok(&format!("why {id}"));
    assert_has(why(&laptop), "tailpost outbox flush");
    server.serve();
    laptop.ok("outbox flush");
    assert_has(why(&laptop), "after 2 attempts");
    eventually("the failed wake", || row(&server, &id)["wake_failed"] == true);
    for words in ["user:me@example.com", "default_max", "exit status: 1", &format!("tailpost wake {id}")] {
        assert_has(why(&server), words);
    }
    server.error("why nosuchmessage", "not_found");
}

#[test]
fn an_interrupted_wait_still_gives_a_program_the_id() {
    let solo = office(&json!({}));
    let (waiter, id) = wait(&solo, &solo, "");
    waiter.signal("INT");
    assert_fails((waiter, id), "timeout");
}
