//! Submitting a job, waiting for it and showing its outcome.

pub mod admission;
pub mod answers;
pub mod render;
pub mod waiting;
