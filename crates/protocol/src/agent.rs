//! The messages between worker and agent.
//!
//! The worker writes [`GREETING`], and the agent does once it has booted. From then on the byte
//! stream is multiplexed, and the worker opens one channel per [`Request`].

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::files::{Edit, FileInfo, Found, Query, Refused};

/// Names the protocol and its version.
pub const GREETING: &[u8; 8] = b"berm/1\r\n";
/// Where an agent started with `--vsock` listens.
pub const VSOCK_PORT: u32 = 1024;
/// Where an App's server listens.
pub const SERVER_PORT: u16 = 3000;
/// The first of these that an image has runs its commands.
pub const SHELLS: [&str; 4] = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh"];
/// An image's `ENV`: `NAME=value`, each ended by NUL.
pub const IMAGE_ENV: &str = "/etc/berm/image-env.v1";

/// Where the agent finds the cgroup2 tree under which it puts each command.
pub const CGROUP_DIR: &str = "/run/berm/cgroup";
/// A file with an `oom_kill N` line that counts for the whole sandbox.
pub const OOM_COUNTER: &str = "/run/berm/oom";
/// The agent's folder on the volume, outside the overlay.
pub const STATE_DIR: &str = "/run/berm/state";
/// Has a folder for the Environment, and in that one for each of its Sessions.
pub const SESSIONS_DIR: &str = "/run/berm/state/sessions";
pub const MCP_CONFIG: &str = "/run/berm/mcp.json";
/// Where the agent finds the `/run` of the image and the volume, which the one in memory covers.
pub const STORED_RUN_DIR: &str = "/run/berm/private/run";

/// The longest patch.
pub const PATCH_LIMIT: usize = 64 << 20;
/// How many changed files a diff lists.
pub const DIFF_FILE_LIMIT: usize = 50_000;
/// The agent thaws a volume by itself after this long.
pub const FREEZE_LIMIT: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Makes a fresh or restored guest into one particular sandbox. Comes first, and once.
    Prepare(Prepare),
    /// Goes through a `Prepare` and an [`Edit::Seed`] on a scratch volume, and leaves nothing of them.
    WarmUp(Prepare),
    /// Sets the clock and reseeds the kernel's generator, after the guest has stood still.
    Refresh {
        now: SystemTime,
        entropy: [u8; 32],
    },
    /// Ends the multiplexing, so that the guest can be saved. The agent then awaits a greeting.
    Detach,
    /// Freezes or thaws every process that commands left behind.
    SetProcessesFrozen(bool),
    /// Starts a process. The channel then carries [`Input`] one way, and [`Reply::Output`] up to
    /// a [`Reply::Exit`] the other. Closing it early ends the process and its descendants.
    Exec(Exec),
    /// Answered by a [`Reply::Count`] of 0 if it is certain that every process has ended or is frozen.
    HasRunningProcesses,
    /// Ends every process that commands left behind.
    EndProcesses,
    /// Flushes the volume. Answered by [`Reply::Written`]. A container only gets ready for the worker to
    /// do so, and answers [`Reply::Done`].
    Flush,
    /// Trims and freezes the volume, answers [`Reply::Done`], and holds the freeze until
    /// [`Input::Thaw`]. A second `Done` confirms that it held all the while. A container only
    /// gets ready for the worker to do so.
    Freeze,
    /// Brings the diff base up to date with the working folder. A container first asks, with
    /// [`Reply::Ready`], for the paths that were [touched](berm_sandbox_os::write_tracker).
    Rebase,
    /// As `Rebase`, and reports what differed: a patch as [`Reply::Output`], then
    /// [`Reply::Changes`], up to a [`Reply::Done`] or a [`Reply::NoPatch`]. These named values are masked
    /// in paths and content, which cannot be done once they are in a patch.
    Diff(Vec<(String, String)>),
    /// Its answers end with [`Reply::Done`].
    Query(Query),
    /// Answered by [`Reply::Count`]: of a file's bytes, or of an archive's files.
    Edit(Edit),
    /// Answered by [`Reply::NetworkRequest`] once the guest has one. The channel is then that wish's stream.
    NextNetworkRequest,
    /// Starts the App's server. An earlier one must have ended.
    StartServer(Exec),
    EndServer,
    /// Answered by [`Reply::Server`], with what it has printed since the last time.
    ServerOutput,
    /// After [`Reply::Ready`], the channel is a connection to [`SERVER_PORT`]. The answer is
    /// [`Reply::Server`] if none could be made.
    Connect,
    /// After [`Reply::Ready`], the channel is a byte stream that carries another: [`Input`] one way,
    /// and [`Reply::Output`] up to a [`Reply::Exit`] the other.
    Terminal(Exec, Size),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Prepare {
    pub now: SystemTime,
    pub entropy: [u8; 32],
    pub hostname: String,
    /// The id of the App or Environment.
    pub owner: String,
    pub user: User,
    pub cpus: usize,
    pub task_limits: TaskLimits,
    /// Created for `user` if it is missing.
    pub workdir: String,
    /// Whether `workdir` has reserved names and a read-only folder.
    pub guarded: bool,
    /// Whether `/tmp` lives in memory, and so outside checkpoints.
    pub volatile_tmp: bool,
    /// Whether diffs of `workdir` will be asked for.
    pub is_diffed: bool,
    /// Whether the volume is as a checkpoint has it, and not as an earlier guest left it.
    pub is_checkpoint: bool,
    /// The certificate, as PEM, under which the worker adds credentials.
    pub authority: Option<String>,
}

/// How many processes and threads a sandbox may have.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TaskLimits {
    /// A command with more processes than this is ended as a fork bomb.
    pub command_processes: usize,
    /// So is a command with more threads than this, counting the first of each process.
    pub command_threads: usize,
    /// The kernel refuses the whole sandbox more threads than this.
    pub sandbox_threads: usize,
}

impl TaskLimits {
    pub fn for_memory(mib: usize) -> Self {
        let command_threads = (4 * mib).clamp(1024, 131_072);
        Self {
            command_processes: (mib / 2).clamp(1024, 32_768),
            command_threads,
            sandbox_threads: (2 * command_threads).max(4096),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct User {
    /// Also the group id.
    pub id: u32,
    pub name: String,
    pub home: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Exec {
    /// Run by `bash`, or by `sh` in an image without that.
    pub script: String,
    pub env: Vec<(String, String)>,
    /// Relative to the working folder.
    pub cwd: String,
    /// Whether standard input follows, as [`Input::Data`] up to an [`Input::End`].
    pub takes_input: bool,
    /// A folder to create and a file to write first.
    pub folder: Option<String>,
    pub file: Option<(String, String)>,
    pub timeout: Duration,
    /// Standard output and error past this many bytes are read and dropped.
    pub output_limit: usize,
    /// Whether the process may use the volume's reserve.
    pub use_reserve: bool,
    pub role: Role,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Role {
    #[default]
    User,
    /// The user, with access to the server's files.
    UserWithServerAccess,
    /// Another user, with access to the first one's files. Commands cannot look into its processes.
    Server,
    /// The user, at a terminal that is standard input.
    Terminal,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Size {
    pub columns: u16,
    pub rows: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Input {
    /// Ends the process and all its descendants.
    Kill,
    Thaw,
    Data(Bytes),
    End,
    Resize(Size),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(String),
    Refused(Refused),
    Ready,
    Output(Bytes),
    Exit(Exit),
    Count(u64),
    File(FileInfo),
    Found(Found),
    Written(Written),
    NetworkRequest(NetworkRequest),
    Server {
        running: bool,
        output: Bytes,
    },
    /// `more` is set if the diff passed [`DIFF_FILE_LIMIT`].
    Changes {
        files: Vec<(String, Change)>,
        more: bool,
    },
    /// The changes are listed, but the patch that was sent is not whole, for this reason.
    NoPatch(String),
}

impl From<anyhow::Error> for Reply {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().map_or_else(|error| Self::Failed(format!("{error:#}")), Self::Refused)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    /// The exit code, or 128 + N after signal N, and the limit that led to it, if one did.
    Code(u8, Option<Limit>),
    TimedOut,
    Killed,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Limit {
    Memory,
    Tasks,
}

/// What has happened to a volume since it was last frozen.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Written {
    Nothing,
    Something,
    /// An I/O or filesystem error. Its contents cannot be trusted from here on.
    Damaged,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Added,
    Modified,
    Deleted,
}

/// What the guest wants. Each comes with a stream.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum NetworkRequest {
    /// A byte on the stream says that the name exists, and its end that it does not.
    Lookup(String),
    /// To the name that was looked up, or to an address.
    Connect { host: String, port: u16 },
    /// A connection was past the limit, and has been reset.
    Overflow,
}
