//! A new Environment's first job: it sets up the default user, clones the repository, if any, and takes the
//! initial checkpoint.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berm_builds::template::ADD_USER_SCRIPT;
use berm_core::engine::checkpoints::NewCheckpoint;
use berm_core::engine::jobs::Job;
use berm_core::environments::{self, Setup, e2b, repositories};
use berm_core::workflows::finish;
use berm_net::interrupt::run_interruptible;
use berm_protocol::agent::{Exec, Exit};
use berm_protocol::files::Edit;
use berm_repositories::Cloned;
use berm_types::checkpoints::CheckpointKind;
use berm_types::environments::{Checkout, DEFAULT_WORKSPACE, GitCredentials};
use berm_types::failure::{Code, Failure};
use tokio::time::timeout;

use super::context::JobContext;
use crate::agent::content_of;
use crate::errors::catch_failure;

const SET_UP_LIMIT: Duration = Duration::from_secs(300);
const CLONE_LIMIT: Duration = Duration::from_secs(900);

/// If the worker shuts down during the clone, the job stays open for the next worker.
pub async fn initialize(cx: &JobContext<'_>, job: &Job) -> Result<()> {
    let (mut setup, login) = fenced!(cx.db, |db, sandbox| {
        (environments::setup(db, sandbox).await?, repositories::login(db, &cx.host.key, sandbox).await?)
    })?;
    if e2b::is_e2b_sandbox(cx.sandbox) {
        let exec = Exec { script: ADD_USER_SCRIPT.into(), ..Exec::default() };
        set_up(cx, exec, "The user `user` could not be added to the image.").await?;
    }
    give_away_workspace(cx, &setup).await?;
    if let Some(repository) = &mut setup.repository {
        let cloning = cx.host.shutdown.run_until_cancelled(clone_repository(cx, repository.clone(), login));
        let Some(cloned) = cloning.await else { return Ok(()) };
        let Cloned { archive, commit, notice } = cloned.map_err(|error| {
            Failure::new(Code::CloneFailed, format!("The repository was not cloned: {error:#}."))
        })?;
        repository.commit = commit;
        repository.notice = notice;
        let _writer = cx.guest.saves.writer();
        let import = Edit::Import { replace: true, touch: false, absolute: false };
        cx.guest.agent.edit(import, Some(content_of(archive))).await?;
    }

    let pending = cx.checkpointer().store_volume().await?;
    let initial = NewCheckpoint::new(CheckpointKind::Initial);
    fenced!(cx.db, |db, sandbox| {
        pending.record(db, sandbox, &initial).await?;
        if let Some(repository) = &setup.repository {
            repositories::record_clone(db, sandbox, repository).await?;
        }
        finish::complete_initialization(db, sandbox, job, &initial).await?
    })?;
    pending.committed();
    Ok(())
}

/// Gives the workspace to the default user. Files that are imported later take the workspace's owner.
async fn give_away_workspace(cx: &JobContext<'_>, setup: &Setup) -> Result<()> {
    let Some(user) = setup.new_workspace_owner(cx.sandbox) else { return Ok(()) };
    if setup.image_config.user.as_deref() == Some(user) {
        // The image has chosen the owners of any files in the workspace, so only the folder itself changes.
        let exec = Exec {
            script: ":".into(),
            user: Some(user.into()),
            folder: Some(DEFAULT_WORKSPACE.into()),
            ..Exec::default()
        };
        return set_up(cx, exec, "No command can run as the image's user.").await;
    }
    let unknown = format!(
        "`user` names no user of the image: there is none called {user:?}. \
         Leave `user` out, add the user with a Run, and set `user` afterwards."
    );
    let exec = Exec {
        script: r#"uid=$(id -u -- "$OWNER") && chown -R "$uid:$(id -g -- "$OWNER")" ."#.into(),
        env: vec![("OWNER".into(), user.into())],
        ..Exec::default()
    };
    set_up(cx, exec, &unknown).await
}

/// Runs a script of berm's own. `message` is for the client, if the script fails.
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

async fn clone_repository(
    cx: &JobContext<'_>,
    repository: Checkout,
    login: Option<GitCredentials>,
) -> Result<Cloned> {
    let settings = &cx.host.settings;
    let limits = berm_repositories::Limits {
        address_guard: settings.egress.address_guard(),
        mib: settings.clone_limit_mib.min(cx.sandbox.spec.resources.disk_mib as u64),
        folder: cx.host.volumes.scratch_folder(),
    };
    let cloning =
        run_interruptible(move |interrupt| berm_repositories::clone(&repository, login, &limits, interrupt));
    match timeout(CLONE_LIMIT, cloning).await {
        Ok(cloned) => cloned,
        Err(_) => bail!("it took over {} s", CLONE_LIMIT.as_secs()),
    }
}
