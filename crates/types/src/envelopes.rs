//! The wrappers around replies, lists and errors, and the bodies that several routes share.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::failure::Code;
use crate::id::RequestId;

/// The wrapper around a `/v1` response.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Data<T> {
    pub data: T,
}

/// A page of a list from a `/v1` route.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct List<T> {
    pub data: Vec<T>,
    pub next_cursor: Option<String>,
}

/// A page of a list from an `/api` route.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Results<T> {
    pub results: Vec<T>,
    pub has_more: bool,
    pub next_cursor: Option<String>,
}

/// An error from an `/api` route.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ApiError {
    #[schema(inline)]
    pub error: ApiErrorBody,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ApiErrorBody {
    pub code: Code,
    pub message: String,
    pub request_id: RequestId,
    /// The last lines of output from the server or build that failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

/// An error from any route outside `/api`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct V1Error {
    #[schema(inline)]
    pub error: V1ErrorBody,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct V1ErrorBody {
    pub code: Code,
    pub message: String,
    pub request_id: RequestId,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Deleted {
    pub id: String,
    pub deleted: bool,
}

impl Deleted {
    pub fn of(id: &str) -> Self {
        Self { id: id.into(), deleted: true }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct OptionalName {
    #[schema(min_length = 1, max_length = 100)]
    pub name: Option<String>,
}
