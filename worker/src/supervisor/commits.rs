//! An App's commits and restores.

use anyhow::Result;
use berm_core::apps::commits::{self, Commit};
use berm_core::apps::secrets;
use berm_core::engine::checkpoints::{self, CheckpointKind, Label};
use berm_core::engine::events::{self, EventKind, Reason};
use berm_core::engine::jobs::{self, Ending, Job};
use berm_core::engine::sandboxes::Sandbox;
use berm_core::failure::{Code, Failure};
use berm_core::id::SandboxId;

use super::activity::Busy;
use super::git::Git;
use super::guest::Guest;
use super::{Supervisor, as_failure};
use crate::agent::content_of;

impl Supervisor<'_> {
    pub(super) async fn git<'g>(&self, guest: &'g Guest) -> Result<Git<'g>> {
        let secrets =
            fenced!(self.fenced_db, |db, sandbox| secrets::values(db, &self.host.key, &sandbox.owner_id)
                .await?)?;
        Ok(Git { agent: &guest.agent, secrets })
    }

    pub(super) async fn commit(
        &self,
        guest: &Guest,
        job: &Job,
        message: &str,
        created_by: &str,
    ) -> Result<()> {
        let commit = self.commit_and_back_up(guest, message, created_by).await?;
        fenced!(self.fenced_db, |db, sandbox| jobs::end(db, job, Ending::success(sandbox, 200, &commit)?)
            .await?)
    }

    pub(super) async fn commit_and_back_up(
        &self,
        guest: &Guest,
        message: &str,
        created_by: &str,
    ) -> Result<Commit> {
        let busy = guest.busy();
        let head = self.git(guest).await?.commit("commit", message).await?;
        drop(busy);
        let (saved, label) = (self.save(guest).await?, Label::new(CheckpointKind::Auto));
        let commit = fenced!(self.fenced_db, |db, sandbox| {
            let backup = saved.record_if_new(db, sandbox, &label).await?;
            commits::record(db, &sandbox.owner_id.parse()?, &head, created_by, &backup).await?
        })?;
        saved.committed();
        Ok(commit)
    }

    /// The unsaved work is listed as a commit even if the restore then fails.
    pub(super) async fn restore(
        &self,
        guest: &Guest,
        job: &Job,
        commit_id: &str,
        busy: Option<Busy<'_>>,
    ) -> Result<()> {
        let target =
            fenced!(self.fenced_db, |db, sandbox| commits::get(db, &sandbox.owner_id, commit_id).await?)?;
        let git = self.git(guest).await?;
        let find = || git.run("find", &target.commit_sha, None, Code::RestoreFailed);
        self.with_commit(guest, &git, &target, Code::RestoreFailed, find).await?;
        let head = git.commit("commit-before-restore", &target.commit_sha).await?;
        let reset = as_failure(
            Code::RestoreFailed,
            git.run("reset", &target.commit_sha, None, Code::RestoreFailed).await.map(drop),
        )?;
        drop(busy);
        let (saved, label) = (self.save(guest).await?, Label::new(CheckpointKind::Auto));
        fenced!(self.fenced_db, |db, sandbox| {
            let backup = saved.record_if_new(db, sandbox, &label).await?;
            commits::record(db, &target.app_id, &head, commits::SYSTEM, &backup).await?;
            if reset.is_ok() && jobs::is_open(db, job).await? {
                events::record(db, &sandbox.id, EventKind::Restored, Reason::Request, Some(commit_id))
                    .await?;
                jobs::succeed_with_owner(db, sandbox, job).await?;
            }
        })?;
        saved.committed();
        Ok(reset?)
    }

    /// Tries `step`, and if that fails, again once the commit has been fetched from its backup.
    pub(super) async fn with_commit<T, F: Future<Output = Result<T>>>(
        &self,
        guest: &Guest,
        git: &Git<'_>,
        commit: &Commit,
        code: Code,
        step: impl Fn() -> F,
    ) -> Result<T> {
        if let Ok(done) = as_failure(code, step().await)? {
            return Ok(done);
        }
        // What goes wrong with the other guest must not end this one.
        let pack = self.pack_from_backup(commit).await;
        let pack = pack.map_err(|error| {
            Failure::new(code, format!("The commit cannot be had from its backup: {error:#}"))
        })?;
        let _busy = guest.busy();
        git.run("unpack", "", Some(content_of(pack)), code).await?;
        step().await
    }

    /// For a commit that the App has removed from its repository. The host never reads a volume,
    /// so a second guest is started from the commit's backup.
    async fn pack_from_backup(&self, commit: &Commit) -> Result<std::fs::File> {
        struct Helper<'a>(&'a Supervisor<'a>, Sandbox);
        impl Drop for Helper<'_> {
            fn drop(&mut self) {
                self.0.host.volumes.remove(&self.1.id, self.1.epoch);
            }
        }
        let backup =
            fenced!(self.fenced_db, |db, sandbox| checkpoints::get(db, &sandbox.id, &commit.checkpoint_id)
                .await?)?;
        let helper = Helper(
            self,
            Sandbox { id: SandboxId::random(), manifest: Some(backup.manifest), ..self.sandbox.clone() },
        );
        let guest = self.try_start(&helper.1).await?;
        let git = Git { agent: &guest.agent, secrets: Default::default() };
        git.run_into_file("pack", &commit.commit_sha, self.host.volumes.scratch_file()).await
    }
}
