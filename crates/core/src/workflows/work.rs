//! What a sandbox's job is to do. This is stored as JSON in `jobs.work`, so a new field needs a default. Any
//! other change needs a migration, and raises `jobs.format`, which is 2.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use berm_protocol::files::Conditions;
use berm_protocol::filesystem::PathChange;
use berm_types::events::Reason;
use berm_types::id::{BatchId, CommandId, JobId, ProcessId, RunId};
use berm_types::jobs::JobKind;
use serde::{Deserialize, Serialize};

use crate::apps::data::Handover;
use crate::apps::deployments::Deploy;
use crate::apps::servers::Serve;
use crate::builds::steps::Step;
use crate::engine::jobs::{Job, NewJob};
use crate::environments::forks::Fork;
use crate::environments::rollbacks::Rollback;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Work {
    Start {
        reason: Reason,
    },
    Stop {
        reason: Reason,
    },
    /// Unless a client has asked for it, this yields to any job that arrives before the pause is complete.
    Pause {
        reason: Reason,
        /// Whether the sandbox goes on to hibernate.
        to_disk: bool,
    },
    Command {
        id: CommandId,
        script: Script,
    },
    /// The content is the job's upload, as for `Import`.
    Write {
        file: FileEdit,
        sha256: String,
    },
    DeleteFile {
        file: FileEdit,
    },
    /// A change that E2B's SDKs make to any path. The content of a write is the job's upload. Like an immediate
    /// edit, this overtakes Runs.
    ChangePaths {
        user: String,
        change: PathChange,
    },
    Import {
        replace: bool,
        #[serde(default)]
        touch: bool,
        /// Whether the archive's paths are from the root, and not from the working folder.
        #[serde(default)]
        absolute: bool,
    },
    Restore {
        commit_id: String,
    },
    Commit {
        /// Erased when the job ends.
        #[serde(default)]
        message: String,
        created_by: String,
    },
    Serve(Serve),
    /// Restarts a running server with the current Secrets. Like an immediate edit, it overtakes commands.
    Reload,
    /// The first half of a deployment, in the App's sandbox.
    Deploy(Deploy),
    /// The second half of a deployment, in the deployment's own sandbox.
    Build(Deploy),
    /// Gives up a deployment's data folder. If the folder has any data, that is the job's upload.
    Handover(Handover),
    /// Makes a new Environment's initial checkpoint.
    Initialize,
    Run {
        id: RunId,
        script: Script,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        task: Option<TaskRun>,
    },
    /// Stores the patch from a checkpoint to the current files, as the job's upload.
    Diff {
        snapshot_id: String,
    },
    /// Starts a process, and ends once the process exists. Like an immediate edit, it overtakes Runs.
    Spawn {
        id: ProcessId,
    },
    Checkpoint {
        name: Option<String>,
        #[serde(default)]
        memory: bool,
    },
    Fork(Fork),
    Rollback(Rollback),
    BuildStep {
        /// Erased when the job ends.
        step: Box<Step>,
    },
    Delete,
}

/// What differs for a Run that is a batch's task, or the check of such a task.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskRun {
    pub batch: BatchId,
    /// A check has no patch.
    pub is_check: bool,
    /// If false, the Run takes a checkpoint only if some of its results cannot be stored.
    pub keeps_fork: bool,
    /// Globs of the files to collect after the Run.
    pub collect: Vec<String>,
    /// Globs of the files to leave out of the patch and of the collected files.
    pub exclude: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileEdit {
    /// Relative to the working folder, or absolute.
    pub path: String,
    pub conditions: Conditions,
    pub immediate: bool,
}

/// The command and its variables may hold anything, so they are erased when the job ends.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Script {
    #[serde(default)]
    pub command: String,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Relative to the working folder, or absolute.
    pub cwd: Option<String>,
    pub timeout_seconds: u32,
    /// `None` is the sandbox's own user.
    pub user: Option<String>,
}

impl Work {
    pub fn of(job: &Job) -> Result<Self> {
        Self::deserialize(&job.work).with_context(|| format!("the work of {} cannot be read", job.id))
    }

    pub(super) fn as_job<'a>(&self, id: &'a JobId) -> Result<NewJob<'a>> {
        Ok(NewJob {
            id,
            kind: self.kind(),
            work: serde_json::to_value(self)?,
            ahead: self.goes_ahead(),
            immediate: self.is_immediate(),
        })
    }

    pub fn kind(&self) -> JobKind {
        match self {
            Self::Start { .. } => JobKind::Start,
            Self::Stop { .. } => JobKind::Stop,
            Self::Pause { .. } => JobKind::Pause,
            Self::Command { .. } => JobKind::Command,
            Self::Write { .. } => JobKind::Write,
            Self::DeleteFile { .. } => JobKind::DeleteFile,
            Self::ChangePaths { change, .. } => match change {
                PathChange::Write { .. } => JobKind::Write,
                PathChange::MakeFolder { .. } => JobKind::MakeFolder,
                PathChange::Move { .. } => JobKind::Move,
                PathChange::Remove { .. } => JobKind::DeleteFile,
            },
            Self::Import { .. } => JobKind::Import,
            Self::Restore { .. } => JobKind::Restore,
            Self::Rollback(_) => JobKind::Rollback,
            Self::Commit { .. } => JobKind::Commit,
            Self::Serve(_) => JobKind::Serve,
            Self::Reload => JobKind::Reload,
            Self::Deploy(_) | Self::Build(_) => JobKind::Deploy,
            Self::Handover(_) => JobKind::Handover,
            Self::Diff { .. } => JobKind::Diff,
            Self::Initialize => JobKind::Initialize,
            Self::Run { .. } => JobKind::Run,
            Self::Spawn { .. } => JobKind::Spawn,
            Self::Checkpoint { .. } => JobKind::Checkpoint,
            Self::Fork(_) => JobKind::Fork,
            Self::BuildStep { .. } => JobKind::BuildStep,
            Self::Delete => JobKind::Delete,
        }
    }

    pub fn goes_ahead(&self) -> bool {
        matches!(
            self,
            Self::Start { reason: Reason::Recovery } | Self::Stop { reason: Reason::Drain | Reason::Turn }
        )
    }

    /// Whether the job needs the sandbox's present memory in the store, and so makes the sandbox hibernate.
    pub fn takes_current_memory(&self) -> bool {
        match self {
            Self::Checkpoint { memory, .. } => *memory,
            Self::Fork(fork) => fork.takes_current_memory(),
            _ => false,
        }
    }

    /// Whether the job is a Run after which the sandbox should pause. A fork that is about to be deleted need not.
    pub fn ends_in_pause(&self) -> bool {
        matches!(self, Self::Run { task: None | Some(TaskRun { keeps_fork: true, .. }), .. })
    }

    pub fn is_immediate(&self) -> bool {
        match self {
            Self::Write { file, .. } | Self::DeleteFile { file } => file.immediate,
            other => matches!(other, Self::Reload | Self::Spawn { .. } | Self::ChangePaths { .. }),
        }
    }

    /// How much longer a waiting request allows for the job itself, once the sandbox is running.
    pub fn allowed_time(&self) -> Duration {
        Duration::from_secs(match self {
            Self::Command { script, .. } | Self::Run { script, .. } => script.timeout_seconds.into(),
            Self::Start { .. } | Self::Delete => 0,
            Self::Serve(_) | Self::Deploy(_) | Self::Build(_) => 1200,
            // One more second for each MiB.
            Self::ChangePaths { change: PathChange::Write { files, .. }, .. } => {
                120 + (files.iter().map(|file| file.size).sum::<u64>() >> 20)
            }
            _ => 120,
        })
    }
}
