//! What the API, the worker and the scheduler share: ids, lifecycle rules, job types, SQL and the
//! checkpoint format.
//!
//! A function that takes a [`sandboxes::Sandbox`] and a connection expects a transaction in which
//! that sandbox's row is locked.
//!
//! A statement names the columns that it returns. One that returned `*` would fail in every running
//! process once a migration had added a column, because Postgres fixes its shape when it is prepared.

#[macro_use]
mod names;

/// The condition that the sandbox `s` is in the [`accounts::Scope`] whose two parts are bound at
/// these positions.
macro_rules! in_scope {
    ($account:literal, $within:literal) => {
        concat!(
            " s.account_id = $",
            $account,
            " AND ($",
            $within,
            "::text IS NULL OR $",
            $within,
            " IN (s.owner_id, s.project_id, s.app_id)) "
        )
    };
}

/// Begins a statement by noting activity of the sandbox `$1`.
macro_rules! touch {
    () => {
        "WITH touched AS (UPDATE sandboxes SET active_at = now() WHERE id = $1 AND active_at < now() - interval '200 ms') "
    };
}

pub mod accounts;
pub mod apps;
pub mod db;
pub mod engine;
pub mod environments;
pub mod failure;
pub mod id;
pub mod manifest;
pub mod network;
pub mod rpc;
pub mod store;
pub mod workflows;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
