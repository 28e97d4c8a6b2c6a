//! The API's requests and replies, shared by the API, the client and the tests. This crate does no I/O.
//!
//! Doc comments on the types and their fields become the descriptions in the OpenAPI document.

#[macro_use]
mod macros;

pub mod accounts;
pub mod apps;
pub mod audit;
pub mod batches;
pub mod builds;
pub mod checkpoints;
pub mod connections;
pub mod e2b;
pub mod envelopes;
pub mod environments;
pub mod events;
pub mod failure;
pub mod files;
pub mod id;
pub mod images;
pub mod jobs;
pub mod ports;
pub mod processes;
pub mod runs;
pub mod sandboxes;
pub mod terminal;
pub mod webhooks;
pub mod workers;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
