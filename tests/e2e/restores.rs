//! A store that has gone back runs nothing again by itself, and claims to know nothing that it cannot.

use serde_json::{Value, json};
use tailpost_config::Time;
use tailpost_tailnet::sim::Link;
use tailpost_testkit::{Machine, World, eventually, script};

use crate::assert_has;
use crate::claims::{claim, office, reaches, row};
use crate::crew::{Hub, issue, mail};
use crate::keys::next;
use crate::requests::{self, assert_holds, view};
use crate::worker::work;

/// Makes a backup, and gives what restores it.
fn back_up(machine: &Machine) -> impl Fn() {
    let archive = machine.world.path(&format!("{}.tar", machine.name));
    machine.ok(&format!("backup {}", archive.display()));
    move || machine.restore(&archive)
}

#[test]
fn work_and_wakes_are_held_until_one_command_releases_them() {
    let solo = office(&json!({"wake_adapter": script("echo >>../woken"), "on_lease_expiry": "requeue"}));
    let claimed = solo.id("send @a claimed");
    claim(&solo, "--lease 1h");
    let [ready, done] = ["ready", "done"].map(|text| solo.id(&format!("send @a {text} --wake now")));
    let restore = back_up(&solo);
    let drain = || solo.json(&work("--drain --complete-on-exit", "true"))["runs"].clone();
    assert_eq!(drain(), 2);

    restore();
    solo.serve();
    let fresh = solo.id("send @a fresh --wake now");
    crate::waking::ended(&solo, &fresh);
    assert_eq!((drain(), solo.lines("../woken").len()), (json!(1), 1));
    assert_eq!(
        [&ready, &claimed].map(|id| row(&solo, id)["reason"].clone()),
        ["restored", "outcome-unknown"]
    );
    assert_has(solo.finding("store_restored").unwrap(), "held: 2 received messages, 2 wakes");
    assert_has(solo.ok("status"), "restored from a backup");
    eventually("the log", || solo.log().contains("restored from a backup"));

    solo.ok(&format!("ack {done}"));
    assert_has(solo.ok("resolve --restored"), "make ready 1 received message");
    assert_eq!(row(&solo, &ready)["state"], "held");
    solo.ok("resolve --restored --apply");
    eventually("the wake", || solo.json(&format!("show {ready}"))["wake_delivery"]["state"] == "delivered");
    assert_eq!((drain(), solo.lines("../woken").len()), (json!(1), 2));
    assert_eq!((solo.finding("store_restored"), &row(&solo, &claimed)["state"]), (None, &json!("held")));
}

#[test]
fn what_was_queued_is_neither_sent_again_nor_said_not_to_have_arrived() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    laptop.configure(&json!({"agents": {"lead": {"wake_adapter": script("echo >>woken")}}}));
    let asked = laptop.id("request send server asked --notify --as lead");
    let [sent, cancelled, retried] =
        ["sent", "cancelled", "retried"].map(|text| laptop.id(&format!("send server {text}")));
    laptop.ok(&format!("outbox cancel {retried}"));
    let restore = back_up(&laptop);
    laptop.ok(&format!("outbox cancel {cancelled}"));
    server.serve();
    laptop.serve();
    laptop.ok(&format!("outbox retry {retried}"));
    eventually("the mail", || server.texts().len() == 3);
    server.ok(&format!("reply {asked} 42"));
    eventually("the wake", || laptop.lines("woken").len() == 1);
    eventually("the push", || server.rows("outbox --state queued").is_empty());

    restore();
    let standing = |row: &Value| json!([row["state"], row["maybe_delivered"]]);
    let held = json!(["held", true]);
    let outbox: Vec<_> = laptop.rows("outbox").iter().map(standing).collect();
    assert_eq!(outbox, [held.clone(), held.clone(), held, json!(["cancelled", true])]);
    assert_holds(&view(&laptop, &asked), &json!({"submission": "unknown", "never_ran": false}));
    laptop.serve();
    assert_eq!(requests::reaches(&laptop, &asked, "completed")["response"]["text"], "42");
    assert_eq!(laptop.rows("inbox")[0]["reason"], "restored", "the notice had been given before");
    assert_eq!(laptop.json("send server fresh")["state"], "delivered");

    laptop.ok(&format!("outbox cancel {cancelled}"));
    laptop.ok("resolve --restored --apply");
    eventually("the repeat", || laptop.json(&format!("why {sent}"))["state"] == "delivered");
    assert_eq!(server.texts(), ["asked", "sent", "retried", "fresh"]);
}

#[test]
fn no_seq_and_no_cursor_is_used_twice_however_often_a_backup_is_restored() {
    let world = World::new();
    let [laptop, server] = ["laptop", "server"].map(|name| world.daemon(name, &json!({})));
    let id = laptop.id("request send server job");
    requests::reaches(&laptop, &id, "received");
    let restore = back_up(&server);
    let mut cursor = server.rows("inbox")[0]["cursor"].clone();
    for round in ["first", "second", "third"] {
        server.ok(&format!("request respond {id} {round} --state running"));
        eventually("the progress", || view(&laptop, &id)["response"]["text"] == round);
        server.ok(&format!("send localhost {round}"));
        let seen = next(&mut server.spawn(&format!("watch --after {cursor}")));
        assert_eq!(seen["text_preview"], round);
        cursor = seen["cursor"].clone();
        restore();
        server.serve();
    }
    server.ok(&format!("reply {id} 42"));
    assert_eq!(laptop.ok(&format!("request wait {id}")), "42\n");
}

#[test]
fn mail_that_comes_again_after_a_restore_is_held_and_other_mail_is_not() {
    let world = World::new();
    let (laptop, other) = (world.node("laptop", |_| {}), world.node("other", |_| {}));
    let server = world.daemon("server", &json!({}));
    let restore = back_up(&server);
    world.net.set_link("laptop", "server", Link::LosesReplies);
    let again = laptop.id("send server again");
    assert_eq!(server.texts(), ["again"]);
    restore();
    let waited = other.id("send server waited");
    let old_peers = other.envelope(&server, &json!({}));
    let sent = Time::now().whole_seconds();
    eventually("the next second", || Time::now().whole_seconds() > sent);

    world.net.set_link("laptop", "server", Link::Open);
    server.serve();
    laptop.ok("outbox flush");
    other.ok("outbox flush");
    other.connect(&server).post("/msg", &old_peers);
    let fresh = other.post(&server, &json!({})).json()["id"].clone();
    let ids = [&again, &waited, old_peers["id"].as_str().unwrap(), fresh.as_str().unwrap()];
    assert_eq!(ids.map(|id| row(&server, id)["state"].clone()), ["held", "ready", "held", "ready"]);
    server.ok("resolve --restored --apply");
    reaches(&server, &again, "ready");
}

#[test]
fn an_event_that_was_new_is_not_routed_again_by_itself() {
    let hub = Hub::start(&World::new(), |_| {});
    let id = hub.event("gh", "issues", &issue("octocat", "once"))["id"].as_str().unwrap().to_owned();
    hub.kill();
    hub.store().execute_batch("UPDATE events SET state = 'new', routing = '{}'").unwrap();
    back_up(&hub)();
    crate::waking::write_secret(&hub, "secret", crate::crew::SECRET);
    hub.serve();
    assert_has(hub.ok(&format!("events show {id}")), "quarantined: the store was restored");
    hub.ok("resolve --restored --apply");
    assert_eq!(mail(&hub, 2, "title"), ["once", "once"]);
}

#[test]
fn a_backup_unpacked_over_a_crashed_home_is_not_mixed_with_it() {
    let solo = World::new().daemon("solo", &json!({}));
    solo.ok("send localhost before");
    solo.ok("backup solo.tar");
    for _ in 0..20 {
        drop(solo.ok("send localhost after"));
    }
    solo.kill();
    let mut tar = std::process::Command::new("tar");
    assert!(
        tar.arg("-xf").arg(solo.world.path("solo.tar")).current_dir(&solo.home).status().unwrap().success()
    );
    assert_eq!(solo.texts(), ["before"]);
    assert_eq!((solo.finding("store_damaged"), solo.finding("store_restored").is_some()), (None, true));
}
