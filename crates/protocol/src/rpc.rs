//! The API's calls to the worker that holds a sandbox.
//!
//! The API sends a [`Call`], and the worker answers with the agent's replies. A worker that cannot serve the
//! sandbox just now closes the connection without a reply.

use berm_types::apps::GitMode;
use berm_types::failure::{Code, Failure};
use berm_types::id::{RunId, SandboxId};
use berm_types::processes::OutputStream;
use serde::{Deserialize, Serialize};

use crate::agent::TerminalSize;
use crate::agent::processes::{Attach, OutputRequest, Selector};
use crate::files::{Query, RefusalKind, Refused};
use crate::filesystem::Inspection;

/// What the API sends on a connection that is between calls.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Checks that a connection which was idle still works. The worker replies with `Ping`.
    Ping,
    Call(Call),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Call {
    pub sandbox: SandboxId,
    pub operation: Operation,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Operation {
    Files(Query),
    /// Answered by `Output`, and then a `Count` of 1 if the output was truncated or 0 if not.
    Git(GitMode),
    /// A running Run's output from `offset` on. With `follow` the output continues until the Run ends.
    Output {
        run: RunId,
        /// `None` is both streams together.
        stream: Option<OutputStream>,
        offset: u64,
        follow: bool,
    },
    /// After `Ready`, the connection carries the bytes of a TCP connection to the App's server.
    Connect,
    /// Like `Connect`, for a port of an Environment.
    ConnectToPort(u16),
    /// The replies to this call and to the next three may be mixed with empty `Output`, as a heartbeat.
    ProcessOutput(OutputRequest),
    Attach(Attach),
    ListPrograms,
    Inspect {
        user: String,
        inspection: Inspection,
    },
    /// After `Ready`, the API sends one [`crate::agent::processes::Control`], which is answered by `Done`. The API
    /// repeats a call that got no reply, so waiting for `Ready` keeps input from being delivered twice.
    ControlProcess(Selector),
    /// After `Ready`, the connection carries the agent's terminal messages.
    Terminal {
        command: String,
        /// `None` is the Environment's default user.
        user: Option<String>,
        size: TerminalSize,
    },
}

impl Operation {
    pub fn becomes_byte_stream(&self) -> bool {
        matches!(self, Self::Connect | Self::ConnectToPort(_) | Self::Terminal { .. })
    }
}

impl From<Refused> for Failure {
    fn from(Refused { refusal, message }: Refused) -> Self {
        let code = match refusal {
            RefusalKind::InvalidPath => Code::InvalidPath,
            RefusalKind::ReservedPath => Code::ReservedPath,
            RefusalKind::NotFound => Code::NotFound,
            RefusalKind::InvalidPattern => Code::InvalidPattern,
            RefusalKind::LineOutOfRange => Code::LineOutOfRange,
            RefusalKind::FileLimit => Code::FileLimit,
            RefusalKind::PreconditionFailed => Code::PreconditionFailed,
            RefusalKind::StorageFull => Code::StorageFull,
            RefusalKind::InvalidArchive => Code::InvalidArchive,
            RefusalKind::TooManyConnections => Code::TooManyConnections,
            RefusalKind::GitFailed => Code::GitFailed,
            RefusalKind::ProcessEnded => Code::ProcessEnded,
            RefusalKind::InputRefused => Code::InputRefused,
            RefusalKind::AlreadyExists => Code::NameTaken,
            RefusalKind::UnknownUser => Code::Unauthenticated,
            RefusalKind::LimitReached => Code::LimitReached,
        };
        Self::new(code, message)
    }
}
