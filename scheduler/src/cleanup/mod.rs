//! Duties that delete what is no longer needed.

pub mod deliveries;
pub mod deployments;
pub mod garbage;
pub mod history;
pub mod leftovers;
