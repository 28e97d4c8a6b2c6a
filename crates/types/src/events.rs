//! Sandbox events: what happened, and the reason.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::{EventId, ProjectId};

/// The media type that asks for a stream of server-sent events.
pub const EVENT_STREAM: &str = "text/event-stream";

string_enum! {
    EventKind {
        Created,
        Starting,
        Running,
        Paused,
        /// The paused guest's memory was stored, and the guest has ended.
        Hibernated,
        Stopping,
        Stopped,
        Failed,
        /// The guest ended unexpectedly. Its processes were lost, but no files were lost.
        ColdRestart,
        /// The guest ended unexpectedly, and writes since the last checkpoint may be gone.
        StateLost,
        CommitFailed,
        /// The event's message is the id of the commit or checkpoint.
        Restored,
        RolledBack,
        /// The event's message is the refused host name or address, with the port if there is one.
        EgressRefused,
    }
}

string_enum! {
    Reason {
        Request,
        Fork,
        Rollback,
        /// A checkpoint or a fork needed the guest's memory.
        Checkpoint,
        Idle,
        RunEnded,
        /// Another sandbox needed the memory.
        Capacity,
        /// Preempted, because another account had waited too long for a worker.
        Turn,
        /// A read had woken the sandbox, and its account has no credit.
        NoCredit,
        Drain,
        Shutdown,
        Recovery,
        StartFailed,
        CheckpointFailed,
        WorkerLost,
        WorkerRestarted,
        GuestLost,
        VolumeDamaged,
        WorkerDiskFull,
        DatabaseRestored,
        HibernationFailed,
        MemoryImageUnusable,
        Policy,
        PrivateAddress,
        /// TLS or HTTP named a different host from the one that the guest connected to.
        NameMismatch,
        ConnectionLimit,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AppEvent {
    pub id: EventId,
    pub kind: EventKind,
    pub reason: Reason,
    pub message: Option<String>,
    pub created_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct EnvironmentEvent {
    pub id: EventId,
    pub kind: EventKind,
    pub reason: Reason,
    pub message: Option<String>,
    pub created_at: DateTime<Utc>,
}

/// An event of an account. This is also the body of a webhook's request.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AccountEvent {
    pub id: EventId,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    /// Such as `environment.paused` or `run.finished`.
    #[serde(rename = "type")]
    pub event_type: String,
    /// The App, Environment or build that the event belongs to.
    pub resource_id: String,
    pub project_id: Option<ProjectId>,
    /// The details, which depend on the type.
    #[schema(value_type = Object)]
    pub data: serde_json::Value,
    pub created_at: DateTime<Utc>,
}

/// Whether `pattern` is the type of some events, or the first part of such a type with `.*`.
pub fn is_event_pattern(pattern: &str) -> bool {
    match pattern.split_once('.') {
        Some(("run" | "build" | "batch" | "deployment", "finished" | "*")) => true,
        Some(("environment" | "app" | "deployment", name)) => {
            let is_lifecycle = name.parse().is_ok_and(|kind: EventKind| kind != EventKind::EgressRefused);
            is_lifecycle || matches!(name, "deleted" | "*")
        }
        _ => false,
    }
}
