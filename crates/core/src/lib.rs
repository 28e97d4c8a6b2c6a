//! The SQL and the rules that the API, the worker and the scheduler share. It has five layers, and each
//! imports only from those below it in this list:
//!
//! - [`workflows`]: what each kind of job does to the rows of the other layers.
//! - [`environments`] and [`apps`], which are the two products, [`builds`] and [`batches`]. None imports another.
//! - [`accounts`]: tokens, Projects and usage.
//! - [`engine`]: sandboxes, jobs, placement and checkpoints. It knows nothing of Apps, Runs or deployments.
//! - [`db`]: connections, migrations, paging and the master key.
//!
//! A function that takes a [`engine::sandboxes::Sandbox`] and a connection expects a transaction in which
//! that sandbox's row is locked.
//!
//! Every statement names the columns that it returns. Postgres fixes a statement's shape when it is prepared,
//! so one that returned `*` would fail in every running process once a migration had added a column.

pub mod accounts;
pub mod apps;
pub mod batches;
pub mod builds;
pub mod db;
pub mod engine;
pub mod environments;
pub mod workflows;

/// Makes Cargo compile the queries again when `ops/sqlx` asks for their data.
const _: Option<&str> = option_env!("SQLX_OFFLINE_DIR");

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
