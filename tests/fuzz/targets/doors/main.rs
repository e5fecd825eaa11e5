//! Whatever any door accepts can be listed, shown, claimed, timed out and pruned.
#![no_main]

mod trial;

use std::cell::RefCell;

use tailpost_store::home::Bell;
use tailpost_store::{Home, Store};

thread_local! {
    /// Nothing is ever committed to it, so every run can use the same one.
    static STORE: RefCell<Store> = {
        let folder = std::env::temp_dir().join("tailpost-fuzz-doors");
        RefCell::new(Store::open(&Home::open(Some(&folder), true).unwrap(), Bell::Command).unwrap())
    };
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    STORE.with_borrow_mut(|store| trial::run(store, bytes, |_| {}));
});
