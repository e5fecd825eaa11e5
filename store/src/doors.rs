//! A property of all the doors together: accepted implies readable, and the accounts stay right.

#[path = "../../tests/fuzz/targets/doors/trial.rs"]
mod trial;

use std::cell::{Cell, RefCell};

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::home::Bell;
use crate::{Home, Store, Tx};

fn free_json() -> impl Strategy<Value = String> {
    let leaf = select(vec![
        "0",
        "null",
        "-0.0",
        "1e999",
        "18446744073709551616",
        r#""0""#,
        r#""\u0000""#,
        r#""\ud83d""#,
        "[]",
    ]);
    let key = || {
        prop_oneof![
            12 => select(vec!["a", "", "key", "payload", "id", "state", r"\u0000"]),
            1 => select(vec!["$serde_json::private::RawValue", r"\u0024serde_json::private::RawValue", "$serde_json::private::Number"]),
        ]
    };
    let tree = leaf.prop_map(String::from).prop_recursive(3, 12, 3, move |inner| {
        proptest::collection::vec((key(), inner), 0..3).prop_map(|entries| {
            let entries: Vec<_> = entries.iter().map(|(key, value)| format!("\"{key}\":{value}")).collect();
            format!("{{{}}}", entries.join(",\n"))
        })
    });
    let depth = prop_oneof![3 => 0..2usize, 2 => 90..130usize];
    (tree, depth).prop_map(|(tree, depth)| format!("{}{tree}{}", "[".repeat(depth), "]".repeat(depth)))
}

fn envelope() -> impl Strategy<Value = String> {
    let role = select(vec![
        r#""from":"a.ts.netDOTS","to":"bDOTS","wake":"now""#,
        r#""from":"a.ts.netDOTS","to":"b","wake":"none","agent":"NAME""#,
        r#""from":"a.ts.netDOTS","to":"b","kind":"request","from_agent":"NAME","request":{"timeout_seconds":604800,"reply_port":1}"#,
        r#""from":"a.ts.net","to":"node:6e42DOTS","kind":"request","agent":"NAME","request":{"timeout_seconds":1,"reply_port":1}"#,
        r#""from":"node:6e41","to":"b","kind":"request","request":{"timeout_seconds":9,"reply_port":1,"transport":"pull"}"#,
        r#""from":"node:6e41","to":"node:6e42DOTS","wake":"none","kind":"request-result","reply_to":"the-request","response":{"state":"failed","seq":9223372036854775807}"#,
        r#""from":"node:6e41","to":"node:6e42","wake":"none","kind":"request-receipt","reply_to":"the-request","response":{"state":"running","seq":1}"#,
    ]);
    let time = select(vec![
        "2027-01-02T15:21:36Z",
        "0000-01-01T00:00:00Z",
        "9999-12-30T22:00:00Z",
        "2016-12-31T23:59:60Z",
    ]);
    let id = select(vec!["abcdefgh", "the-request"]);
    let dots = prop_oneof![4 => Just(0), 1 => 240..260usize, 1 => 3600..3950usize];
    let name = select(vec!["a".to_owned(), "e\u{301}".into(), "\u{1f980}".repeat(64), r#"\""#.repeat(64)]);
    let ext = proptest::option::of((select(vec!["origin", "payload", "other"]), free_json()));
    (role, time, id, dots, name, ext).prop_map(|(role, time, id, dots, name, ext)| {
        let role = role.replace("DOTS", &".".repeat(dots)).replace("NAME", &name);
        let ext = ext.map_or_default(|(key, json)| format!(r#","ext":{{"{key}":{json}}}"#));
        format!(r#"{{"v":1,"id":"{id}","ts":"{time}",{role}{ext}}}"#)
    })
}

fn input() -> impl Strategy<Value = Vec<u8>> {
    let event = (free_json(), select(vec!["payload", "more"]))
        .prop_map(|(json, key)| format!(r#"{{"key":"k","{key}":{json}}}"#));
    let text = prop_oneof![4 => envelope(), 1 => event, 1 => free_json()];
    (text, proptest::option::weighted(0.15, any::<(proptest::sample::Index, u8)>())).prop_map(
        |(text, change)| {
            let mut bytes = text.into_bytes();
            if let Some((place, byte)) = change {
                *place.get_mut(&mut bytes) = byte;
            }
            bytes
        },
    )
}

fn check_accounts(tx: &mut Tx<'_>) {
    let totals = |tx: &Tx<'_>| {
        let sql =
            "SELECT json_array(sender, waiting, files, kept) FROM accounts WHERE waiting OR files OR kept";
        tx.all(sql, [], |row| row.get::<String>(0)).unwrap()
    };
    let running = totals(tx);
    tx.recount_accounts().unwrap();
    assert_eq!(running, totals(tx));
}

#[test]
fn whatever_is_accepted_can_be_read_and_advanced() {
    let folder = tempfile::tempdir().unwrap();
    let store =
        RefCell::new(Store::open(&Home::open(Some(folder.path()), true).unwrap(), Bell::Command).unwrap());
    let config = ProptestConfig {
        cases: 600,
        rng_seed: RngSeed::Fixed(7766),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let accepted = Cell::new(0);
    let ran = TestRunner::new(config).run(&input(), |bytes| {
        accepted.set(
            accepted.get() + usize::from(trial::run(&mut store.borrow_mut(), &bytes, check_accounts) > 0),
        );
        Ok(())
    });
    ran.unwrap();
    assert!((200..590).contains(&accepted.get()), "{} were accepted, which proves little", accepted.get());
}
