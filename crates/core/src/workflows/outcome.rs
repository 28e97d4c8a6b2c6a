//! What a job has led to. This is stored as JSON in `jobs.outcome`, under the same rules as
//! [`super::work::Work`]. It has no HTTP status and no envelope: each surface of the API adds its own.

use berm_protocol::filesystem::Entry;
use berm_types::apps::{App, Command, Commit, Deployment};
use berm_types::checkpoints::Checkpoint;
use berm_types::envelopes::Deleted;
use berm_types::environments::Environment;
use berm_types::files::{Edited, Imported};
use berm_types::id::{LayerId, ProcessId, RunId};
use berm_types::images::Image;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The App, deployment or Environment as it was when the job ended.
    App(Box<App>),
    Deployment(Deployment),
    Environment(Box<Environment>),
    Command(Command),
    /// The Run is stored in its own row, and is deleted with its Environment.
    Run(RunId),
    /// The process is stored in the same way as a Run.
    Process(ProcessId),
    Commit(Commit),
    Checkpoint(Checkpoint),
    File(Edited),
    Import(Imported),
    /// The files and folders that a change of paths has made.
    Entries(Vec<Entry>),
    /// The dev server runs under this name. The API signs a link to it for whoever reads the job.
    Preview {
        host: String,
    },
    Image(Image),
    /// What a step of a build has made. Only the builder reads this.
    Layer(LayerId),
    Deleted(Deleted),
    /// The job has stored its result as its upload, for whoever waits for the job.
    Upload,
}
