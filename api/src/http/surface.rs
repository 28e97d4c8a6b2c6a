//! The API's surfaces. Each has its own conventions, and its own form for errors.

use axum::Json;
use axum::response::{IntoResponse, Response};
use berm_types::envelopes::{ApiError, ApiErrorBody, V1Error, V1ErrorBody};
use berm_types::failure::Failure;
use berm_types::id::RequestId;
use serde_json::{Value, json};

use super::connect;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Surface {
    /// `/api`.
    Apps,
    /// `/v1`, and any path that belongs to no other surface.
    V1,
    /// E2B's routes that take an API key.
    E2bControl,
    /// E2B's `/files` and `/health`, which belong to one sandbox.
    E2bFiles,
    /// E2B's calls about processes and files that have one request and one response.
    ConnectUnary,
    /// The calls of that kind that stream their request or their response.
    ConnectStream,
}

impl Surface {
    pub fn of(path: &str) -> Self {
        let mut segments = path.split('/').skip(1);
        match segments.next().unwrap_or_default() {
            "api" => Self::Apps,
            "sandboxes" | "v2" | "v3" | "snapshots" | "templates" | "volumes" | "volumecontent"
            | "secrets" => Self::E2bControl,
            "files" | "health" => Self::E2bFiles,
            "process.Process" | "filesystem.Filesystem" => match segments.next() {
                Some("Start" | "Connect" | "StreamInput" | "WatchDir") => Self::ConnectStream,
                _ => Self::ConnectUnary,
            },
            _ => Self::V1,
        }
    }

    /// Whether E2B serves this surface from inside each sandbox.
    pub fn belongs_to_one_sandbox(self) -> bool {
        matches!(self, Self::E2bFiles | Self::ConnectUnary | Self::ConnectStream)
    }

    /// The status, content type and body of an error.
    pub fn error_response(self, failure: Failure, request_id: RequestId) -> Response {
        let status = super::reply::status_of(&failure);
        let Failure { code, message, detail } = failure.clone();
        match self {
            Self::Apps => {
                (status, Json(ApiError { error: ApiErrorBody { code, message, request_id, detail } }))
                    .into_response()
            }
            Self::V1 => {
                (status, Json(V1Error { error: V1ErrorBody { code, message, request_id } })).into_response()
            }
            Self::E2bControl | Self::E2bFiles => (status, Json(e2b_error(&failure))).into_response(),
            Self::ConnectUnary => connect::unary_error(&failure),
            Self::ConnectStream => connect::last_frame_only(&failure),
        }
    }
}

pub fn e2b_error(failure: &Failure) -> Value {
    json!({ "code": failure.code.http_status(), "message": failure.message })
}
