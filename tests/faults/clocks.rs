//! Two daemons, one of whose clocks is wrong all along.

use serde_json::json;
use tailpost_testkit::{World, eventually};

#[test]
fn a_wrong_clock_on_either_side_costs_no_request_file_or_result() {
    for (wrong, offset) in ["laptop", "server"]
        .into_iter()
        .flat_map(|name| ["-20m", "+20m", "-30d", "+30d"].map(|offset| (name, offset)))
    {
        let world = World::new();
        let [laptop, server] = ["laptop", "server"].map(|name| {
            let mut machine = world.node(name, |_| {});
            if name == wrong {
                machine.environment = vec![
                    ("LD_PRELOAD", std::env::var_os("FAKETIME_LIBRARY").unwrap()),
                    ("FAKETIME", offset.into()),
                    ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
                    ("NO_FAKE_STAT", "1".into()),
                ];
            }
            machine.configure(&json!({"agents": {"a": {"accept_from": ["laptop"]}}, "prefetch_bytes": 0}));
            machine.serve();
            machine
        });
        let case = format!("{wrong} {offset}");
        std::fs::write(world.path("input"), "data").unwrap();
        let ids = ["push", "pull"]
            .map(|way| laptop.id(&format!("request send server/a job --file input --transport {way}")));
        assert!(server.rows("inbox").iter().all(|row| row.get("files_lapsed").is_none()), "{case}");
        let copy = r#"work --agent a --drain --complete-on-exit -- sh -c 'cp "$TAILPOST_FILES/input" "$TAILPOST_RESULT_FILES"'"#;
        assert_eq!(server.json(copy)["completed"], 2, "{case}");
        for id in ids {
            let view = laptop.json(&format!("request wait {id} --timeout 30s"));
            assert_eq!(json!([view["late"], view["timed_out_at"]]), json!([false, null]), "{case}");
            assert_ne!(view.get("clock_shift_seconds"), None, "{case}");
            assert!(!laptop.ok(&format!("show {}", view["final_response_id"])).contains("lapsed"), "{case}");
            let path = laptop.rows(&format!("fetch {}", view["final_response_id"]))[0]["path"].clone();
            assert_eq!(std::fs::read_to_string(path.as_str().unwrap()).unwrap(), "data");
        }

        // Nor does it keep a request alive.
        let id = laptop.id("request send server/a job --timeout-seconds 2");
        eventually("the timeout", || server.json(&format!("request status {id}"))["state"] == "timed_out");
    }
}
