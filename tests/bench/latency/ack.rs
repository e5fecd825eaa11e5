//! `ack` from the command line, while the daemon writes as fast as it can.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::accepts::{SENDERS, Tailpost};
use crate::load::drive_for;
use crate::report::Goal::AtMost;
use crate::report::{compare, percentile, timed};
use crate::size::sized;
use crate::store::count;

/// The load comes in spells of this length, until there have been enough acks.
const SPELL: Duration = Duration::from_secs(1);
const MOST_SPELLS: usize = 4;

pub fn run() {
    let (pair, wanted) = (Tailpost::start(&json!({}), &json!({})), sized(200, 5));
    pair.post(&mut pair.sender.connect(&pair.receiver), 3 * wanted);
    let rows = pair.receiver.rows(&format!("inbox --limit {}", 3 * wanted));
    let mut acks = rows.iter().map(|row| timed(|| pair.receiver.ok(&format!("ack {}", row["id"]))));

    let idle = percentile(&mut acks.by_ref().take(wanted).collect::<Vec<_>>(), 99);
    let mut acked = wanted;
    for (path, senders, batch) in [("/msg", SENDERS, 1), ("/v1/batch", 4, 1000)] {
        let mut times = Vec::new();
        for _ in 0..MOST_SPELLS {
            if times.len() == wanted {
                break;
            }
            std::thread::scope(|scope| {
                let ends = Instant::now() + SPELL;
                scope.spawn(|| drive_for(SPELL, &pair, senders, batch));
                // The load needs a moment to connect.
                std::thread::sleep(SPELL / 10);
                while times.len() < wanted && Instant::now() < ends {
                    times.extend(acks.next());
                }
            });
        }
        acked += times.len();
        let what = format!("ack under {path}, p99 of {}, ms", times.len());
        compare(&what, percentile(&mut times, 99), ("idle", idle), AtMost(50.0));
    }
    assert_eq!(count(&pair.receiver, "messages WHERE acked_at IS NOT NULL"), acked);
}
