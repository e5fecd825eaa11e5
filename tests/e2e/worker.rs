//! `work`: a command for each message, and what is left when it goes wrong.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tailpost_testkit::{Machine, Running, World, eventually};

use crate::claims::{office, reaches, row};
use crate::keys::next;
use crate::waking::{UNTIL_GO, is_alive};
use crate::{assert_has, assert_output};

/// The arguments of a worker for `a` that runs a shell script in the home.
pub fn work(options: &str, script: &str) -> String {
    let script = format!("cd $TAILPOST_HOME; {script}");
    format!("work --agent a {options} -- /bin/sh -c {}", shlex::try_quote(&script).unwrap())
}

/// A worker whose runs note their pid in `runs`, and print `result` once [`go`] lets them.
pub fn slow_worker(machine: &Machine, options: &str) -> Running {
    let script = format!("echo $$ >> runs; {UNTIL_GO}; echo result");
    machine.spawn(&format!("--json {}", work(&format!("--complete-on-exit {options}"), &script)))
}

#[track_caller]
pub fn await_runs(machine: &Machine, count: usize) {
    eventually("the runs to start", || machine.lines("runs").len() == count);
}

pub fn go(machine: &Machine) {
    std::fs::write(machine.home.join("go"), "").unwrap();
}

fn read(path: &Value) -> String {
    std::fs::read_to_string(path.as_str().unwrap()).unwrap()
}

#[test]
fn each_way_that_a_run_ends_is_an_outcome_or_a_hold() {
    let solo = office(&json!({"escalate_to": "b"}));
    let ids =
        ["bare", "worded", "failing", "silent", "crashing"].map(|text| solo.id(&format!("send @a {text}")));
    let script = r#"case $(cat "$TAILMSG_MSG_PATH") in
        *bare*) tailpost heartbeat && tailpost complete ;;
        *worded*) tailpost complete 'all green'; exit 1 ;;
        *failing*) tailpost fail broken ;;
        *crashing*) echo oops >&2; exit 7 ;;
    esac"#;
    let summary = solo.json(&work("--drain", script));
    assert_eq!(
        summary,
        json!({"runs": 5, "completed": 2, "failed": 1, "held": 2, "open": 0, "unresolved": 2})
    );
    let rows = ids.map(|id| row(&solo, &id));
    assert_eq!(
        json!(rows.each_ref().map(|row| [&row["outcome"]["text"], &row["reason"], &row["run_status"]])),
        json!([
            ["", null, "succeeded"],
            ["all green", null, "failed"],
            ["broken", null, "succeeded"],
            [null, "run-exit-only", "succeeded"],
            [null, "delivery-failed", "failed"],
        ])
    );
    assert_eq!(read(&rows[4]["artifacts"][1]), "oops\n");
    assert_eq!(solo.rows("inbox --agent b").len(), 3);

    let again = solo.run(&work("--drain", script));
    assert_has(&again.stdout, "0 runs");
    assert_has(&again.stderr, "@a has 2 held");
}

#[test]
fn a_hold_says_what_happened_and_what_to_do() {
    let world = World::new();
    let laptop = world.daemon("laptop", &json!({}));
    let config =
        json!({"agents": {"a": {"accept_from": ["laptop"]}}, "wake_policy": {"peers": {"laptop": "batch"}}});
    let server = world.daemon("server", &config);
    let id = laptop.id("send server/a 'deploy the site' --wake now --as claude");
    server.ok(&work("--drain", "echo 'no such branch' >&2; exit 7"));
    assert_output!(server.ok("inbox --unresolved"), @r"
    *  [id]  [time]  laptop:[port]/claude -> @a
         deploy the site
         held, delivery-failed, after 1 attempt: exit status: 7
         run [id] failed
         [tmp]/server/inbox/[id]/run-[id]/stdout
         [tmp]/server/inbox/[id]/run-[id]/stderr
         next: tailpost why [id]
    ");
    assert_output!(server.ok(&format!("why {id}")), @r#"
    [id] is held.
    [time]  received   from laptop.example.ts.net/claude (user:me@example.com), for @a
    [time]  level      batch, capped by wake_policy (max batch); the rule was "laptop"
    [time]  claimed    attempt 1, with a lease of 5m
    [time]  run        [id] started; its output is in [tmp]/server/inbox/[id]/run-[id]
    [time]  run        [id] failed: exit status: 7
    [time]  held       delivery-failed: exit status: 7
    Find out whether the work was done, then run `tailpost resolve [id]` with --requeue, --completed or --failed.
    "#);
    // A peer that has only just joined may take a second attempt.
    assert_output!(laptop.ok(&format!("why {id}")).replace("after 2 attempts", "after 1 attempt"), @r"
    [id] is delivered.
    [time]  sent       to server.example.ts.net/a
    [time]  delivered  after 1 attempt; wake batch, capped by wake_policy (max batch)
    ");
    server.ok(&format!("resolve {id} --requeue"));
    assert_eq!(server.json(&work("--drain --complete-on-exit", "true"))["completed"], 1);
    let why = server.json(&format!("why {id}"));
    assert_eq!(json!([why["state"], why["next"]]), json!(["done", null]));
}

#[test]
fn a_program_that_cannot_start_stops_the_worker_and_costs_no_attempt() {
    let solo = office(&json!({"retry_backoff": "50ms"}));
    solo.error("work --agent a --drain -- ./absent", "wake_failed");
    let ids = ["one", "two", "three"].map(|text| solo.id(&format!("send @a {text}")));
    for (name, text, mode) in [
        ("plain", "#!/bin/sh\n", 0o600),
        ("orphan", "#!/no/such/shell\n", 0o700),
        ("once", "#!/bin/sh\nrm once\n", 0o700),
    ] {
        std::fs::write(solo.world.path(name), text).unwrap();
        std::fs::set_permissions(solo.world.path(name), PermissionsExt::from_mode(mode)).unwrap();
    }
    for program in ["./absent", "./plain", "./orphan"] {
        let error = solo.error(&format!("work --agent a --concurrency 2 -- {program}"), "wake_failed");
        assert_has(error, &format!("could not start {program}"));
    }
    solo.error("work --agent a --complete-on-exit -- ./once", "wake_failed");
    let standing =
        |id: &String| json!([row(&solo, id)["state"], row(&solo, id)["attempts"].as_u64().unwrap_or(0)]);
    assert_eq!(ids.each_ref().map(standing), [json!(["done", 1]), json!(["ready", 0]), json!(["ready", 0])]);
}

#[test]
fn a_message_whose_files_cannot_be_fetched_is_retried_and_stops_no_other() {
    let world = World::new();
    let laptop = world.node("laptop", |_| {});
    let server = world
        .daemon("server", &json!({"agents": {"a": {"accept_from": ["laptop"], "retry_backoff": "50ms"}}}));
    std::fs::write(world.path("input"), "data").unwrap();
    // With no daemon, the laptop serves no files.
    let (stuck, plain) = (laptop.id("send server/a job --file input"), laptop.id("send server/a job"));
    let _worker = server.spawn(&work("--complete-on-exit", "true"));
    eventually("the last attempt", || row(&server, &stuck)["reason"] == "attempts-exhausted");
    let held = row(&server, &stuck);
    assert_eq!(json!([held["attempts"], held["run_status"]]), json!([3, "not-started"]));
    reaches(&server, &plain, "done");
}

#[test]
fn a_result_waits_for_a_store_that_is_busy_and_the_worker_goes_on() {
    let solo = office(&json!({}));
    let id = solo.id("request send @a job");
    let mut command = solo.command(&work(
        "--complete-on-exit --concurrency 2",
        &format!("echo $$ >> runs; {UNTIL_GO}; echo 42"),
    ));
    let _worker = Running::start(command.stderr(std::fs::File::create(solo.home.join("notes")).unwrap()));
    await_runs(&solo, 1);
    let (store, overdue) = (solo.store(), solo.id("request send @operator later --timeout-seconds 3"));
    store.execute_batch("BEGIN IMMEDIATE").unwrap();
    go(&solo);
    // The other request's timeout is a write that the worker's own loop fails at, after the result has.
    eventually("the worker to meet the lock", || solo.lines("notes").join("").contains("store is locked"));
    store.execute_batch("ROLLBACK").unwrap();
    assert_eq!(solo.ok(&format!("request wait {id}")), "42\n");
    solo.error(&format!("request wait {overdue}"), "timed_out");
    reaches(&solo, &solo.id("send @a next"), "done");
}

#[test]
fn a_script_is_a_service_for_the_peers_that_the_agent_accepts() {
    let world = World::new();
    let laptop = world.daemon("laptop", &json!({}));
    let server = world.daemon("server", &json!({"agents": {"a": {}}}));
    std::fs::write(world.path("input"), "quiet").unwrap();
    let ids = ["push", "pull"]
        .map(|way| laptop.id(&format!("request send server/a job --file input --transport {way}")));
    assert_has(server.run(&work("--drain", "true")).stderr, "accept_from");
    assert_eq!(server.rows("inbox --state ready").len(), 2);

    let script = r#"tr a-z A-Z < "$TAILPOST_FILES/input" > "$TAILPOST_RESULT_FILES/output" && echo shouted"#;
    let _worker = server.spawn(&work("--complete-on-exit", script));
    reaches(&server, &server.id("send @a local"), "done");
    assert_has(server.ok(&format!("why {}", ids[0])), "accept_from");
    server.ok("agents add a --accept-from laptop --apply");
    for id in ids {
        let view = laptop.json(&format!("request wait {id} --timeout 30s"));
        assert_eq!(view["response"]["text"], "shouted\n");
        assert_eq!(read(&laptop.rows(&format!("fetch {}", view["final_response_id"]))[0]["path"]), "QUIET");
    }
    let failed = laptop.id("request send server/a 'no file'");
    assert_eq!(laptop.run(&format!("request wait {failed} --timeout 30s")).code, Some(1));
    assert_has(&laptop.json(&format!("request status {failed}"))["response"]["text"], "exit status");
}

#[test]
fn output_that_no_message_can_hold_goes_as_a_file() {
    let solo = office(&json!({}));
    for (script, size) in
        [("head -c 100000 /dev/zero", 100_000), ("yes | head -c 300000", 300_000), (r"printf '\377'", 1)]
    {
        let id = solo.id("request send @a job");
        solo.ok(&work("--drain --complete-on-exit", script));
        let view = solo.json(&format!("request wait {id} --timeout 30s"));
        let file = &solo.rows(&format!("fetch {}", view["final_response_id"]))[0];
        assert_eq!(std::fs::metadata(file["path"].as_str().unwrap()).unwrap().len(), size);
    }
}

#[test]
fn concurrency_bounds_the_runs_and_wake_only_leaves_batch_mail() {
    let solo = office(&json!({}));
    let batch = solo.id("send @a job");
    let ids = [(); 3].map(|()| solo.id("request send @a job --wake now"));
    let mut worker = slow_worker(&solo, "--drain --concurrency 2 --wake-only");
    await_runs(&solo, 2);
    let state = |id: &str| solo.json(&format!("request status {id}"))["state"].clone();
    eventually("running", || ids.each_ref().map(|id| state(id)) == ["running", "running", "received"]);
    go(&solo);
    assert_eq!(next(&mut worker)["completed"], 3);
    assert_eq!(row(&solo, &batch)["state"], "ready");
}

#[test]
fn heartbeats_keep_a_long_run_and_a_timeout_kills_all_of_it() {
    let solo = office(&json!({"escalate_to": "b"}));
    let id = solo.id("send @a job");
    let mut worker =
        solo.spawn(&work("--drain --lease 2s --run-timeout 3s", "sleep 60 & echo $! > child; wait"));
    let held = reaches(&solo, &id, "held");
    assert_eq!([&held["reason"], &held["run_status"]], ["delivery-failed", "timed-out"]);
    assert_eq!((worker.exit_code(), solo.rows("inbox --agent b").len()), (Some(0), 1));
    eventually("the grandchild's end", || !is_alive(&solo.lines("child")[0]));
}

#[test]
fn a_killed_worker_leaves_an_unknown_outcome_and_nothing_runs_again() {
    let solo = office(&json!({}));
    let id = solo.id("send @a job");
    let worker = slow_worker(&solo, "");
    await_runs(&solo, 1);
    drop(worker);
    go(&solo);
    let summary = next(&mut slow_worker(&solo, "--drain"));
    assert_eq!([&summary["runs"], &summary["unresolved"]], [0, 1]);
    let held = row(&solo, &id);
    assert_eq!([&held["reason"], &held["run_status"]], ["outcome-unknown", "interrupted"]);
    assert_has(solo.ok(&format!("why {id}")), "may still be going on");
}

#[test]
fn with_requeue_a_killed_run_is_repeated_until_max_attempts() {
    let solo = office(&json!({"on_lease_expiry": "requeue", "max_attempts": 2}));
    let id = solo.id("send @a job");
    for attempt in 1..=2 {
        let _worker = slow_worker(&solo, "");
        await_runs(&solo, attempt);
    }
    go(&solo);
    assert_eq!(next(&mut slow_worker(&solo, "--drain"))["runs"], 0);
    assert_eq!(row(&solo, &id)["reason"], "attempts-exhausted");
}

#[test]
fn a_laptop_that_sleeps_through_its_lease_keeps_its_result() {
    for (on_expiry, lapsed) in [("hold", "held"), ("requeue", "ready")] {
        let solo = office(&json!({"on_lease_expiry": on_expiry}));
        let id = solo.id("request send @a job");
        let mut worker = slow_worker(&solo, "--drain --lease 3s");
        // It must not be stopped while it has the store's lock, so not before this commit.
        eventually("the run's record", || row(&solo, &id)["run_status"] == "running");
        worker.signal("STOP");
        go(&solo);
        reaches(&solo, &id, lapsed);
        worker.signal("CONT");
        assert_eq!(next(&mut worker)["completed"], 1);
        assert_eq!(solo.ok(&format!("request wait {id}")), "result\n");
        assert_eq!(solo.lines("runs").len(), 1);
    }
}

#[test]
fn ctrl_c_lets_a_run_finish_and_a_second_one_holds_it() {
    for impatient in [false, true] {
        let solo = office(&json!({}));
        let [id, untouched] = [(); 2].map(|()| solo.id("send @a job"));
        let log = std::fs::File::create(solo.home.join("log")).unwrap();
        let line = work("--complete-on-exit", &format!("echo $$ >> runs; {UNTIL_GO}"));
        let mut worker = Running::start(solo.command(&line).stderr(log));
        await_runs(&solo, 1);
        worker.signal("INT");
        eventually("the worker's word", || solo.lines("log").concat().contains("Stopping"));
        if impatient {
            worker.signal("INT")
        } else {
            go(&solo)
        }
        assert_eq!(worker.exit_code(), Some(0));
        let ended = row(&solo, &id);
        let expected = if impatient { json!(["held", "outcome-unknown"]) } else { json!(["done", null]) };
        assert_eq!(json!([ended["state"], ended["reason"]]), expected);
        assert_eq!(row(&solo, &untouched)["state"], "ready");
        eventually("the run's end", || !is_alive(&solo.lines("runs")[0]));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn closing_its_terminal_stops_a_worker_as_ctrl_c_does() {
    let solo = office(&json!({}));
    let id = solo.id("send @a job");
    // The run tells its worker that the terminal has closed, and then finishes.
    let plain = solo.command("work --agent a --complete-on-exit -- sh -c 'kill -HUP $PPID; echo finished'");
    let words = [plain.get_program()].into_iter().chain(plain.get_args()).map(|word| word.to_str().unwrap());
    let mut terminal = std::process::Command::new("script");
    terminal.args(["--quiet", "--return", "--command", &shlex::try_join(words).unwrap(), "/dev/null"]);
    let output = terminal.env("TAILPOST_HOME", &solo.home).env("SHELL", "/bin/sh").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(row(&solo, &id)["outcome"]["text"], "finished\n");
}
