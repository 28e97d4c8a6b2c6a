//! Jobs that change files.

use anyhow::Result;
use berm_core::engine::jobs::{self, Job};
use berm_core::engine::sandboxes;
use berm_core::workflows::finish;
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::work::FileEdit;
use berm_protocol::files::Edit;
use berm_protocol::filesystem::PathChange;
use berm_storage::Object;
use berm_types::failure::{Code, Failure};
use berm_types::files::{Edited, Imported};
use berm_types::id::JobId;
use futures::{StreamExt, TryStreamExt};

use super::context::JobContext;
use crate::agent::Content;
use crate::errors::catch_failure;

pub async fn write(cx: &JobContext<'_>, job: &Job, file: &FileEdit, sha256: &str) -> Result<()> {
    let edit = Edit::Write {
        path: file.path.clone(),
        conditions: file.conditions.clone(),
        sha256: sha256.into(),
        is_retry: job.attempts > 1,
    };
    let size = apply_upload(cx, job, edit).await?;
    record_edit(cx, job, Outcome::File(Edited { path: file.path.clone(), size })).await
}

pub async fn delete(cx: &JobContext<'_>, job: &Job, file: &FileEdit) -> Result<()> {
    let edit = Edit::Delete {
        path: file.path.clone(),
        conditions: file.conditions.clone(),
        is_retry: job.attempts > 1,
    };
    let size = cx.guest.agent.edit(edit, None).await?;
    record_edit(cx, job, Outcome::File(Edited { path: file.path.clone(), size })).await
}

pub async fn import(cx: &JobContext<'_>, job: &Job, import: Edit) -> Result<()> {
    let files = apply_upload(cx, job, import).await?;
    record_edit(cx, job, Outcome::Import(Imported { files })).await
}

pub async fn change_paths(cx: &JobContext<'_>, job: &Job, user: &str, change: &PathChange) -> Result<()> {
    let content = match change {
        PathChange::Write { .. } => Some(read_upload(cx, &job.id).await?),
        _ => None,
    };
    let changed = cx.guest.agent.change_paths(user.into(), change.clone(), job.attempts > 1, content).await;
    record_edit(cx, job, Outcome::Entries(catch_failure(Code::InvalidPath, changed)??)).await
}

/// Streams the job's upload from the store to the guest. Returns the size of a written file, or the number
/// of imported files.
pub async fn apply_upload(cx: &JobContext<'_>, job: &Job, edit: Edit) -> Result<u64> {
    cx.guest.agent.edit(edit, Some(read_upload(cx, &job.id).await?)).await
}

pub async fn read_upload(cx: &JobContext<'_>, job: &JobId) -> Result<Content> {
    let unavailable = |error| anyhow::Error::from(Failure::new(Code::StoreUnavailable, error));
    let upload = Object::upload(&cx.sandbox.account_id, job);
    let content = cx.host.store.read(&upload, 0).await.map_err(unavailable)?;
    Ok(content.map_err(unavailable).boxed())
}

async fn record_edit(cx: &JobContext<'_>, job: &Job, outcome: Outcome) -> Result<()> {
    fenced!(cx.db, |db, sandbox| {
        if jobs::is_unfinished(db, &job.id).await? {
            sandboxes::raise_revision(db, sandbox).await?;
            finish::succeed(db, job, outcome.clone()).await?;
        }
    })
}
