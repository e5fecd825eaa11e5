//! Requests to and from older peers whose clocks differ from ours. Two real daemons meet in `tests/faults`.

use serde_json::{Value, json};
use tailpost_config::{NodeId, Time};
use tailpost_testkit::http::json_response;
use tailpost_testkit::{World, merged};

use crate::assert_has;
use crate::claims::row;
use crate::requests::{asking, assert_holds, response_to, view};
use crate::yobiru::Yobiru;

/// The time on a clock that is so many seconds ahead.
fn clock(ahead: i64) -> Time {
    Time::from_millis(Time::now().millis() + ahead * 1000)
}

#[track_caller]
fn assert_about(written: &Value, wanted: Time) {
    let written: Time = serde_json::from_value(written.clone()).unwrap();
    assert!((written.millis() - wanted.millis()).abs() < 60_000, "{written} is not about {wanted}");
}

#[test]
fn a_request_and_its_offer_are_written_in_the_peers_time_and_its_result_is_read_in_ours() {
    for ahead in [1200, -1200, 30 * 86_400] {
        let world = World::new();
        let old = Yobiru::with(&world, "old", move |request| {
            let info = json!({"capabilities": ["request-lifecycle-v1"], "generated_at": clock(ahead)});
            (request.target == "GET /info").then(|| json_response(200, &info))
        });
        let laptop = world.daemon("laptop", &json!({}));
        std::fs::write(world.path("input"), "data").unwrap();
        let sent = laptop.json("request send old job --file input --ttl-hours 1");
        let (id, request) = (sent["id"].as_str().unwrap(), &old.messages()[0]);
        assert_about(&sent["deadline"], clock(900));
        assert_about(&request["ts"], clock(ahead));
        assert_about(&request["fetch"][0]["expires"], clock(ahead + 3600));

        let result = response_to(request, "completed", 1, clock(ahead));
        assert_eq!(old.machine.connect(&laptop).post("/msg", &result).status, 202);
        assert_holds(&view(&laptop, id), &json!({"state": "completed", "late": false}));
        assert_about(&view(&laptop, id)["final_at"], clock(0));
        assert_has(laptop.ok(&format!("request status {id}")), "which is allowed for");
    }
}

#[test]
fn what_0_1_0_sends_by_a_slow_clock_gets_its_whole_time() {
    let world = World::new();
    let (slow, server) = (world.node("slow", |_| {}), world.daemon("server", &json!({})));
    let stable_name = |name| NodeId(world.net.node(name).id).stable_name();
    let as_0_1_0 =
        json!({"ts": clock(-3 * 86_400), "from": stable_name("slow"), "to": stable_name("server")});
    for is_pull in [false, true] {
        let mut request = slow.envelope(&server, &merged(asking(900), &as_0_1_0));
        if is_pull {
            request["request"]["transport"] = "pull".into();
            assert_eq!(slow.connect(&server).post("/requests/prepare", &request).status, 201);
        }
        assert_eq!(slow.connect(&server).post("/msg", &request).status, 202);
        let id = request["id"].as_str().unwrap();
        assert_about(&view(&server, id)["deadline"], clock(900));
        assert_eq!(server.json("claim")["id"], id);
    }

    let offer = json!({"url": "http://slow:9/f/token/a", "sha256": "0".repeat(64), "size": 1, "expires": clock(-2 * 86_400)});
    let mail = slow.post(&server, &merged(json!({"fetch": [offer]}), &as_0_1_0)).json();
    assert_eq!(row(&server, mail["id"].as_str().unwrap()).get("files_lapsed"), None);

    // A sender that gives its port has written our time, so what is overdue has really been that long on its way.
    let request = slow.envelope(&server, &merged(asking(900), &as_0_1_0));
    let headers = [("Content-Type", "application/json"), ("Tailpost-Port", "7766")];
    slow.connect(&server).request("POST /msg", &headers, Some(request.to_string().as_bytes()));
    assert_eq!(view(&server, request["id"].as_str().unwrap())["state"], "timed_out");
}
