//! An App's commits and restores.

use std::io::{Seek, Write};

use anyhow::{Result, ensure};
use berm_core::checkpoints::{self, CheckpointKind, Label};
use berm_core::commits::{self, Commit};
use berm_core::events::{self, EventKind, Reason};
use berm_core::failure::{Code, Failure};
use berm_core::id::SandboxId;
use berm_core::jobs::{self, Ending, Job};
use berm_core::sandboxes::Sandbox;
use berm_core::secrets;
use berm_guest::protocol::Exit;

use super::git::{self, Git};
use super::guest::{Busy, Guest};
use super::{Tenancy, as_failure};
use crate::agent::content_of;

const RESTORE_MESSAGE: &str = "Save changes before restoring";
/// More than an App can store.
const PACK_LIMIT: usize = 1 << 30;

impl Tenancy<'_> {
    pub(super) async fn git<'g>(&self, guest: &'g Guest) -> Result<Git<'g>> {
        let secrets =
            fenced!(self.ledger, |db, sandbox| secrets::values(db, &self.host.key, &sandbox.id).await?)?;
        Ok(Git { agent: &guest.agent, secrets })
    }

    pub(super) async fn commit(
        &self,
        guest: &Guest,
        job: &Job,
        message: &str,
        created_by: &str,
    ) -> Result<()> {
        let busy = guest.busy();
        let head = self.git(guest).await?.commit("commit", message).await?;
        drop(busy);
        let (saved, label) = (self.save(guest).await?, Label::new(CheckpointKind::Auto));
        fenced!(self.ledger, |db, sandbox| {
            let backup = saved.record_if_new(db, sandbox, &label).await?;
            let commit = commits::record(db, &sandbox.owner_id.parse()?, &head, created_by, &backup).await?;
            jobs::end(db, job, Ending::success(sandbox, 200, &commit)?).await?
        })?;
        saved.committed();
        Ok(())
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
            fenced!(self.ledger, |db, sandbox| commits::get(db, &sandbox.owner_id, commit_id).await?)?;
        let git = self.git(guest).await?;
        let head = git.commit("commit-before-restore", RESTORE_MESSAGE).await?;
        let reset = as_failure(Code::RestoreFailed, self.reset(&git, &target).await)?;
        drop(busy);
        let (saved, label) = (self.save(guest).await?, Label::new(CheckpointKind::Auto));
        fenced!(self.ledger, |db, sandbox| {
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

    async fn reset(&self, git: &Git<'_>, target: &Commit) -> Result<()> {
        let reset = || git.run("reset", &target.commit_sha, None, Code::RestoreFailed);
        if as_failure(Code::RestoreFailed, reset().await)?.is_err() {
            // What goes wrong with the other guest must not end this one.
            let pack = self.pack_from_backup(target).await.map_err(|error| {
                Failure::new(
                    Code::RestoreFailed,
                    format!("The commit cannot be had from its backup: {error:#}"),
                )
            })?;
            git.run("unpack", "", Some(content_of(pack)), Code::RestoreFailed).await?;
            reset().await?;
        }
        Ok(())
    }

    /// For a commit that the App has removed from its repository. The host never reads a volume,
    /// so a second guest is started from the commit's backup.
    async fn pack_from_backup(&self, commit: &Commit) -> Result<std::fs::File> {
        struct Helper<'a>(&'a Tenancy<'a>, Sandbox);
        impl Drop for Helper<'_> {
            fn drop(&mut self) {
                self.0.host.volumes.remove(&self.1.id, self.1.epoch);
            }
        }
        let backup =
            fenced!(self.ledger, |db, sandbox| checkpoints::get(db, &sandbox.id, &commit.checkpoint_id)
                .await?)?;
        let helper = Helper(
            self,
            Sandbox { id: SandboxId::random(), manifest: Some(backup.manifest), ..self.sandbox.clone() },
        );
        let (guest, mut pack) = (self.try_start(&helper.1).await?, self.host.volumes.scratch_file()?);
        let (step, mut written) = (git::step("pack", &commit.commit_sha, PACK_LIMIT), true);
        let exit = guest
            .agent
            .exec(step, None, std::future::pending(), |piece| written &= pack.write_all(piece).is_ok())
            .await?;
        ensure!(written && matches!(exit, Exit::Code(0, _)), "Git could not pack it");
        pack.rewind()?;
        Ok(pack)
    }
}
