//! Submitting a job, waiting for it and showing its outcome.

pub mod admission;
pub mod waiting;
