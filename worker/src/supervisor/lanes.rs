//! A running sandbox takes its jobs in two loops, one for each lane. This is how the loops signal each
//! other.

use tokio::sync::{Mutex, Notify};

#[derive(Default)]
pub struct Lanes {
    /// Tells the ordinary loop that its next job may be due.
    pub ordinary: Notify,
    /// Tells the immediate loop that its next job may be due.
    pub immediate: Notify,
    /// Held while an immediate job runs.
    pub immediate_job: Mutex<()>,
    /// Held while the sandbox has no job, and the ordinary loop waits for a wake-up.
    pub idle: Mutex<()>,
}

impl Lanes {
    pub fn are_idle(&self) -> bool {
        self.idle.try_lock().is_err()
    }
}
