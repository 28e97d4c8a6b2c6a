//! What the API, the worker and the scheduler share: ids, lifecycle rules, job types, SQL and the
//! checkpoint format.
//!
//! A function that takes a [`sandboxes::Sandbox`] and a connection expects a transaction in which
//! that sandbox's row is locked.

#[macro_use]
mod names;

pub mod accounts;
pub mod apps;
pub mod checkpoints;
pub mod commands;
pub mod commits;
pub mod db;
pub mod environments;
pub mod events;
pub mod failure;
pub mod forks;
pub mod id;
pub mod images;
pub mod jobs;
pub mod keys;
pub mod manifest;
pub mod page;
pub mod placement;
pub mod recovery;
pub mod runs;
pub mod sandboxes;
pub mod store;
pub mod workers;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
