//! Duties that decide which worker holds which sandbox.

pub mod draining;
pub mod eviction;
pub mod placing;
pub mod preemption;
mod waiting;
