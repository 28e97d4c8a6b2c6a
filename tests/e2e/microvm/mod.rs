//! What only a MicroVM promises.

mod confinement;
mod hibernation;
mod main_paths;
mod memory;
mod moving;
mod starting;
mod trial;

use berm_harness::{Setup, microvm_driver};

fn setup() -> Setup {
    Setup::new(&microvm_driver())
}
