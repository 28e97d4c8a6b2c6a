//! Submitting a job, waiting for it and rendering its outcome.

pub mod admission;
pub mod render;
pub mod respond;
pub mod waiting;
