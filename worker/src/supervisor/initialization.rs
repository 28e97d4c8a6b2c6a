//! A new Environment's repository and initial checkpoint.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_core::engine::checkpoints::{CheckpointKind, Label};
use berm_core::engine::jobs::{self, Job};
use berm_core::environments::{self, Repository};
use berm_core::failure::{Code, Failure};
use berm_protocol::files::Edit;

use super::Supervisor;
use super::guest::Guest;
use crate::agent::content_of;

const CLONE_LIMIT: Duration = Duration::from_secs(900);

/// Ends a clone that is no longer waited for.
#[derive(Default)]
struct Interrupt(Arc<AtomicBool>);

impl Drop for Interrupt {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Supervisor<'_> {
    /// If the worker shuts down during the clone, the job stays open for the next.
    pub(super) async fn initialize(&self, guest: &Guest, job: &Job) -> Result<()> {
        if let Some(repository) =
            fenced!(self.fenced_db, |db, sandbox| environments::setup(db, sandbox).await?.repository)?
        {
            let Some(cloned) =
                self.host.shutdown.run_until_cancelled(self.clone_repository(repository)).await
            else {
                return Ok(());
            };
            let archive = cloned.map_err(|error| {
                Failure::new(Code::CloneFailed, format!("The repository was not cloned: {error:#}."))
            })?;
            let _busy = guest.busy();
            guest.agent.edit(Edit::Import { replace: true, touch: false }, Some(content_of(archive))).await?;
        }
        let (saved, label) = (self.save(guest).await?, Label::new(CheckpointKind::Initial));
        fenced!(self.fenced_db, |db, sandbox| {
            saved.record(db, sandbox, &label).await?;
            environments::finish_initialization(db, sandbox, &label.id).await?;
            jobs::succeed_with_owner(db, sandbox, job).await?
        })?;
        saved.committed();
        Ok(())
    }

    async fn clone_repository(&self, repository: Repository) -> Result<std::fs::File> {
        let (settings, interrupt) = (&self.host.settings, Interrupt::default());
        let limits = berm_repositories::Limits {
            outlet: settings.outlet(),
            mib: settings.clone_limit_mib.min(self.sandbox.spec.resources.disk_mib as u64),
            folder: self.host.volumes.scratch_folder(),
        };
        let interrupted = interrupt.0.clone();
        let cloning =
            tokio::task::spawn_blocking(move || berm_repositories::clone(&repository, &limits, &interrupted));
        let late = || format!("it took over {} s", CLONE_LIMIT.as_secs());
        tokio::time::timeout(CLONE_LIMIT, cloning).await.ok().with_context(late)??
    }
}
