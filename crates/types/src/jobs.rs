//! Jobs: the records of mutations that are queued and run asynchronously.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::failure::Failure;
use crate::id::{AppId, EnvironmentId, JobId, RunId, WorkerId};

string_enum! {
    JobKind {
        Start, Stop, Pause, Command, Write, DeleteFile, MakeFolder, Move, Import, Commit, Restore, Serve, Reload,
        Deploy, Initialize, Run, Checkpoint, Fork, Rollback, Delete, PullImage, ImportImage, Spawn, Build, BuildStep,
        Diff, Handover,
    }
}

string_enum! {
    JobStatus { Queued, Running, Succeeded, Failed, Cancelled, Interrupted }
}

string_enum! {
    /// Why a job has not started.
    WaitingFor {
        /// The account's sandboxes hold all the memory that its limit allows.
        AccountMemory,
        /// The account's sandboxes hold all the CPUs that its limit allows.
        AccountCpus,
        /// The account runs as many builds, pulls and imports as it may at once.
        AccountBuilds,
        /// The account holds all of the fleet's memory but the part that is kept for other accounts.
        FairShare,
        /// No worker that could run the sandbox has enough free memory.
        WorkerMemory,
        /// No worker that could run the sandbox is up and has spare disk.
        Worker,
        /// An earlier job of the same sandbox has not ended.
        EarlierJob,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub id: JobId,
    pub kind: JobKind,
    pub status: JobStatus,
    /// Set while the job is queued, unless it is about to start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<WaitingFor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_id: Option<AppId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment_id: Option<EnvironmentId>,
    /// The Run that the job carries out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_id: Option<RunId>,
    pub worker_id: Option<WorkerId>,
    /// How many times the job has been started. Never more than 1 for a command or a Run.
    pub attempts: i32,
    pub http_status: Option<i32>,
    /// The response body that a waiting request would have received. For a Run's job, the finished Run.
    #[schema(value_type = Option<Object>)]
    pub result: Option<Box<RawValue>>,
    pub error: Option<Failure>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}

impl JobKind {
    /// Whether the job waits in a sandbox's queue and is run by a worker. Any other job is an apalis task.
    pub fn has_sandbox(self) -> bool {
        !matches!(self, Self::PullImage | Self::ImportImage | Self::Build)
    }

    /// A job that runs the user's code starts at most once. All other jobs are safe to retry.
    pub fn runs_user_code(self) -> bool {
        matches!(self, Self::Command | Self::Run | Self::Spawn | Self::BuildStep)
    }

    /// Whether the job can still be cancelled after it has started.
    pub fn can_be_killed(self) -> bool {
        matches!(self, Self::Command | Self::Run | Self::Serve | Self::Deploy | Self::BuildStep)
    }

    /// Whether the job may leave changes on the volume that are not in any checkpoint.
    pub fn writes(self) -> bool {
        let edits_files =
            matches!(self, Self::Write | Self::DeleteFile | Self::MakeFolder | Self::Move | Self::Import);
        let is_step_of_app = matches!(self, Self::Restore | Self::Serve | Self::Deploy | Self::Handover);
        edits_files || is_step_of_app || self.runs_user_code() || self == Self::Diff
    }
}
