//! The engine: sandboxes, their jobs, placement and checkpoints. It treats Apps, deployments and Environments
//! as sandboxes that differ only in their [`sandboxes::Profile`].

pub mod account_events;
pub mod allowance;
pub mod capacity;
pub mod checkpoints;
pub mod due;
pub mod events;
pub mod executions;
pub mod garbage;
pub mod idempotency;
pub mod images;
pub mod jobs;
pub mod layers;
pub mod memory;
pub mod placement;
pub mod queue_stats;
pub mod repacking;
pub mod retention;
pub mod sandboxes;
pub mod scope;
pub mod sealing;
pub mod usage_samples;
pub mod verification;
pub mod workers;
