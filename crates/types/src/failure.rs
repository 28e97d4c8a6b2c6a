//! Error codes and failures, as clients see them.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MAX_MESSAGE_CHARS: usize = 2000;

string_enum! {
    /// A stable code that identifies the kind of error.
    Code {
        InvalidRequest,
        InvalidPath,
        ReservedPath,
        InvalidPattern,
        LineOutOfRange,
        InvalidArchive,
        Unauthenticated,
        PlatformBalanceInsufficient,
        NotFound,
        MethodNotAllowed,
        IdempotencyConflict,
        SlugUnavailable,
        EnvironmentBusy,
        EnvironmentFailed,
        NotCancellable,
        Cancelled,
        StateLost,
        RevisionConflict,
        RunUnfinished,
        DeploymentUnsettled,
        InUse,
        NameTaken,
        LimitReached,
        PreconditionFailed,
        FileLimit,
        PayloadTooLarge,
        UnsupportedMediaType,
        CommitFailed,
        ExecFailed,
        ImageRefused,
        GitFailed,
        RestoreFailed,
        CloneFailed,
        PreviewFailed,
        BuildFailed,
        TooManyJobs,
        TooManyConnections,
        RateLimited,
        ServerFailed,
        DatabaseUnavailable,
        StoreUnavailable,
        ExecutionUnavailable,
        CapacityUnavailable,
        StartFailed,
        CheckpointFailed,
        Interrupted,
        RequestTimeout,
        StorageFull,
        DiffFailed,
        OutOfMemory,
        ProcessLimit,
        ProcessEnded,
        InputRefused,
        TimedOut,
        PortClosed,
        Forbidden,
        SandboxNotRunning,
        NeedsMicrovm,
        NoMemory,
        SecretsInMemory,
        // Unknown codes, such as those of a newer server, deserialize to this variant.
        #[serde(other)]
        InternalError,
    }
}

impl Code {
    pub fn http_status(self) -> u16 {
        use Code::*;
        match self {
            InvalidRequest | InvalidPath | ReservedPath | InvalidPattern | LineOutOfRange
            | InvalidArchive => 400,
            Unauthenticated => 401,
            PlatformBalanceInsufficient => 402,
            Forbidden => 403,
            NotFound => 404,
            MethodNotAllowed => 405,
            IdempotencyConflict | SlugUnavailable | EnvironmentBusy | EnvironmentFailed | NotCancellable
            | Cancelled | StateLost | RevisionConflict | RunUnfinished | DeploymentUnsettled | InUse
            | NameTaken | LimitReached | ProcessEnded | InputRefused | NoMemory | SecretsInMemory => 409,
            PreconditionFailed => 412,
            PayloadTooLarge | FileLimit => 413,
            UnsupportedMediaType => 415,
            CommitFailed | ExecFailed | ImageRefused | GitFailed | RestoreFailed | CloneFailed
            | PreviewFailed | BuildFailed | DiffFailed | OutOfMemory | ProcessLimit | TimedOut
            | NeedsMicrovm => 422,
            TooManyJobs | TooManyConnections | RateLimited => 429,
            InternalError => 500,
            ServerFailed | PortClosed | SandboxNotRunning => 502,
            DatabaseUnavailable | StoreUnavailable | ExecutionUnavailable | CapacityUnavailable
            | StartFailed | CheckpointFailed | Interrupted => 503,
            RequestTimeout => 504,
            StorageFull => 507,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
    /// The last lines of output from the server or build that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

impl Failure {
    /// The message may quote a guest or a client, so it is truncated, and NUL characters, which Postgres
    /// cannot store, are removed.
    pub fn new(code: Code, message: impl Display) -> Self {
        let message = format!("{message:#}");
        Self {
            code,
            message: message.chars().filter(|c| *c != '\0').take(MAX_MESSAGE_CHARS).collect(),
            detail: None,
        }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Code::InvalidRequest, message)
    }

    pub fn not_found(what: &str) -> Self {
        Self::new(Code::NotFound, format!("No such {what}."))
    }
}

json_column!(Failure);
