//! Turns a request for a Run into its row and its job's work.

use anyhow::Result;
use berm_types::environments::Harness;
use berm_types::failure::Failure;
use berm_types::id::{EnvironmentId, JobId, RunId, SessionId};
use berm_types::runs::NewRun;
use sqlx::PgConnection;

use super::work::{Script, TaskRun, Work};
use crate::db::root_key::RootKey;
use crate::engine::sandboxes::Sandbox;
use crate::environments::{self, Setup, presets, runs, sessions};

const DEFAULT_TIMEOUT_SECONDS: u32 = 600;

/// Inserts the Run. The caller must submit the work as the job `job`.
pub async fn record(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
    id: &RunId,
    job: &JobId,
    request: &NewRun,
    task: Option<TaskRun>,
) -> Result<Work> {
    let environment = sandbox.owner_id.parse()?;
    let script = script_of(request, environments::setup(db, sandbox).await?)?;
    let session = find_or_create_session(db, &environment, request).await?;
    let run = runs::NewRun {
        id,
        environment: &environment,
        job,
        session: session.as_ref(),
        command: request.command.as_deref(),
        prompt: request.prompt.as_deref(),
        stdin: request.stdin.as_deref(),
        secret_env: request.secret_env.as_ref(),
        separate_streams: request.separate_streams.unwrap_or(false),
        outlives_environment: task.is_some(),
    };
    runs::create(db, key, run).await?;
    Ok(Work::Run { id: id.clone(), script, task })
}

/// Builds the Run's script, with the harness and the defaults that the Environment has when the Run is accepted.
pub(super) fn script_of(request: &NewRun, setup: Setup) -> Result<Script, Failure> {
    let settings =
        setup.defaults.overridden_by(request.env.clone().unwrap_or_default(), request.user.clone());
    let command = match (&request.command, setup.harness) {
        (Some(command), _) => command.clone(),
        _ if request.prompt.is_none() => return Err(Failure::invalid("`command` or `prompt` is required.")),
        (None, Some(Harness { command: Some(command), .. })) => command,
        (None, Some(Harness { preset: Some(preset), .. })) => {
            presets::script(preset, settings.user.as_deref())?.into()
        }
        (None, _) => return Err(Failure::invalid("`prompt` needs a harness, and the Environment has none.")),
    };
    let timeout_seconds = request.timeout_seconds.and_then(|seconds| seconds.try_into().ok());
    Ok(Script {
        command,
        env: settings.env,
        user: settings.user,
        cwd: request.cwd.clone(),
        timeout_seconds: timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
    })
}

/// Returns the requested Session. A prompt without a Session gets a new one.
async fn find_or_create_session(
    db: &mut PgConnection,
    environment: &EnvironmentId,
    request: &NewRun,
) -> Result<Option<SessionId>> {
    match (&request.session_id, &request.prompt) {
        (Some(id), _) => Ok(Some(sessions::get(db, environment, id).await?.id)),
        (None, Some(_)) => {
            let id = SessionId::random();
            sessions::create(db, environment, &id, None).await?;
            Ok(Some(id))
        }
        (None, None) => Ok(None),
    }
}
