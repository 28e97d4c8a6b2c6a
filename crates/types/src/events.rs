//! Sandbox events: what happened, and the reason.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::EventId;

string_enum! {
    EventKind {
        Created,
        Starting,
        Running,
        Paused,
        /// The paused guest's memory was written to disk.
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
        Idle,
        RunEnded,
        /// Another sandbox needed the memory.
        Capacity,
        /// Preempted, because another account had waited too long for a worker.
        Turn,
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
