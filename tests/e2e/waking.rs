//! Wake levels, and the adapters that `now` runs.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tailpost_testkit::http::{Mock, response};
use tailpost_testkit::{Machine, World, eventually, merged, script, until};

use crate::assert_has;

fn open(extra: &Value) -> Value {
    merged(json!({"wake_policy": {"default_max": "now"}, "wake_backoff_s": 0.01, "wake_rate": 100}), extra)
}

/// Waits until a message's wake has ended, and gives how.
pub fn ended(machine: &Machine, id: &str) -> Value {
    until("the wake to end", || {
        let wake = machine.json(&format!("show {id}"))["wake_delivery"].clone();
        wake["state"]
            .as_str()
            .is_some_and(|state| !["due", "running", "retry"].contains(&state))
            .then_some(wake)
    })
}

pub fn is_alive(pid: &str) -> bool {
    let listing = std::process::Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap();
    !matches!(listing.stdout.trim_ascii().first(), None | Some(b'Z'))
}

#[test]
fn send_says_why_nobody_was_woken() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    let hour = |offset: i64| {
        tailpost_config::Time::from_millis(tailpost_config::Time::now().millis() + offset * 3_600_000)
            .to_string()[11..16]
            .to_owned()
    };
    let quiet = json!({"start": hour(-1), "end": hour(1), "tz": "UTC"});
    for (config, agent, said) in [
        (json!({}), "", "capped by wake_policy (max batch)"),
        (open(&json!({"agents": {"a": {"wake_max": "none"}}})), "/a", "capped by agents[a].wake_max (none)"),
        (open(&json!({})), "/ghost", "nobody woken: unknown agent 'ghost'"),
        (open(&json!({"quiet_hours": quiet})), "", "quiet hours"),
        (open(&json!({"agents": {"a": {"wake_rate": 0}}})), "/a", "rate limit (0 now/hour)"),
        (open(&json!({"agents": {"a": {}}})), "/a", "no wake adapter"),
    ] {
        server.configure(&merged(config, &json!({"wake_adapter": script("touch woken")})));
        let output = laptop.ok(&format!("send server{agent} hello --wake now"));
        assert_has(&output, "nobody woken");
        assert_has(&output, said);
    }
    assert!(
        server
            .rows("inbox")
            .iter()
            .all(|row| server.json(&format!("show {}", row["id"]))["wake_delivery"].is_null())
    );
}

#[test]
fn the_rate_limit_counts_each_sender_and_agent_across_a_restart() {
    let world = World::new();
    let (a, b) = (world.node("a", |_| {}), world.node("b", |_| {}));
    let server = world.daemon("server", &open(&json!({"wake_rate": 2, "agents": {"x": {}, "y": {}}})));
    let level = |from: &Machine, extra: Value| {
        from.post(&server, &merged(json!({"wake": "now"}), &extra)).json()["wake"]["effective"].clone()
    };
    assert_eq!([level(&a, json!({"agent": "x"})), level(&a, json!({"agent": "x"}))], ["now", "now"]);
    server.serve();
    assert_eq!(level(&a, json!({"agent": "x", "from_agent": "another"})), "batch");
    assert_eq!([level(&a, json!({"agent": "y"})), level(&b, json!({"agent": "x"}))], ["now", "now"]);
}

#[test]
fn the_adapter_gets_an_id_and_a_path_but_never_the_text() {
    let world = World::new();
    let adapter = script(
        r#"{ echo "$# $1 $TAILMSG_MSG_PATH $TAILMSG_MSG_ID $TAILMSG_AGENT"; env; } > seen; cat "$1"; cat "$1" >&2"#,
    );
    let server = world.daemon("server", &json!({"default_agent": "codex", "wake_adapter": adapter}));
    let id = server.id("send localhost 'sesame $(touch pwned)' --wake now");
    assert_eq!(ended(&server, &id)["ok"], true);
    let path = server.home.join(format!("inbox/{id}.json")).display().to_string();
    assert_eq!(server.lines("seen")[0], format!("1 {path} {path} {id} codex"));
    assert!(!server.lines("seen").concat().contains("sesame") && !server.log().contains("sesame"));
}

#[test]
fn a_failing_adapter_is_retried_and_can_be_run_again() {
    let adapter = script("echo run >> runs; test -e fixed");
    let server = World::new().daemon("server", &open(&json!({"wake_adapter": adapter})));
    let id = server.id("send localhost hello --wake now");
    let wake = ended(&server, &id);
    assert_eq!(
        (&wake["attempts"], &wake["error"], server.lines("runs").len()),
        (&json!(3), &json!("exit status: 1"), 3)
    );
    server.error(&format!("wake {id}"), "wake_failed");

    server.kill();
    std::fs::write(server.home.join("fixed"), "").unwrap();
    server.ok(&format!("wake {id}"));
    assert_eq!((server.lines("runs").len(), &server.rows("inbox")[0]["wake_failed"]), (5, &json!(false)));
}

#[test]
fn a_timeout_kills_the_whole_process_group() {
    let adapter = script("sleep 60 & echo $! > child; wait");
    let server = World::new()
        .daemon("server", &open(&json!({"wake_adapter": adapter, "hook_timeout_s": 1, "wake_attempts": 1})));
    let id = server.id("send localhost hello --wake now");
    assert_has(&ended(&server, &id)["error"], "hook_timeout_s");
    eventually("the grandchild's end", || !is_alive(&server.lines("child")[0]));
}

/// A script that runs until the file `go` exists, or its home has gone.
pub const UNTIL_GO: &str = "while test ! -e go && test -e config.json; do sleep 0.02; done";

#[test]
fn one_agent_that_hangs_is_bounded_and_blocks_no_other() {
    let agents = json!({"slow": {"wake_adapter": script(&format!("echo x >> started; {UNTIL_GO}"))}, "quick": {"wake_adapter": script("true")}});
    let server = World::new().daemon("server", &open(&json!({"agents": agents})));
    let slow: Vec<_> = (0..7).map(|_| server.id("send @slow hello --wake now")).collect();
    assert_eq!(ended(&server, &server.id("send @quick hello --wake now"))["ok"], true);
    eventually("four runs", || server.lines("started").len() == 4);
    assert_eq!(server.json(&format!("show {}", slow[4]))["wake_delivery"]["state"], "due");

    // An acked message needs no wake.
    server.ok(&format!("ack {}", slow[6]));
    std::fs::write(server.home.join("go"), "").unwrap();
    assert_eq!(slow.iter().filter(|id| ended(&server, id)["ok"] == true).count(), 6);
}

#[test]
fn after_a_crash_a_started_wake_is_uncertain_and_a_waiting_one_goes_on() {
    let adapter = script(&format!("echo $TAILMSG_MSG_ID >> runs; {UNTIL_GO}"));
    let server = World::new().daemon("server", &open(&json!({"wake_adapter": adapter})));
    let started = server.id("send localhost one --wake now");
    eventually("the first run", || server.lines("runs").len() == 1);
    server.kill();
    std::fs::write(server.home.join("go"), "").unwrap();
    let output = server.run("--json send localhost two --wake now");
    assert_has(&output.stderr, "the wake waits");
    let waiting: Value = serde_json::from_str(&output.stdout).unwrap();

    server.serve();
    assert_eq!(ended(&server, waiting["id"].as_str().unwrap())["ok"], true);
    assert_eq!(ended(&server, &started)["state"], "uncertain");
    assert_eq!(server.lines("runs"), [&started, waiting["id"].as_str().unwrap()]);
    assert!(server.ok("inbox").starts_with("*!"));
}

pub fn write_secret(machine: &Machine, name: &str, value: &str) -> String {
    let path = machine.home.join(name);
    std::fs::write(&path, format!("{value}\n")).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    path.display().to_string()
}

#[test]
fn a_webhook_reads_its_secrets_at_each_call_and_records_none_of_them() {
    let hook = Mock::start(0, |request| match request.target.as_str() {
        "POST /ok-s3cret" => response(204, "", b""),
        "POST /moved-s3cret" => response(307, "Location: /ok-s3cret\r\n", b""),
        _ => response(429, "Retry-After: 7\r\n", b"s3cret body"),
    });
    let server = World::new().daemon("server", &open(&json!({"wake_attempts": 1})));
    let point_at = |url: &str| write_secret(&server, "url", &url.replace("PORT", &hook.port.to_string()));
    let (url, key) = (point_at("http://127.0.0.1:PORT/ok-s3cret"), write_secret(&server, "key", "s3cret"));
    server.ok(&format!("wake-config --agent bot --webhook --url-file {url} --secret-file {key} --apply"));
    let wake = || ended(&server, &server.id(&format!("send @bot {} --wake now", "é".repeat(300))));

    assert_eq!(wake()["ok"], true);
    let call = &hook.seen("POST")[0];
    assert_eq!(call.header("authorization"), Some("Bearer s3cret"));
    assert_eq!([&call.json()["event"], &call.json()["agent"]], ["tailmsg.wake", "bot"]);
    assert_eq!(call.json()["text_preview"], "é".repeat(200));

    let closed = tailpost_tailnet::sim::free_port().unwrap();
    for (url, error) in [
        ("http://127.0.0.1:PORT/moved-s3cret", "redirect (HTTP 307)"),
        ("http://127.0.0.1:PORT/busy-s3cret", "rate_limited (HTTP 429, Retry-After 7)"),
        (&format!("http://127.0.0.1:{closed}/s3cret"), "connect_failed"),
        // The daemon's own port answers a TLS greeting with plain HTTP.
        (&format!("https://127.0.0.1:{}/s3cret", server.port()), "tls_error"),
        ("file:///s3cret", "url_invalid"),
    ] {
        point_at(url);
        assert_eq!(wake()["error"], error);
    }
    point_at("http://127.0.0.1:PORT/ok-s3cret");
    std::fs::set_permissions(&key, PermissionsExt::from_mode(0o644)).unwrap();
    assert_eq!(wake()["error"], "secret_not_private");
    assert_eq!(hook.seen("POST /ok").len(), 1);
    assert!(!server.log().contains("s3cret"));
}
