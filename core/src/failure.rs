//! Why something did not work, in the form that clients see.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MESSAGE_CHARS: usize = 2000;

names! {
    /// The stable part of an error.
    Code {
        InvalidRequest,
        Unauthenticated,
        NotFound,
        MethodNotAllowed,
        IdempotencyConflict,
        SlugUnavailable,
        EnvironmentBusy,
        EnvironmentFailed,
        NotCancellable,
        Cancelled,
        StateLost,
        PayloadTooLarge,
        UnsupportedMediaType,
        CommitFailed,
        ExecFailed,
        ImageRefused,
        TooManyJobs,
        InternalError,
        DatabaseUnavailable,
        ExecutionUnavailable,
        CapacityUnavailable,
        StartFailed,
        CheckpointFailed,
        Interrupted,
        RequestTimeout,
        DiffFailed,
        OutOfMemory,
        ProcessLimit,
    }
}

impl Code {
    pub fn http_status(self) -> u16 {
        use Code::*;
        match self {
            InvalidRequest => 400,
            Unauthenticated => 401,
            NotFound => 404,
            MethodNotAllowed => 405,
            IdempotencyConflict | SlugUnavailable | EnvironmentBusy | EnvironmentFailed | NotCancellable
            | Cancelled | StateLost => 409,
            PayloadTooLarge => 413,
            UnsupportedMediaType => 415,
            CommitFailed | ExecFailed | ImageRefused | DiffFailed | OutOfMemory | ProcessLimit => 422,
            TooManyJobs => 429,
            InternalError => 500,
            DatabaseUnavailable | ExecutionUnavailable | CapacityUnavailable | StartFailed
            | CheckpointFailed | Interrupted => 503,
            RequestTimeout => 504,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

impl Failure {
    /// The message may quote a guest or a client, so it is bounded and made fit for Postgres.
    pub fn new(code: Code, message: impl Display) -> Self {
        let message = format!("{message:#}");
        Self { code, message: message.chars().filter(|c| *c != '\0').take(MESSAGE_CHARS).collect() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Code::InvalidRequest, message)
    }

    pub fn not_found(what: &str) -> Self {
        Self::new(Code::NotFound, format!("No such {what}."))
    }
}
