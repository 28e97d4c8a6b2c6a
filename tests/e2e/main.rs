//! End-to-end tests. Each has its own Postgres, API, scheduler and workers.
//!
//! `conformance` runs on the driver in `BERM_TEST_DRIVER`, and `microvm` on the same or on QEMU.
//! The others run on containers.

#![allow(clippy::unwrap_used)]

mod accounts;
mod agents;
mod apps;
mod batches;
mod builds;
mod chaos;
mod cli;
mod conformance;
mod console;
mod contract;
mod counter;
mod dev;
mod e2b;
mod environments;
mod fleet;
mod hosts;
mod image_jobs;
mod images;
mod installing;
mod jobs;
mod keys;
mod layers;
mod lifecycle;
mod mcp;
mod microvm;
mod network;
mod operating;
mod recovery;
mod revocation;
mod schemathesis;
mod scopes;
mod upgrades;
