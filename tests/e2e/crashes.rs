//! `kill -9` at random moments.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tailpost_testkit::{World, eventually};

const SENDERS: usize = 4;

/// `TAILPOST_SENDS` sets the size; `.ci/run` uses 10,000.
#[test]
fn every_send_arrives_once_and_in_order_while_both_daemons_are_killed() {
    let sends: usize = std::env::var("TAILPOST_SENDS").map_or(400, |count| count.parse().unwrap());
    let world = World::new();
    let machines = ["laptop", "server"].map(|name| world.daemon(name, &json!({})));
    let [laptop, server] = &machines;
    let done = AtomicBool::new(false);

    let (printed, kills) = std::thread::scope(|scope| {
        let killer = scope.spawn(|| {
            let mut random = StdRng::seed_from_u64(7766);
            let mut kills = 0;
            while !done.load(Ordering::SeqCst) {
                let victim = &machines[kills % 2];
                std::thread::sleep(Duration::from_millis(random.random_range(0..300)));
                victim.kill();
                std::thread::sleep(Duration::from_millis(random.random_range(0..40)));
                victim.launch(&mut victim.command("serve"));
                kills += 1;
            }
            kills
        });
        let send_all = |sender| {
            move || {
                (0..sends / SENDERS)
                    .map(|n| laptop.id(&format!("send server {sender}-{n}")))
                    .collect::<Vec<_>>()
            }
        };
        let senders: Vec<_> = (0..SENDERS).map(|sender| scope.spawn(send_all(sender))).collect();
        let printed: Vec<_> = senders.into_iter().map(|sender| sender.join()).collect();
        done.store(true, Ordering::SeqCst);
        (printed, killer.join().unwrap())
    });

    assert!(kills >= 2, "only {kills} kills");
    eventually("an empty outbox", || laptop.rows("outbox --state queued").is_empty());
    let ids =
        |rows: Vec<Value>| rows.iter().map(|row| row["id"].as_str().unwrap().to_owned()).collect::<Vec<_>>();
    let arrived = ids(server.rows("inbox"));
    assert_eq!(arrived.len(), sends);
    assert!(
        arrived == ids(laptop.rows("outbox --state delivered")),
        "what arrived is not what was delivered"
    );
    for own in printed {
        let mut rest = arrived.iter();
        assert!(
            own.unwrap().iter().all(|id| rest.any(|other| other == id)),
            "a sender's messages are missing or out of order"
        );
    }
}
