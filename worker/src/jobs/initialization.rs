//! A new Environment's first job: it sets up the default user, clones the repository, if any, and takes the
//! initial checkpoint.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berm_core::engine::checkpoints::NewCheckpoint;
use berm_core::engine::jobs::Job;
use berm_core::environments::{self, e2b};
use berm_core::workflows::finish;
use berm_protocol::agent::{Exec, Exit};
use berm_protocol::files::Edit;
use berm_types::checkpoints::CheckpointKind;
use berm_types::environments::Repository;
use berm_types::failure::{Code, Failure};
use tokio::time::timeout;

use super::context::JobContext;
use crate::agent::content_of;
use crate::errors::catch_failure;

const SET_UP_LIMIT: Duration = Duration::from_secs(300);
const CLONE_LIMIT: Duration = Duration::from_secs(900);

/// If the worker shuts down during the clone, the job stays open for the next worker.
pub async fn initialize(cx: &JobContext<'_>, job: &Job) -> Result<()> {
    let setup = fenced!(cx.db, |db, sandbox| environments::setup(db, sandbox).await?)?;
    if e2b::is_e2b_sandbox(cx.sandbox) {
        let exec = Exec { script: include_str!("add_e2b_user.sh").into(), ..Exec::default() };
        set_up(cx, exec, "The user `user` could not be added to the image.").await?;
    }
    if let Some(user) = setup.defaults.user {
        give_workspace_to(cx, user).await?;
    }
    if let Some(repository) = setup.repository {
        let cloning = cx.host.shutdown.run_until_cancelled(clone_repository(cx, repository));
        let Some(cloned) = cloning.await else { return Ok(()) };
        let archive = cloned.map_err(|error| {
            Failure::new(Code::CloneFailed, format!("The repository was not cloned: {error:#}."))
        })?;
        let _writer = cx.guest.saves.writer();
        let import = Edit::Import { replace: true, touch: false, absolute: false };
        cx.guest.agent.edit(import, Some(content_of(archive))).await?;
    }

    let pending = cx.checkpointer().store_volume().await?;
    let label = NewCheckpoint::new(CheckpointKind::Initial);
    fenced!(cx.db, |db, sandbox| {
        pending.record(db, sandbox, &label).await?;
        environments::finish_initialization(db, sandbox, &label.id).await?;
        finish::succeed_with_owner(db, sandbox, job).await?
    })?;
    pending.committed();
    Ok(())
}

/// Files that are imported later take the owner of the working folder.
async fn give_workspace_to(cx: &JobContext<'_>, user: String) -> Result<()> {
    let unknown = format!(
        "`user` names no user of the image: there is none called {user:?}. \
         Leave `user` out, add the user with a Run, and set `user` afterwards."
    );
    let exec = Exec {
        script: r#"uid=$(id -u -- "$OWNER") && chown -R "$uid:$(id -g -- "$OWNER")" ."#.into(),
        env: vec![("OWNER".into(), user)],
        ..Exec::default()
    };
    set_up(cx, exec, &unknown).await
}

/// Runs a script of berm's own as root. `message` is for the client, if the script fails.
async fn set_up(cx: &JobContext<'_>, exec: Exec, message: &str) -> Result<()> {
    let _writer = cx.guest.saves.writer();
    let exec = Exec { timeout: SET_UP_LIMIT, ..exec };
    let exit = cx.guest.agent.exec(exec, None, std::future::pending(), |_, _| {}).await;
    ensure!(
        catch_failure(Code::ExecFailed, exit)?? == Exit::Code(0, None),
        Failure::new(Code::ExecFailed, message)
    );
    Ok(())
}

/// Tells the cloning thread to stop, once nothing waits for it any longer.
#[derive(Default)]
struct InterruptOnDrop(Arc<AtomicBool>);

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Returns the clone as an archive.
async fn clone_repository(cx: &JobContext<'_>, repository: Repository) -> Result<File> {
    let settings = &cx.host.settings;
    let limits = berm_repositories::Limits {
        address_guard: settings.address_guard(),
        mib: settings.clone_limit_mib.min(cx.sandbox.spec.resources.disk_mib as u64),
        folder: cx.host.volumes.scratch_folder(),
    };
    let interrupt = InterruptOnDrop::default();
    let is_interrupted = interrupt.0.clone();
    let cloning =
        tokio::task::spawn_blocking(move || berm_repositories::clone(&repository, &limits, &is_interrupted));
    match timeout(CLONE_LIMIT, cloning).await {
        Ok(cloned) => cloned?,
        Err(_) => bail!("it took over {} s", CLONE_LIMIT.as_secs()),
    }
}
