//! Commands and start-up, on a store that is very full and on one that is not.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::accepts::Tailpost;
use crate::load::Server;
use crate::report::Goal::AtMost;
use crate::report::{compare, in_turn, millis, timed_with};
use crate::requests::tracked;
use crate::size::{samples, sized};
use crate::store::count;

const SMALL: usize = 1000;

/// Whether a command's JSON shows that it did its work. It is given the id that `ID` stood for.
type Check = fn(&Value, &str) -> bool;

/// `ID` is a message from the middle of the store.
const COMMANDS: &[(&str, Check)] = &[
    ("inbox --limit 100", is_full_page),
    ("inbox --pending --limit 100", is_full_page),
    ("outbox --limit 100", is_full_page),
    ("request list --limit 100", is_full_page),
    ("show ID", names_it),
    ("why ID", names_it),
    ("claim --agent a", |claim, _| claim["token"].is_string()),
];

fn is_full_page(rows: &Value, _: &str) -> bool {
    rows.as_array().is_some_and(|rows| rows.len() == 100)
}

fn names_it(output: &Value, id: &str) -> bool {
    output.to_string().contains(id)
}

struct Filled {
    pair: Tailpost,
    middle: String,
}

impl Filled {
    /// A tenth of the messages are tracked requests, whose receipts fill the outbox.
    fn with(messages: usize) -> Self {
        let plain = json!({"agent": "a"});
        let mut pair = Tailpost::start(&json!({"agents": {"a": {}}}), &plain);
        let (mut wire, batch) = (pair.sender.connect(&pair.receiver), (messages / 10).min(1000));
        let mut middle = String::new();
        for n in 0..messages / batch {
            pair.shape(&if n % 10 == 9 { tracked() } else { plain.clone() });
            pair.post(&mut wire, batch);
            if n == messages / batch / 2 {
                middle = pair.receiver.rows("inbox --limit 1")[0]["id"].as_str().unwrap().into();
            }
        }
        assert_eq!([pair.stored(), count(&pair.receiver, "requests")], [messages, messages / 10]);
        Self { pair, middle }
    }

    fn command_millis(&self, command: &str, check: Check) -> f64 {
        let line = format!("--json {}", command.replace("ID", &self.middle));
        let (time, output) = timed_with(|| self.pair.receiver.ok(&line));
        assert!(check(&serde_json::from_str(&output).unwrap(), &self.middle), "{line}: {output}");
        time
    }

    /// From starting the daemon until it has stored a message.
    fn start_up_millis(&self) -> f64 {
        let Tailpost { sender, receiver, .. } = &self.pair;
        receiver.with_daemon(|daemon| {
            daemon.signal("TERM");
            assert_eq!(daemon.exit_code(), Some(0));
        });
        let started = Instant::now();
        receiver.launch(&mut receiver.command("serve"));
        while TcpStream::connect(("127.0.0.1", receiver.port())).is_err() {
            assert!(started.elapsed() < Duration::from_mins(1), "the daemon did not start");
            std::thread::sleep(Duration::from_micros(200));
        }
        assert_eq!(sender.post(receiver, &json!({})).status, 202);
        millis(started.elapsed())
    }
}

pub fn run() {
    let messages = sized(1_000_000, 10_000);
    let (large, small) = (Filled::with(messages), Filled::with(SMALL));
    let both = |what: &str, rounds, time: &dyn Fn(&Filled) -> f64| {
        let [ours, base] = in_turn(rounds, [&mut || time(&large), &mut || time(&small)]);
        compare(&format!("{what} at {messages}, ms"), ours, (&format!("at {SMALL}"), base), AtMost(2.0));
    };
    for (command, check) in COMMANDS {
        both(command, samples(), &|store| store.command_millis(command, *check));
    }
    both("start-up", sized(7, 1), &Filled::start_up_millis);
}
