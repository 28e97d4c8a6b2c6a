//! Duties that move sandboxes and jobs along: idle timeouts, deadlines and recovery.

pub mod database_health;
pub mod deadlines;
pub mod deployments;
pub mod environments;
pub mod idle;
pub mod recovery;
