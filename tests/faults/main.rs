//! Real daemons under faults that need Linux's help. `tests/faults/run` sets the stage.
#![cfg(target_os = "linux")]

mod campaign;
mod clocks;
mod crowd;
mod disks;
mod syncs;
