//! Starts an App's server, for its preview or in production.

mod log;
mod log_buffer;
mod readiness;
mod recipe;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use berm_core::apps::servers::{self, Serve};
use berm_core::apps::{data, secrets};
use berm_core::engine::jobs::Job;
use berm_core::workflows::finish;
use berm_core::workflows::outcome::Outcome;
use berm_protocol::agent::{APP_DATA_DIR, Exec, Role, SERVER_PORT};
use berm_types::apps::Stage;
use berm_types::failure::Code;
use berm_types::runs::ExecStatus;
use tokio::time::sleep;

pub use self::log::{ServerLog, follow_log, with_log};
use self::recipe::Recipe;
use super::context::JobContext;
use super::exec;

/// For an install and a build together.
pub(super) const BUILD_LIMIT: Duration = Duration::from_secs(900);
const BUILD_OUTPUT_LIMIT: usize = 256 << 20;
/// How long production's open requests may go on before its server is ended. New requests wait meanwhile.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
const DRAIN_POLL_EVERY: Duration = Duration::from_millis(50);
/// Linux takes 2 MiB of arguments and variables, and the agent takes a message of 1 MiB.
const SECRETS_BYTES: usize = 900 << 10;

/// A preview installs again only once the command or a file that lists dependencies has changed.
const INSTALL_IF_NEEDED: &str = r#"
lists() {
  find . -maxdepth 5 \( -name node_modules -o -name '.?*' \) -prune -o -type f \( -name 'package*.json' -o -name '*.lock' \
    -o -name '*-lock.yaml' -o -name 'requirements*.txt' -o -name pyproject.toml \) -exec sha256sum {} + | sort
}
state() { { echo "$BERM_INSTALL"; ls -d node_modules .venv; lists; } 2>/dev/null | sha256sum; }
[ "$(state)" = "$(cat ~/.berm-installed 2>/dev/null)" ] || { bash -c "$BERM_INSTALL" && state >~/.berm-installed; }"#;

pub(super) async fn serve(cx: &JobContext<'_>, job: &Job, serve: &Serve) -> Result<()> {
    let stage = servers::stage_of(cx.sandbox);
    with_log(cx, failure_code(stage), start_unless_serving(cx, job, serve)).await?;
    fenced!(cx.db, |db, sandbox| match stage {
        Stage::Preview => finish::succeed(db, job, Outcome::Preview { host: serve.host.clone() }).await?,
        Stage::Production => finish::succeed_with_owner(db, sandbox, job).await?,
    })
}

async fn start_unless_serving(cx: &JobContext<'_>, job: &Job, serve: &Serve) -> Result<()> {
    if has_given_up_data(cx).await? {
        return Ok(());
    }
    let host = fenced!(cx.db, |_db, sandbox| sandbox.server_host.clone())?;
    let may_keep_server = !serve.restart && host.as_ref() == Some(&serve.host);
    if may_keep_server && log::fetch_output(cx).await? && cx.guest.agent.probe_server().await?.is_ok() {
        return Ok(());
    }
    end_server(cx).await?;
    let recipe = read_recipe(cx).await?;
    if let (Stage::Preview, Some(install)) = (servers::stage_of(cx.sandbox), &recipe.install) {
        let exec = Exec {
            script: INSTALL_IF_NEEDED.into(),
            env: vec![("BERM_INSTALL".into(), install.clone())],
            role: Role::UserWithServerAccess,
            timeout: BUILD_LIMIT,
            ..Exec::default()
        };
        run_build_step(cx, job, "install", exec).await?;
    }
    start(cx, job, &recipe, &serve.host).await
}

/// Restarts the server, so that it has the current Secrets. A command may be running beside this job, so
/// nothing is installed.
pub(super) async fn reload(cx: &JobContext<'_>, job: &Job) -> Result<()> {
    if let Some(host) = fenced!(cx.db, |_db, sandbox| sandbox.server_host.clone())?
        && !has_given_up_data(cx).await?
    {
        drain_requests(cx).await;
        let restarting = async {
            end_server(cx).await?;
            start(cx, job, &read_recipe(cx).await?, &host).await
        };
        with_log(cx, failure_code(servers::stage_of(cx.sandbox)), restarting).await?;
    }
    cx.succeed_with_owner(job).await
}

async fn has_given_up_data(cx: &JobContext<'_>) -> Result<bool> {
    fenced!(cx.db, |db, sandbox| data::is_given_up(db, sandbox).await?)
}

/// Lets production finish its open requests. The gateway must already be holding new requests back.
pub async fn drain_requests(cx: &JobContext<'_>) {
    if servers::stage_of(cx.sandbox) != Stage::Production {
        return;
    }
    let is_answering = || cx.host.rpc.guest(&cx.sandbox.id).is_some_and(|guest| guest.has_connections());
    let deadline = Instant::now() + DRAIN_LIMIT;
    while is_answering() && Instant::now() < deadline {
        sleep(DRAIN_POLL_EVERY).await;
    }
}

pub(super) async fn read_recipe(cx: &JobContext<'_>) -> Result<Recipe> {
    let berm_toml = cx.guest.agent.read_file("berm.toml").await?;
    let package_json = cx.guest.agent.read_file("package.json").await?;
    Recipe::of(berm_toml.as_deref(), package_json.as_deref())
}

/// Runs an install or a build as the App's user, without Secrets.
pub(super) async fn run_build_step(cx: &JobContext<'_>, job: &Job, name: &str, exec: Exec) -> Result<()> {
    log::begin_process(cx).await?;
    let exec = Exec { output_limit: BUILD_OUTPUT_LIMIT, ..exec };
    let ended =
        exec::execute(cx, job, exec, None, |_, piece| cx.state.server_log.buffer().push(piece)).await?;
    match (ended.status, ended.exit_code, ended.error) {
        (_, Some(0), _) => Ok(()),
        (ExecStatus::Cancelled | ExecStatus::Interrupted, _, Some(failure)) => Err(failure.into()),
        (_, _, Some(failure)) => bail!("The {name} failed. {failure}"),
        (_, Some(code), _) => bail!("The {name} exited with {code}."),
        _ => bail!(
            "The {name} did not end in time: installing and building may take {} s.",
            BUILD_LIMIT.as_secs()
        ),
    }
}

/// Returns once the server is ready for traffic. A server that runs but never becomes ready is left
/// running, because a dev server may yet recover from a mistake in a file.
pub(super) async fn start(cx: &JobContext<'_>, job: &Job, recipe: &Recipe, host: &str) -> Result<()> {
    let (name, command) = match servers::stage_of(cx.sandbox) {
        Stage::Preview => ("dev", &recipe.dev),
        Stage::Production => ("start", &recipe.start),
    };
    let Some(script) = command.clone() else {
        bail!("There is no `{name}` command in berm.toml, and no such script in package.json.")
    };
    let port_is_free = cx.guest.agent.probe_server().await?.is_err();
    ensure!(port_is_free, "Another process listens on port {SERVER_PORT}. End it first.");

    let secrets = fenced!(cx.db, |db, sandbox| {
        servers::record_start(db, sandbox, host).await?;
        secrets::values(db, &cx.host.key, sandbox.client_id()).await?
    })?;
    let secrets_bytes: usize = secrets.values().map(String::len).sum();
    ensure!(secrets_bytes <= SECRETS_BYTES, "A server takes at most {} KiB of Secrets.", SECRETS_BYTES >> 10);
    cx.state.server_log.buffer().begin(&secrets);

    let mut env: Vec<_> = secrets.into_iter().collect();
    env.push(("PORT".into(), SERVER_PORT.to_string()));
    env.push(("BERM_HOST".into(), host.into()));
    env.push(("BERM_DATA".into(), APP_DATA_DIR.into()));
    env.push(("__VITE_ADDITIONAL_SERVER_ALLOWED_HOSTS".into(), host.into()));
    cx.guest.agent.start_server(Exec { script, env, role: Role::Server, ..Exec::default() }).await?;
    readiness::wait(cx, job, host).await
}

async fn end_server(cx: &JobContext<'_>) -> Result<()> {
    cx.guest.agent.end_server().await?;
    log::fetch_output(cx).await?;
    log::begin_process(cx).await
}

fn failure_code(stage: Stage) -> Code {
    match stage {
        Stage::Preview => Code::PreviewFailed,
        Stage::Production => Code::ServerFailed,
    }
}
