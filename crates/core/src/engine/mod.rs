//! The engine: sandboxes, their jobs, placement and checkpoints.

pub mod checkpoints;
pub mod events;
pub mod garbage;
pub mod idempotency;
pub mod images;
pub mod jobs;
pub mod placement;
pub mod queue_stats;
pub mod sandboxes;
pub mod verification;
pub mod workers;
