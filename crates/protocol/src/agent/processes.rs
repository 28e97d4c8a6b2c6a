//! The agent's requests about the processes in its table. Unlike a command, such a process outlives the
//! request that started it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Exec, Exit, TerminalSize};

/// How many of an Environment's processes may run at once.
pub const PROCESS_LIMIT: usize = 256;

#[derive(Serialize, Deserialize)]
pub enum ProcessRequest {
    /// Answered by a `Count` with the pid.
    Start(Box<Spawn>),
    /// Answered by a `Count` with the offset at which the output begins, then by `Output` up to a `Done`.
    Output(OutputRequest),
    /// Answered by `Done`.
    Control { process: Selector, control: Control },
    /// Answered by `Attached`, then by `Output` and `ErrorOutput`, and last by `Ended` and `Done`.
    Attach(Attach),
    /// Answered by a `Program` for each running process that has one, up to a `Done`.
    ListPrograms,
    /// Answered by `ProcessEnded` once one of the processes with these ids has ended.
    AwaitExit(Vec<String>),
}

#[derive(Serialize, Deserialize)]
pub struct Spawn {
    pub id: String,
    /// With `takes_input`, the standard input stays open for [`Control::Input`].
    pub exec: Exec,
    /// With a terminal, all output is on [`Stream::Stdout`].
    pub terminal: Option<TerminalSize>,
    /// The name and value of each secret to mask in the output.
    pub secrets: Vec<(String, String)>,
    /// Set for a process that E2B's SDKs start. Its first output is kept for an [`Attach::FromStart`].
    pub program: Option<Program>,
}

/// A program and its arguments, as a client gave them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// Not empty.
    pub argv: Vec<String>,
    /// The process's own variables.
    pub env: Vec<(String, String)>,
    /// Relative to the user's home folder.
    pub cwd: Option<String>,
    /// A name for [`Selector::Tag`]. Several processes can have the same tag.
    pub tag: Option<String>,
}

/// Names one process. If several match, the newest is meant.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Selector {
    Id(String),
    Pid(u32),
    Tag(String),
}

/// A request for both output streams of a process, and for its end.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Attach {
    /// Waits until the process with this id has started, and gets all its output.
    FromStart(String),
    /// Gets only what the process prints from now on.
    FromNow(Selector),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub exit: Exit,
    /// The signal that ended the process. An exit code above 128 does not tell, because a shell may return one.
    pub signal: Option<u8>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OutputRequest {
    pub id: String,
    pub stream: Stream,
    pub offset: u64,
    /// Whether to go on until the process has ended.
    pub follow: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    Input(Bytes),
    CloseInput,
    Resize(TerminalSize),
    /// Linux's number for the signal.
    Signal(i32),
}
