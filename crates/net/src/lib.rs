//! Networking code that the API and the worker share.

pub mod address_guard;
pub mod domains;
pub mod egress_settings;
pub mod forwarding;
pub mod guarded_http;
pub mod guarded_post;
pub mod interrupt;
mod keepalive;
pub mod rpc;

pub use self::keepalive::keep_alive;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
