//! The processes of an Environment, which run side by side and outlive the requests that start them.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::failure::Failure;
use crate::id::{EnvironmentId, ProcessId};

/// The response header with the offset in the stream at which a process's output begins.
pub const OFFSET_HEADER: &str = "output-offset";
/// The response header with the number of requested bytes that had been dropped.
pub const DROPPED_HEADER: &str = "dropped-bytes";

string_enum! {
    ProcessStatus {
        Running,
        Exited,
        /// The sandbox stopped or crashed while the process was running.
        Lost,
    }
}

string_enum! {
    #[derive(Default)]
    OutputStream {
        #[default]
        Stdout,
        Stderr,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewProcess {
    /// A Bash script.
    #[schema(min_length = 1, max_length = 32_000)]
    pub command: String,
    /// A name that no running process or service of the Environment has.
    #[schema(min_length = 1, max_length = 100)]
    pub name: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    /// Environment variables with secret values. The values are stored encrypted for as long as the process
    /// may be started, and are masked in its output. A fork never gets them.
    #[schema(write_only)]
    pub secret_env: Option<BTreeMap<String, String>>,
    /// The folder that the process starts in: an absolute path, or a path relative to `/workspace`.
    pub cwd: Option<String>,
    /// The name or id of the user to run as. The default is the Environment's `user`, or else root.
    pub user: Option<String>,
    /// Keep the standard input open, so that input can be sent to the process.
    #[schema(default = false)]
    pub stdin: Option<bool>,
    /// Run on a pseudo-terminal of 80 by 24 characters. The process then takes input, and all of its output
    /// is on `stdout`.
    #[schema(default = false)]
    pub pty: Option<bool>,
    /// Kill the process after this many seconds. By default there is no limit.
    #[schema(minimum = 1, maximum = 2_592_000)]
    pub timeout_seconds: Option<i64>,
    /// Keep the Environment from pausing while the process runs.
    #[schema(default = true)]
    pub keep_awake: Option<bool>,
    /// Make the process a service, which starts again after a stop, a cold restart, a rollback or a fork.
    #[schema(default = false)]
    pub restart: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    pub id: ProcessId,
    pub environment_id: EnvironmentId,
    pub name: Option<String>,
    pub command: String,
    /// The process id inside the sandbox. Null for a service that has not started in this Environment.
    pub pid: Option<i32>,
    pub status: ProcessStatus,
    /// Null unless the process has exited, and also if it timed out. If signal N ended the process, the exit
    /// code is 128 + N.
    pub exit_code: Option<i32>,
    /// The limit that ended the process, or the reason why a service did not start again.
    pub error: Option<Failure>,
    /// Null if the process runs as the Environment's default user.
    pub user: Option<String>,
    pub pty: bool,
    pub keep_awake: bool,
    /// Whether the process starts again after it was lost.
    pub restart: bool,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSignal {
    /// `HUP`, `INT`, `QUIT`, `KILL`, `USR1`, `USR2`, `TERM`, `CONT` or `STOP`, with or without `SIG`.
    #[schema(default = "TERM")]
    pub signal: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSize {
    #[schema(minimum = 1, maximum = 1000)]
    pub cols: u16,
    #[schema(minimum = 1, maximum = 1000)]
    pub rows: u16,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Delivered {
    /// How many bytes of input the process was given.
    pub bytes: u64,
}
