//! Pauses between the tries of a request that polls.

use std::time::Duration;

const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// The pauses between tries: from 4 ms, ever longer.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub fn next(&mut self) -> Duration {
        self.0 = (self.0 * 3 / 2).clamp(Duration::from_millis(4), LONGEST_PAUSE);
        self.0
    }
}
