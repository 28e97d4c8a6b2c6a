//! Reads Dockerfiles and E2B's templates, and tells what each of their steps does. This crate does no I/O.
//!
//! Both become a [`recipe::Recipe`]. The builder, which is in the API, applies each step to a
//! [`effects::ImageState`], and carries out the [`effects::Effect`]s that the step returns.

pub mod dockerfile;
pub mod dockerignore;
pub mod effects;
mod expansion;
pub mod recipe;
pub mod template;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
