//! Environments.

mod connections;
pub mod diffs;
mod forks;
mod model;
mod output;
mod patches;
mod processes;
mod repositories;
mod resource;
mod rollbacks;
mod runs;
mod services;
mod settings;
mod usage;

use berm_harness::{Cluster, Environment, Setup};

fn start() -> (Cluster, Environment) {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    (berm, environment)
}
