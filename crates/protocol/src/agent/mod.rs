//! The messages between worker and agent.
//!
//! The worker writes [`GREETING`], and the agent writes it too once it has booted. From then on the byte
//! stream is multiplexed, and the worker opens one channel per [`Request`].

pub mod processes;

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::processes::{Ending, ProcessRequest, Program};
use crate::builds::{BuildRequest, ImageFacts};
use crate::files::{Edit, FileInfo, ListedFile, Query, Refused};
use crate::filesystem::{Entry, FileEvent, Inspection, PathChange};

/// Names the protocol and its version. Stored memory holds the agent of the build that started the guest, so raise
/// the version with any change that such an agent would misread. That makes all stored memory unusable.
pub const GREETING: &[u8; 8] = b"berm/3\r\n";
/// Where an agent started with `--vsock` listens.
pub const VSOCK_PORT: u32 = 1024;
/// Where an App's server listens.
pub const SERVER_PORT: u16 = 3000;
/// The folder that an App's server finds in `$BERM_DATA`.
pub const APP_DATA_DIR: &str = "/var/lib/app-data";
/// Commands run in the first of these shells that the image has.
pub const SHELLS: [&str; 4] = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh"];
/// The file with an image's `ENV` variables: `NAME=value`, each ended by NUL.
pub const IMAGE_ENV: &str = "/etc/berm/image-env.v1";

/// The largest size of that file, in bytes.
pub const IMAGE_ENV_LIMIT: usize = 128 << 10;
/// The `PATH` of an image that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where the agent finds the cgroup2 tree under which it puts each command.
pub const CGROUP_DIR: &str = "/run/berm/cgroup";
/// A file with an `oom_kill N` line that counts for the whole sandbox.
pub const OOM_COUNTER: &str = "/run/berm/oom";

/// The `memory.stat` file of the whole sandbox, from cgroup v1 or v2.
pub const MEMORY_STATISTICS: &str = "/run/berm/memory";
/// The agent's folder on the volume, outside the overlay.
pub const STATE_DIR: &str = "/run/berm/state";
/// Has a folder for the Environment, with a subfolder for each of its Sessions.
pub const SESSIONS_DIR: &str = "/run/berm/state/sessions";
pub const MCP_CONFIG: &str = "/run/berm/mcp.json";
/// Where the agent finds the `/run` of the image and the volume, which the in-memory `/run` hides.
pub const STORED_RUN_DIR: &str = "/run/berm/private/run";

/// The largest patch, in bytes.
pub const PATCH_LIMIT: usize = 64 << 20;
/// How many changed files a diff lists.
pub const DIFF_FILE_LIMIT: usize = 50_000;
/// The agent thaws a volume by itself after this long.
pub const FREEZE_LIMIT: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Makes a fresh or restored guest into one particular sandbox. Comes first, and once.
    Prepare(Prepare),
    /// Runs a `Prepare` and an [`Edit::Seed`] on a scratch volume as a warm-up, and leaves no trace of them.
    WarmUp(Prepare),
    /// Sets the clock and reseeds the kernel's generator, after the guest was paused.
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
    Process(ProcessRequest),
    /// Answered by a [`Reply::Count`] of 0 if it is certain that every process has ended or is frozen.
    HasRunningProcesses,
    /// Ends every process. Those in the table first get SIGTERM, and a few seconds to exit.
    EndProcesses,
    /// Flushes the volume. Answered by [`Reply::VolumeChanges`]. In a container the worker does the flush, so the
    /// agent only prepares for it, and answers [`Reply::Done`].
    Flush,
    /// Trims and freezes the volume, answers [`Reply::Done`], and holds the freeze until
    /// [`Input::Thaw`]. A second `Done` confirms that the freeze held throughout. In a container the
    /// worker does the freeze, so the agent only prepares for it.
    Freeze,
    /// Brings the diff base up to date with the working folder. In a container the agent first asks, with
    /// [`Reply::Ready`], for the written paths that the worker's `WriteTracker` has recorded.
    UpdateDiffBase,
    /// As `UpdateDiffBase`, and reports what differed: a patch as [`Reply::Output`], then
    /// [`Reply::Changes`], up to a [`Reply::Done`] or a [`Reply::NoPatch`].
    Diff(DiffFilter),
    /// Reads from the working folder. The replies end with [`Reply::Done`].
    Query(Query),
    /// Answered by [`Reply::Count`], with the bytes in a file or the number of files in an archive.
    Edit(Edit),
    /// Answered by [`Reply::NetworkRequest`] once the guest makes a DNS lookup or a connection. The channel
    /// is then the byte stream of that network request.
    NextNetworkRequest,
    /// Starts the App's server. Any earlier server must have ended.
    StartServer(Exec),
    EndServer,
    /// Answered by [`Reply::Server`], with what the server has printed since the last such request.
    ServerOutput,
    /// After [`Reply::Ready`], the channel is a connection to this port on the guest's loopback address. The
    /// answer is [`Reply::Server`] if the connection failed.
    Connect(u16),
    /// After [`Reply::Ready`], the channel is a byte stream that carries a nested channel: [`Input`] one way,
    /// and [`Reply::Output`] up to a [`Reply::Exit`] the other.
    Terminal(Exec, TerminalSize),
    Inspect {
        user: String,
        inspection: Inspection,
    },
    ChangePaths {
        user: String,
        change: PathChange,
        /// Whether an earlier attempt may have made the change already.
        is_retry: bool,
    },
    /// Answered by [`Reply::Usage`].
    MeasureUsage,
    Build(BuildRequest),
    /// Goes on with the command that [`Input::Park`] set aside. The channel is then like that of an `Exec`.
    ContinueExec,
    /// Answered by a [`Reply::Count`] of 0 if all processes that were given secrets have ended, with their
    /// descendants. The agent then also deletes the `file` that such a process was given.
    HasSecretHolders,
    /// Like `Freeze`, but answered at once. The volume stays frozen until `Resume`, so that the guest's memory can
    /// be saved beside a volume that matches it.
    FreezeUntilResume,
    /// Comes first when a guest runs again after `FreezeUntilResume`. The processes stay frozen.
    Resume(Resume),
    /// Answered by a tar.zst of the files that the globs choose as [`Reply::Output`], and a [`Reply::Count`] of
    /// those files.
    Collect {
        globs: Vec<String>,
        excluded: Vec<String>,
    },
    /// Answered by [`Reply::Output`], up to a [`Reply::Done`] or a [`Reply::NoPatch`].
    Compare(Comparison),
    /// Answered by a [`Reply::Count`] of 0 if [`APP_DATA_DIR`] is then empty or gone.
    AppData(AppDataStep),
}

/// What a patch must not show.
#[derive(Default, Serialize, Deserialize)]
pub struct DiffFilter {
    /// The name and value of each secret to mask in paths and content. They cannot be masked once they are in a
    /// patch.
    pub secrets: Vec<(String, String)>,
    /// Globs of the paths to leave out.
    pub excluded: Vec<String>,
}

/// The steps that make a patch from the diff base of one guest, the earlier, to that of another. The second and the
/// third step ask with [`Reply::Ready`] for the output of the step before.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Comparison {
    /// In the later guest.
    ListFiles,
    /// In the earlier guest.
    ReadDifferingFiles,
    /// In the later guest.
    WritePatch,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum AppDataStep {
    /// Counts the bytes that a copy of the data takes. That is 0 only if the folder is empty.
    MeasureData,
    /// Counts the bytes that the folder has room for, once it is cleared.
    MeasureRoom,
    /// Counts 0 if the folder is gone. The server can then write nothing more there, until it is started again.
    RemoveIfEmpty,
    Clear,
}

/// Which sandbox a guest is to go on as. Stored memory may be resumed by a fork.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resume {
    pub now: SystemTime,
    pub entropy: [u8; 32],
    pub hostname: String,
    /// If this differs from the guest's owner so far, all that belonged only to that owner is erased.
    pub owner: String,
    /// The pid and the id of each process in the table that counts as running.
    pub processes: Vec<(u32, String)>,
    /// If false, a parked command is killed.
    pub keeps_parked_command: bool,
}

/// What the agent needs to turn a guest into one particular sandbox.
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
    pub has_reserved_paths: bool,
    /// Whether `/tmp` lives in memory, and so outside checkpoints.
    pub volatile_tmp: bool,
    /// Whether Docker's data folder is set up, in a MicroVM.
    pub may_run_docker: bool,
    /// Filled in by the agent.
    #[serde(skip)]
    pub is_container: bool,
    /// Whether diffs of `workdir` will be asked for.
    pub is_diffed: bool,
    /// Whether the volume equals a checkpoint, as opposed to being left over from an earlier guest.
    pub is_checkpoint: bool,
    /// The PEM certificate of the egress authority, which the worker uses to add credentials to requests.
    pub ca_certificate: Option<String>,
}

/// How many processes and threads a sandbox may have.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TaskLimits {
    /// A command with more processes than this is ended as a fork bomb.
    pub command_processes: usize,
    /// A command with more threads than this, main threads included, is also ended as a fork bomb.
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
    /// Run by `bash`, or by `sh` in an image without `bash`.
    pub script: String,
    /// If not empty, a program and its arguments, which are run instead of a shell.
    pub argv: Vec<String>,
    pub env: Vec<(String, String)>,
    /// Whether `env` or `file` holds a secret, which no fork may get.
    pub has_secrets: bool,
    /// Whether the process gets only `PATH`, `HOME` and `env`, as a step of a Dockerfile does.
    pub has_bare_env: bool,
    /// Relative to the working folder.
    pub cwd: String,
    /// A user's name or id, which `:` and a group's name or id may follow. `None` is the sandbox's own user.
    pub user: Option<String>,
    /// Whether standard input follows, as [`Input::Data`] up to an [`Input::End`].
    pub takes_input: bool,
    /// A folder to create for the process's user, before the process starts.
    pub folder: Option<String>,
    /// The path and content of a file to write before the process starts.
    pub file: Option<(String, String)>,
    /// Zero means that there is no timeout.
    pub timeout: Duration,
    /// Standard output and error past this many bytes are read and dropped.
    pub output_limit: usize,
    /// Whether standard error has a pipe of its own, and is sent as [`Reply::ErrorOutput`].
    pub has_separate_streams: bool,
    /// Whether the process may use the space that the agent reserves on the volume.
    pub use_reserve: bool,
    pub role: Role,
}

/// Which user a process runs as, and with what access.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Role {
    #[default]
    User,
    /// The sandbox's user, with access to the files of the App's server.
    UserWithServerAccess,
    /// A separate user for the App's server, with access to the files of the sandbox's user. Commands
    /// cannot inspect its processes.
    Server,
}

/// The size of a terminal.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

/// What the worker sends on a channel after its [`Request`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Input {
    /// Ends the process and all its descendants.
    Kill,
    Thaw,
    Data(Bytes),
    End,
    Resize(TerminalSize),
    /// Sets a command aside until [`Request::ContinueExec`], with its processes alive and their further output
    /// unread. Answered by [`Reply::Parked`], unless the command ends first.
    Park,
    /// Holds a terminal's output back once this many bytes have been sent in all.
    AllowOutput(u64),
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
    ListedFile(ListedFile),
    VolumeChanges(VolumeChanges),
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
    /// The changes are listed, but the patch that was sent is incomplete. Holds the reason.
    NoPatch(String),
    /// `exit` is `None` if the table has no such process.
    ProcessEnded {
        id: String,
        exit: Option<Exit>,
    },
    ErrorOutput(Bytes),
    Attached {
        pid: u32,
        has_terminal: bool,
    },
    Ended(Ending),
    Program {
        pid: u32,
        program: Program,
    },
    Entries(Vec<Entry>),
    Events(Vec<FileEvent>),
    Usage(Usage),
    ImageFacts(ImageFacts),
    Parked,
}

/// What a sandbox's processes and files take.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// Since the guest started.
    pub cpu_time: Duration,
    /// Without the page cache.
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub disk_bytes: u64,
}

impl From<anyhow::Error> for Reply {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast() {
            Ok(refused) => Self::Refused(refused),
            Err(error) => Self::Failed(format!("{error:#}")),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    /// The exit code, or 128 + N after signal N, and the limit that caused the exit, if any.
    Code(u8, Option<Limit>),
    TimedOut,
    Killed,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Limit {
    Memory,
    Tasks,
    /// A Docker daemon could not start, because the sandbox is a container.
    Docker,
}

/// What has happened to a volume since it was last frozen.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum VolumeChanges {
    Nothing,
    Something,
    /// An I/O or filesystem error. The volume's contents cannot be trusted from here on.
    Damaged,
}

/// How a file in a diff changed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Added,
    Modified,
    Deleted,
}

/// A guest's attempt to use the network. Each comes with a byte stream.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum NetworkRequest {
    /// A DNS lookup. The worker writes one byte to the stream if the name exists, and otherwise closes it.
    Lookup(String),
    /// A TCP connection. `host` is the name that the guest looked up, or else an IP address.
    Connect { host: String, port: u16 },
    /// A connection was past the limit, and has been reset.
    Overflow,
}
