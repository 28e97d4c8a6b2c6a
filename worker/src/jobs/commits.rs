//! An App's commits and restores. Each commit is backed up by a checkpoint.

use std::fs::File;

use anyhow::Result;
use berm_core::apps::commits;
use berm_core::db::root_key::SecretValues;
use berm_core::engine::checkpoints::NewCheckpoint;
use berm_core::engine::events;
use berm_core::engine::jobs::{self, Job};
use berm_core::workflows::finish;
use berm_core::workflows::outcome::Outcome;
use berm_types::apps::Commit;
use berm_types::checkpoints::CheckpointKind;
use berm_types::events::{EventKind, Reason};
use berm_types::failure::{Code, Failure};

use super::context::JobContext;
use super::earlier_guest::EarlierGuest;
use crate::agent::content_of;
use crate::errors::catch_failure;
use crate::guest::git::Git;
use crate::guest::save_state::Writer;

pub(super) async fn commit(cx: &JobContext<'_>, job: &Job, message: &str, created_by: &str) -> Result<()> {
    let commit = commit_and_back_up(cx, message, created_by).await?;
    fenced!(cx.db, |db, _sandbox| finish::succeed(db, job, Outcome::Commit(commit.clone())).await?)
}

pub(super) async fn commit_and_back_up(
    cx: &JobContext<'_>,
    message: &str,
    created_by: &str,
) -> Result<Commit> {
    let writer = cx.guest.saves.writer();
    let heads = git(cx).await?.commit("commit", message).await?;
    drop(writer);

    let pending = cx.checkpointer().store_volume().await?;
    let label = NewCheckpoint::new(CheckpointKind::Auto);
    let commit = fenced!(cx.db, |db, sandbox| {
        let backup = pending.record_if_new(db, sandbox, &label).await?;
        commits::record(db, &sandbox.owner_id.parse()?, &heads, created_by, &backup).await?
    })?;
    pending.committed();
    Ok(commit)
}

/// Commits and backs up an App that is about to stop. The backup is made even if the commit fails.
pub async fn back_up_before_stop(cx: &JobContext<'_>, reason: Reason) -> Result<()> {
    let git = git(cx).await?;
    let writer = cx.guest.saves.writer();
    let heads = catch_failure(Code::CommitFailed, git.commit("commit-before-stop", "").await)?;
    drop(writer);

    let pending = cx.checkpointer().store_volume().await?;
    let label = NewCheckpoint::new(CheckpointKind::Auto);
    fenced!(cx.db, |db, sandbox| {
        let backup = pending.record_if_new(db, sandbox, &label).await?;
        match &heads {
            Ok(heads) => {
                commits::record(db, &sandbox.owner_id.parse()?, heads, commits::SYSTEM, &backup).await?;
            }
            Err(failure) => {
                events::record(db, &sandbox.id, EventKind::CommitFailed, reason, Some(&failure.message))
                    .await?;
            }
        }
    })?;
    pending.committed();
    Ok(())
}

/// Unsaved work is committed first, and that commit is listed even if the restore then fails.
pub(super) async fn restore(
    cx: &JobContext<'_>,
    job: &Job,
    commit_id: &str,
    writer: Option<Writer>,
) -> Result<()> {
    let target = fenced!(cx.db, |db, sandbox| commits::get(db, &sandbox.owner_id, commit_id).await?)?;
    let git = git(cx).await?;
    let find_commit = || git.run("find", &target.commit_sha, None, Code::RestoreFailed);
    retry_from_backup(cx, &git, &target, Code::RestoreFailed, find_commit).await?;

    let heads = git.commit("commit-before-restore", &target.commit_sha).await?;
    let reset = git.run("reset", &target.commit_sha, None, Code::RestoreFailed).await;
    let reset = catch_failure(Code::RestoreFailed, reset.map(drop))?;
    drop(writer);

    let pending = cx.checkpointer().store_volume().await?;
    let label = NewCheckpoint::new(CheckpointKind::Auto);
    fenced!(cx.db, |db, sandbox| {
        let backup = pending.record_if_new(db, sandbox, &label).await?;
        commits::record(db, &target.app_id, &heads, commits::SYSTEM, &backup).await?;
        if reset.is_ok() && jobs::is_unfinished(db, &job.id).await? {
            events::record(db, &sandbox.id, EventKind::Restored, Reason::Request, Some(commit_id)).await?;
            finish::succeed_with_owner(db, sandbox, job).await?;
        }
    })?;
    pending.committed();
    Ok(reset?)
}

pub(super) async fn git<'a>(cx: &JobContext<'a>) -> Result<Git<'a>> {
    Ok(Git { agent: &cx.guest.agent, secrets: cx.secrets().await? })
}

/// Runs a `step` that needs `commit`. The App may have removed that commit from its repository, so after a
/// failure the commit is fetched from its backup and the step is run again.
pub(super) async fn retry_from_backup<T, F: Future<Output = Result<T>>>(
    cx: &JobContext<'_>,
    git: &Git<'_>,
    commit: &Commit,
    code: Code,
    step: impl Fn() -> F,
) -> Result<T> {
    if let Ok(done) = catch_failure(code, step().await)? {
        return Ok(done);
    }
    // An error of the second guest must not end the App's own guest, so it becomes a plain failure.
    let pack = pack_from_backup(cx, commit).await;
    let pack = pack.map_err(|error| {
        Failure::new(code, format!("The commit cannot be had from its backup: {error:#}"))
    })?;

    let _writer = cx.guest.saves.writer();
    git.run("unpack", "", Some(content_of(pack)), code).await?;
    step().await
}

async fn pack_from_backup(cx: &JobContext<'_>, commit: &Commit) -> Result<File> {
    let manifest = fenced!(cx.db, |db, _sandbox| commits::backup_manifest(db, &commit.id).await?)?;
    let backup = EarlierGuest::start(cx, manifest).await?;
    let git = Git { agent: &backup.guest.agent, secrets: SecretValues::new() };
    git.run_into_file("pack", &commit.commit_sha, cx.host.volumes.scratch_file()).await
}
