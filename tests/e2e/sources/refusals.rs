//! What the hooks' listener takes, and the trace of what it does not.

use serde_json::{Value, json};
use tailpost_testkit::eventually;
use tailpost_testkit::http::request_bytes;

use super::open_hub;
use crate::assert_has;
use crate::crew::{SECRET, issue, mail, signature};

fn form(payload: &Value) -> String {
    let escaped = payload.to_string().bytes().map(|byte| format!("%{byte:02X}")).collect::<Vec<_>>().concat();
    format!("payload={}", escaped.replace("%20", "+"))
}

#[test]
fn a_signed_form_and_a_trailing_slash_are_taken() {
    let hub = open_hub(|_| {});
    let payload = issue("octocat", "a+b & é");
    let (form, json) = (form(&payload), payload.to_string());
    let post = |target: &str, header: &str, proof: &str, body: &str| {
        let headers = [
            ("X-GitHub-Event", "issues"),
            ("Content-Type", "application/x-www-form-urlencoded"),
            (header, proof),
        ];
        hub.request(target, &headers, body.as_bytes()).status
    };
    let github = |body: &str| format!("sha256={}", signature(SECRET, body.as_bytes()));
    assert_eq!(post("POST /hooks/gh", "X-Hub-Signature-256", &github(&json), &form), 401);
    assert_eq!(post("POST /hooks/gh/", "X-Hub-Signature-256", &github(&form), &form), 202);
    assert_eq!(post("POST /hooks/gh", "X-Hub-Signature-256", &github(&json), &json), 200);
    assert_eq!(
        post("POST /hooks/forge", "X-Gitea-Signature", &signature(SECRET, json.as_bytes()), &form),
        202
    );
    assert_eq!(mail(&hub, 2, "from title"), ["source:gh a+b & é", "source:forge a+b & é"]);
}

#[test]
fn every_refusal_is_in_the_log_and_in_source_list_even_after_a_restart() {
    let hub = open_hub(|config| config["sources"]["ci"] = json!({"type": "generic"}));
    let plain = |target| request_bytes(target, &[], Some(b"{}"));
    let huge = [("X-Hub-Signature-256", "sha256=00"), ("Content-Length", "27000000")];
    let cases = [
        (plain("POST /gh"), "the path is /gh, not /hooks/gh"),
        (plain("POST /hooks/froge?token=PRIVATE"), "did it mean /hooks/forge?"),
        (plain("GET /hooks/gh"), "the method is GET"),
        (plain("POST /hooks/gh"), "it has no github signature"),
        (hub.signed("gh", "ping", "other", b"{}"), "not made with the source's secret"),
        (hub.signed("ci", "", "PRIVATE", b"{}"), "the bearer token is not"),
        (hub.signed("gh", "ping", SECRET, b"<PRIVATE/>"), "is not JSON"),
        (hub.signed("ci", "", SECRET, br#"{"key": "k", "tags": "PRIVATE"}"#), "tags a list"),
        (request_bytes("POST /hooks/gh", &huge, None), "HTTP 413"),
        (b"\x16\x03\x01 hello\r\n\r\n".to_vec(), "HTTPS needs a proxy"),
    ];
    for (request, words) in &cases {
        assert!(hub.try_send(request).unwrap().status >= 400);
        eventually(words, || hub.log().contains(words) && hub.ok("source list").contains(words));
    }
    for _ in 0..200 {
        hub.try_send(&cases[2].0);
    }
    eventually("the count", || hub.ok("source list").contains("refused 201 times"));
    assert!(hub.log().matches("the method is GET").count() < 8);

    hub.serve();
    crate::crew::await_port(hub.hooks);
    hub.try_send(&cases[2].0);
    assert_eq!(hub.rows("source list")[0]["refusals"][0]["count"], 202);
    assert_has(hub.ok("source list"), "Calls that named no source:");
    assert!(!(hub.log() + &hub.ok("source list")).contains("PRIVATE"));
}
