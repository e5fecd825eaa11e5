//! The change feed, while other processes make the changes.

use serde_json::json;
use tailpost::{Api, Feed, FeedCursor, MailFolder, Period, Since, State};
use tailpost_testkit::{Machine, World, eventually};

use crate::{agent, operator};

struct Viewer {
    world: World,
    api: Api,
    cursor: Option<FeedCursor>,
}

impl Viewer {
    fn new(machine: &Machine, api: Api) -> Self {
        let mut viewer = Self { world: machine.world.clone(), api, cursor: None };
        assert!(!viewer.feed(None).missed);
        viewer
    }

    fn feed(&mut self, wait: Option<Period>) -> Feed {
        let feed =
            self.world.runtime.block_on(self.api.changes(Since { cursor: self.cursor, wait })).unwrap();
        self.cursor = Some(feed.next.to_string().parse().unwrap());
        feed
    }

    /// The ids that have changed in the inbox, and in the outbox.
    fn look(&mut self) -> [Vec<String>; 2] {
        let feed = self.feed(None);
        assert!(!feed.missed);
        [MailFolder::Inbox, MailFolder::Outbox].map(|folder| {
            feed.changed.iter().filter(|mail| mail.folder == folder).map(|mail| mail.id.to_string()).collect()
        })
    }
}

fn machine(world: &World) -> Machine {
    let machine = world.node("laptop", |_| {});
    machine.configure(&json!({"agents": {"a": {}, "b": {}, "c": {}}}));
    machine
}

#[test]
fn each_step_of_a_request_is_told_once_and_only_to_those_whom_it_concerns() {
    let machine = machine(&World::new());
    let mut owner = Viewer::new(&machine, operator(&machine));
    let [mut asker, mut worker, mut other] =
        ["a", "b", "c"].map(|name| Viewer::new(&machine, agent(&machine, name)));
    let none = Vec::<String>::new;

    let id = machine.id("request send @b job --as a");
    assert_eq!(asker.look()[1], [id.as_str()]);
    assert_eq!(worker.look(), [vec![id.clone()], none()]);
    assert!(owner.look().iter().all(|ids| ids.contains(&id)));
    assert_eq!(owner.look(), [none(), none()]);

    machine.ok(&format!("request respond {id} --state running 'on it'"));
    assert_eq!(asker.look()[1], [id.as_str()]);
    assert_eq!(worker.look()[0], [id.as_str()]);

    machine.ok(&format!("claim {id}"));
    assert_eq!(worker.look()[0], [id.as_str()]);
    assert_eq!(other.look(), [none(), none()]);
}

#[test]
fn a_wait_ends_with_a_change_that_only_time_brings() {
    let machine = machine(&World::new());
    let id = machine.id("send @a job");
    let mut viewer = Viewer::new(&machine, agent(&machine, "a"));
    machine.ok(&format!("claim {id} --lease 1s"));
    loop {
        assert_eq!(viewer.feed(Some(Period::seconds(60))).changed[0].id.as_str(), id);
        if machine.world.runtime.block_on(viewer.api.read(&id)).unwrap().state != State::Claimed {
            break;
        }
    }
}

#[test]
fn a_cursor_that_is_too_old_or_from_before_a_restore_says_so() {
    let machine = machine(&World::new());
    let id = machine.id("send @a job");
    let mut viewer = Viewer::new(&machine, operator(&machine));
    machine
        .store()
        .execute(
            "WITH RECURSIVE many (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM many WHERE n < 10000)
             INSERT INTO changes (folder, id) SELECT 'inbox', ?1 FROM many",
            [&id],
        )
        .unwrap();
    let kept: u32 = machine.store().query_row("SELECT count(*) FROM changes", [], |row| row.get(0)).unwrap();
    assert!(kept < 5000);
    assert!(viewer.feed(None).missed);
    assert!(!viewer.feed(None).missed);

    machine.ok("backup saved.tar");
    let cursor = viewer.cursor;
    drop(viewer);
    machine.restore(&machine.world.path("saved.tar"));
    let mut viewer = Viewer { world: machine.world.clone(), api: operator(&machine), cursor };
    assert!(viewer.feed(None).missed);
}

#[test]
fn pruned_mail_is_told_to_both_sides() {
    let machine = machine(&World::new());
    let sent = ["send @b job --as a", "send @b job --as a --request-key kept"].map(|line| machine.id(line));
    machine.ok(&format!("ack {}", sent.join(" ")));
    let [mut sender, mut receiver] = ["a", "b"].map(|name| Viewer::new(&machine, agent(&machine, name)));
    eventually("the mail to be old", || machine.json("prune --older-than 1s")["received"] == 2);
    machine.ok("prune --older-than 1s --apply");
    assert_eq!(sender.look()[1], sent);
    assert_eq!(receiver.look()[0], sent);
}
