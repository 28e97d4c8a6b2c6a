//! Apps.

mod archives;
mod git;
mod reading;
mod resource;
mod searching;
mod secrets;
mod writing;

use berm_harness::{App, Cluster, Setup};

fn start() -> (Cluster, App) {
    let berm = Setup::containers().start();
    let app = berm.app();
    (berm, app)
}
