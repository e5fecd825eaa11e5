//! Real daemons under faults that need Linux's help. `tests/faults/run` sets the stage.
#![cfg(target_os = "linux")]

// The other tests use the parts of this that these do not.
#[expect(dead_code)]
#[path = "../support/mod.rs"]
mod support;

mod campaign;
mod clocks;
mod crowd;
mod disks;
mod syncs;
