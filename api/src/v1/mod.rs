//! The `/v1` routes: Environments, batches, jobs, accounts, images, builds and workers. Each resource has a file.

pub mod account_events;
pub mod audit;
pub mod batches;
pub mod build_contexts;
pub mod builds;
pub mod checkpoints;
pub mod connections;
pub mod diffs;
pub mod environment_settings;
pub mod environments;
pub mod files;
pub mod forks;
pub mod images;
pub mod jobs;
pub mod ports;
pub mod process_io;
pub mod processes;
pub mod projects;
pub mod run_output;
pub mod runs;
pub mod sessions;
pub mod terminal;
pub mod tokens;
pub mod usage;
pub mod webhooks;
pub mod workers;
