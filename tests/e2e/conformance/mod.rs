//! What every driver must do.

mod commands;
mod diffs;
mod e2b;
mod faults;
mod files;
mod isolation;
mod linux;
mod network;
mod pausing;
mod processes;
mod saving;

use berm_harness::{Setup, driver};

fn setup() -> Setup {
    Setup::new(&driver())
}
