//! What happens when one transaction acts on what an earlier one saw.

use std::time::Duration;

use tailpost_config::{Config, NodeId, Time};
use tailpost_protocol::outbox::{Delivery, Route, Target};
use tailpost_protocol::{Envelope, Result};

use super::Entry;
use crate::home::Bell;
use crate::prune::Shelf;
use crate::{Home, Store, Tx};

const NOW: Time = Time::from_millis(1_798_903_296_000);

fn post(tx: &mut Tx<'_>) -> Result<Entry> {
    let route = Route { target: Target::Node(NodeId("nA".into())), port: 7766 };
    tx.post(&Config::default(), &route, Envelope::new(NOW).into(), NOW)
}

fn with_entry(test: impl FnOnce(&mut Tx<'_>, Entry) -> Result<()>) {
    let folder = tempfile::tempdir().unwrap();
    let mut store = Store::open(&Home::open(Some(folder.path()), true).unwrap(), Bell::Command).unwrap();
    store.write(|tx| post(tx).and_then(|entry| test(tx, entry))).unwrap();
}

#[test]
fn what_is_queued_again_after_prune_chose_it_stays() {
    with_entry(|tx, entry| {
        let later = NOW + Duration::from_secs(1);
        tx.cancel(&entry, NOW)?;
        let chosen = tx.prunable(Shelf::Sent, 0, later, later)?.remove(0);
        tx.retry(&Config::default(), &tx.find_entry(entry.id().as_str())?, later)?;
        assert_eq!(tx.prune(&chosen, later, later)?, None);
        assert_eq!(tx.find_entry(entry.id().as_str())?.state, Delivery::Queued);
        Ok(())
    });
}

#[test]
fn what_is_cancelled_just_after_its_uploads_is_not_released() {
    with_entry(|tx, entry| {
        let other = post(tx)?;
        tx.cancel(&entry, NOW)?;
        assert!(!tx.release_parcel(entry.id(), NOW)? && tx.release_parcel(other.id(), NOW)?);
        assert!(tx.find_entry(entry.id().as_str())?.never_arrived());
        Ok(())
    });
}

#[test]
fn a_peer_that_keeps_changing_its_excuse_fills_no_timeline() {
    with_entry(|tx, entry| {
        (0..50).try_for_each(|n| tx.unreached(entry.line.id, &n.to_string(), NOW))?;
        let excuses: Vec<_> = tx.history(entry.id())?.into_iter().map(|moment| moment.detail).collect();
        assert_eq!(excuses, (30..50).map(|n| n.to_string()).collect::<Vec<_>>());
        Ok(())
    });
}
