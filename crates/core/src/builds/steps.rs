//! What a build's sandbox is to do for one step. This is stored in the step's job, and erased when the job ends.

use berm_protocol::builds::{Command, Destination};
use berm_types::environments::Variables;
use berm_types::id::{BuildId, JobId};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Step {
    /// Makes a layer.
    Change {
        build: BuildId,
        key: String,
        action: Action,
        /// The image's variables after the step. `None` leaves them as they are.
        variables: Option<Variables>,
        timeout_seconds: u64,
    },
    /// Stores the sources of a `COPY --from` as the upload of another job.
    Pack { sources: Vec<String>, upload: JobId },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// The step only reads or stores the image's variables.
    KeepFiles,
    Run(Command),
    MakeFolder {
        path: String,
        owner: String,
    },
    /// The files are the job's upload.
    Unpack(Destination),
}
