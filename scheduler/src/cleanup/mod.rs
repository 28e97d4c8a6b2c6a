//! Duties that delete what is no longer needed.

pub mod garbage;
pub mod leftovers;
pub mod retired_sandboxes;
