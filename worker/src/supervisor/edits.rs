//! Jobs that change files in the working folder.

use anyhow::Result;
use berm_core::engine::jobs::{self, Ending, FileEdit, Job};
use berm_core::engine::sandboxes;
use berm_core::failure::{Code, Failure};
use berm_core::store::Object;
use berm_protocol::files::Edit;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::Supervisor;
use super::guest::Guest;

impl Supervisor<'_> {
    pub(super) async fn write(&self, guest: &Guest, job: &Job, file: &FileEdit, sha256: &str) -> Result<()> {
        let (path, conditions) = (file.path.clone(), file.conditions.clone());
        let size = self
            .upload(
                guest,
                job,
                Edit::Write { path, conditions, sha256: sha256.into(), repeated: job.attempts > 1 },
            )
            .await?;
        self.settle_edit(job, json!({ "path": file.path, "size": size })).await
    }

    pub(super) async fn delete_file(&self, guest: &Guest, job: &Job, file: &FileEdit) -> Result<()> {
        let edit = Edit::Delete {
            path: file.path.clone(),
            conditions: file.conditions.clone(),
            repeated: job.attempts > 1,
        };
        let size = guest.agent.edit(edit, None).await?;
        self.settle_edit(job, json!({ "path": file.path, "size": size })).await
    }

    pub(super) async fn import(&self, guest: &Guest, job: &Job, import: Edit) -> Result<()> {
        let files = self.upload(guest, job, import).await?;
        self.settle_edit(job, json!({ "files": files })).await
    }

    pub(super) async fn upload(&self, guest: &Guest, job: &Job, edit: Edit) -> Result<u64> {
        let unavailable = |error| anyhow::Error::from(Failure::new(Code::StoreUnavailable, error));
        let content = self.host.store.read(&Object::upload(&job.id), 0).await.map_err(unavailable)?;
        guest.agent.edit(edit, Some(content.map_err(unavailable).boxed())).await
    }

    async fn settle_edit(&self, job: &Job, body: Value) -> Result<()> {
        fenced!(self.fenced_db, |db, sandbox| {
            if jobs::is_open(db, job).await? {
                sandboxes::raise_revision(db, sandbox).await?;
                jobs::end(db, job, Ending::success(sandbox, 200, &body)?).await?;
            }
        })
    }
}
