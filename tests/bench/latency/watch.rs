//! From the start of a local `send` to its line from `watch`.

use serde_json::{Value, json};

use crate::TEXT_BYTES;
use crate::report::Goal::AtMost;
use crate::report::{compare, in_turn, timed, timed_with};
use crate::size::samples;

pub fn run() {
    let machine = crate::world().daemon("solo", &json!({"agents": {"watched": {}, "other": {}}}));
    let send = |agent: &str| format!("send @{agent} {}", "x".repeat(TEXT_BYTES));
    let mut watch = machine.spawn("watch --agent watched");
    let mut watched = || {
        let (time, (mut sending, line)) = timed_with(|| (machine.spawn(&send("watched")), watch.line()));
        let row: Value = serde_json::from_str(&line).unwrap();
        assert!(sending.line().contains(row["id"].as_str().unwrap()));
        assert!(sending.child.wait().unwrap().success());
        time
    };
    // The first line also waits for `watch` to start.
    watched();
    let [ours, alone] = in_turn(samples(), [&mut watched, &mut || timed(|| machine.ok(&send("other")))]);
    compare("send to its watch line, ms", ours, ("send alone", alone), AtMost(2.0));
}
