//! Duties that delete what is no longer needed.

pub mod deployments;
pub mod garbage;
pub mod leftovers;
