//! The agent's requests about the processes in its table. Unlike a command, such a process outlives the
//! request that started it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Exec, TerminalSize};

/// How many of an Environment's processes may run at once.
pub const PROCESS_LIMIT: usize = 256;

#[derive(Serialize, Deserialize)]
pub enum ProcessRequest {
    /// Answered by a `Count` with the pid.
    Start(Box<Spawn>),
    /// Answered by a `Count` with the offset at which the output begins, then by `Output` up to a `Done`.
    Output(OutputRequest),
    /// Answered by `Done`.
    Control { id: String, control: Control },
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
