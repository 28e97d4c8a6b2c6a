//! An Environment with a background process that counts, in its memory and into a file.

use berm_harness::{Client, Environment, wait_until};
use serde_json::json;

pub struct Counter {
    pub environment: Environment,
}

impl Counter {
    pub fn start(berm: &Client) -> Self {
        let environment =
            berm.environment_with(json!({ "name": "counter", "resources": { "memoryMiB": 512 } }));
        environment.sh(
            "while :; do echo $((++n)) >>count; sleep 0.2; done & until [ -s count ]; do sleep 0.1; done",
        );
        Self { environment }
    }

    /// Requires that the count goes on, and has never started again or skipped.
    #[track_caller]
    pub fn require_counting(&self) {
        // Waits for the file to grow, then prints each line whose value is not its line number.
        let script = "was=$(wc -l <count); timeout 60 sh -c \"until [ \\$(wc -l <count) -gt $was ]; do sleep 0.1; done\" \
            && awk '$1 != NR' count";
        assert_eq!(self.environment.sh(script), "");
    }

    pub fn await_hibernation(&self) {
        wait_until("the memory to be stored", || {
            self.environment.events().last().unwrap().starts_with("hibernated:")
        });
    }
}
