//! Exponential backoff for requests that poll.

use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Yields pauses that start at 4 ms and grow by half each time, up to 250 ms.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub fn next(&mut self) -> Duration {
        self.0 = (self.0 * 3 / 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.0
    }
}
