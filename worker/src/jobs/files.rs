//! Jobs that change files in the working folder.

use anyhow::Result;
use berm_core::engine::jobs::{self, Ending, FileEdit, Job};
use berm_core::engine::sandboxes;
use berm_core::failure::{Code, Failure};
use berm_core::store::Object;
use berm_protocol::files::Edit;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::context::JobContext;

pub async fn write(cx: &JobContext<'_>, job: &Job, file: &FileEdit, sha256: &str) -> Result<()> {
    let edit = Edit::Write {
        path: file.path.clone(),
        conditions: file.conditions.clone(),
        sha256: sha256.into(),
        repeated: job.attempts > 1,
    };
    let size = apply_upload(cx, job, edit).await?;
    finish(cx, job, json!({ "path": file.path, "size": size })).await
}

pub async fn delete(cx: &JobContext<'_>, job: &Job, file: &FileEdit) -> Result<()> {
    let edit = Edit::Delete {
        path: file.path.clone(),
        conditions: file.conditions.clone(),
        repeated: job.attempts > 1,
    };
    let size = cx.guest.agent.edit(edit, None).await?;
    finish(cx, job, json!({ "path": file.path, "size": size })).await
}

pub async fn import(cx: &JobContext<'_>, job: &Job, import: Edit) -> Result<()> {
    let files = apply_upload(cx, job, import).await?;
    finish(cx, job, json!({ "files": files })).await
}

/// Streams the job's upload from the store to the guest. Returns the size of a written file, or the number
/// of imported files.
pub async fn apply_upload(cx: &JobContext<'_>, job: &Job, edit: Edit) -> Result<u64> {
    let unavailable = |error| anyhow::Error::from(Failure::new(Code::StoreUnavailable, error));
    let content = cx.host.store.read(&Object::upload(&job.id), 0).await.map_err(unavailable)?;
    cx.guest.agent.edit(edit, Some(content.map_err(unavailable).boxed())).await
}

async fn finish(cx: &JobContext<'_>, job: &Job, body: Value) -> Result<()> {
    fenced!(cx.db, |db, sandbox| {
        if jobs::is_open(db, job).await? {
            sandboxes::raise_revision(db, sandbox).await?;
            jobs::end(db, job, Ending::success(sandbox, 200, &body)?).await?;
        }
    })
}
