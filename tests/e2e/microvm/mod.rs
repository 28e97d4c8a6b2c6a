//! What only a MicroVM promises.

mod confinement;
mod hibernation;
mod starting;

use berm_harness::{Setup, microvm_driver};

fn setup() -> Setup {
    Setup::new(&microvm_driver())
}
