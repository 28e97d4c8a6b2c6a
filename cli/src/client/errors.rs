//! The ways in which a request to the API fails.

use berm_types::failure::Code;
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::Value;

/// A response with an error status.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ErrorResponse {
    /// `None` if the response did not come from berm, but from a proxy, for example.
    code: Option<Code>,
    message: String,
    /// Whether a retry of the same request may get another response.
    pub is_transient: bool,
}

impl ErrorResponse {
    /// `has_job` says whether the response had a `Job-Id` header.
    pub fn parse(api_url: &str, status: StatusCode, has_job: bool, body: &[u8]) -> Self {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = &body["error"];
        let code = Code::deserialize(&error["code"]).ok();
        let is_transient = match code {
            None => matches!(status.as_u16(), 502..=504),
            Some(Code::DatabaseUnavailable | Code::RequestTimeout | Code::RateLimited) => true,
            // If a job was created, the error is the job's final outcome, which a retry would only replay.
            Some(
                Code::ExecutionUnavailable
                | Code::StoreUnavailable
                | Code::TooManyJobs
                | Code::TooManyConnections
                | Code::Interrupted,
            ) => !has_job,
            Some(_) => false,
        };
        let message = match code {
            None => format!("{api_url} answered {status}, and not as berm does"),
            Some(_) => describe(error),
        };
        Self { code, message, is_transient }
    }
}

/// The API could not be reached, so the request may or may not have had an effect.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoResponse(pub String);

/// The API's error code, if `error` was caused by an error response from berm.
pub fn error_code(error: &anyhow::Error) -> Option<Code> {
    error.downcast_ref::<ErrorResponse>()?.code
}

/// Formats the `error` object of a response or of a job. It takes JSON, because [`Code`] would show a
/// newer server's code as `internal_error`.
pub fn describe(error: &Value) -> String {
    let field = |name: &str| error[name].as_str().unwrap_or_default();
    format!("{} ({})\n{}", field("message"), field("code"), field("detail")).trim_end().into()
}
