//! Starting an App's server, for its preview or in production, and keeping its log.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berm_core::apps::commands::ExecStatus;
use berm_core::apps::servers::{self, Serve, Stage};
use berm_core::apps::{logs, secrets};
use berm_core::engine::jobs::{self, Ending, Job};
use berm_core::failure::{Code, Failure};
use berm_core::network::forwarding;
use berm_protocol::agent::{Exec, Role, SERVER_PORT};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use tokio::sync::{Mutex, watch};
use tokio::time::sleep;

use super::guest::Guest;
use super::journal::Journal;
use super::recipe::Recipe;
use super::{Supervisor, as_failure};

/// For an install and a build together.
pub const BUILD_LIMIT: Duration = Duration::from_secs(900);
const FETCH_EVERY: Duration = Duration::from_millis(250);
const PROBE_EVERY: Duration = Duration::from_millis(50);
/// How long production's requests may go on, while new ones wait, before its server is ended.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
const BUILD_OUTPUT_LIMIT: usize = 256 << 20;
/// Linux takes 2 MiB of arguments and variables, and the agent a message of 1 MiB.
const SECRETS_BYTES: usize = 900 << 10;

/// A preview installs again only once the command or a file that lists dependencies has changed.
const INSTALL_IF_NEEDED: &str = r#"
lists() {
  find . -maxdepth 5 \( -name node_modules -o -name '.?*' \) -prune -o -type f \( -name 'package*.json' -o -name '*.lock' \
    -o -name '*-lock.yaml' -o -name 'requirements*.txt' -o -name pyproject.toml \) -exec sha256sum {} + | sort
}
state() { { echo "$BERM_INSTALL"; ls -d node_modules .venv; lists; } 2>/dev/null | sha256sum; }
[ "$(state)" = "$(cat ~/.berm-installed 2>/dev/null)" ] || { bash -c "$BERM_INSTALL" && state >~/.berm-installed; }"#;

pub struct Server {
    journal: std::sync::Mutex<Journal>,
    /// Held from fetching output until it is in the log, so that lines keep their order.
    fetching: Mutex<()>,
    /// Whether there may be output to fetch.
    watched: watch::Sender<bool>,
}

impl Server {
    pub fn new(may_run: bool) -> Self {
        Self { journal: Default::default(), fetching: Mutex::new(()), watched: watch::Sender::new(may_run) }
    }

    fn journal(&self) -> std::sync::MutexGuard<'_, Journal> {
        self.journal.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Supervisor<'_> {
    pub(super) async fn serve(&self, guest: &Guest, job: &Job, serve: &Serve) -> Result<()> {
        let stage = Stage::of(&self.sandbox);
        let starting = async {
            let host = fenced!(self.fenced_db, |_db, sandbox| sandbox.server_host.clone())?;
            if !serve.restart
                && host.as_ref() == Some(&serve.host)
                && self.fetch_output(guest).await?
                && guest.agent.knock().await?.is_ok()
            {
                return Ok(());
            }
            self.end_server(guest).await?;
            let recipe = self.recipe(guest).await?;
            if let (Stage::Preview, Some(install)) = (stage, &recipe.install) {
                let exec = Exec {
                    script: INSTALL_IF_NEEDED.into(),
                    env: vec![("BERM_INSTALL".into(), install.clone())],
                    role: Role::Steward,
                    ..Exec::default()
                };
                self.step(guest, job, "install", exec, BUILD_LIMIT).await?;
            }
            self.start_server(guest, job, &recipe, &serve.host).await
        };
        self.explained(guest, failure_code(stage), starting).await?;
        fenced!(self.fenced_db, |db, sandbox| match stage {
            // The API makes a signed URL of this.
            Stage::Preview =>
                jobs::end(db, job, Ending::success(sandbox, 200, &serde_json::json!({ "host": serve.host }))?)
                    .await?,
            Stage::Production => jobs::succeed_with_owner(db, sandbox, job).await?,
        })
    }

    /// Starts the server again, so that it has the Secrets as they are now. A command may be
    /// running, so nothing is installed.
    pub(super) async fn reload(&self, guest: &Guest, job: &Job) -> Result<()> {
        let stage = Stage::of(&self.sandbox);
        if let Some(host) = fenced!(self.fenced_db, |_db, sandbox| sandbox.server_host.clone())? {
            self.await_requests().await;
            let restarting = async {
                self.end_server(guest).await?;
                self.start_server(guest, job, &self.recipe(guest).await?, &host).await
            };
            self.explained(guest, failure_code(stage), restarting).await?;
        }
        fenced!(self.fenced_db, |db, sandbox| jobs::succeed_with_owner(db, sandbox, job).await?)
    }

    /// Lets production finish the requests that it has. New ones must be waiting already.
    pub(super) async fn await_requests(&self) {
        let is_answering =
            || self.host.visits.door(&self.sandbox.id).is_some_and(|door| door.has_connections());
        let deadline = Instant::now() + DRAIN_LIMIT;
        while Stage::of(&self.sandbox) == Stage::Production && is_answering() && Instant::now() < deadline {
            sleep(PROBE_EVERY).await;
        }
    }

    async fn end_server(&self, guest: &Guest) -> Result<()> {
        guest.agent.end_server().await?;
        self.fetch_output(guest).await?;
        self.begin_journal().await
    }

    /// Keeps the log during `work`, and adds the last output to its failure.
    pub(super) async fn explained(
        &self,
        guest: &Guest,
        code: Code,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        self.server.watched.send_replace(true);
        let _busy = guest.busy();
        let done = as_failure(code, work.await)?;
        let running = self.fetch_output(guest).await?;
        if !running {
            self.server.journal().end();
        }
        let done = done.map_err(|failure| Failure { detail: Some(self.server.journal().tail()), ..failure });
        self.server.watched.send_replace(running);
        self.fetch_output(guest).await?;
        Ok(done?)
    }

    pub(super) async fn recipe(&self, guest: &Guest) -> Result<Recipe> {
        let (own, package) = (guest.agent.read("berm.toml").await?, guest.agent.read("package.json").await?);
        Recipe::of(own.as_deref(), package.as_deref())
    }

    async fn begin_journal(&self) -> Result<()> {
        let secrets =
            fenced!(self.fenced_db, |db, sandbox| secrets::values(db, &self.host.key, sandbox.client_id())
                .await?)?;
        self.server.journal().begin(&secrets);
        Ok(())
    }

    /// An install or a build. It runs as the App's user, without Secrets.
    pub(super) async fn step(
        &self,
        guest: &Guest,
        job: &Job,
        name: &str,
        exec: Exec,
        timeout: Duration,
    ) -> Result<()> {
        self.begin_journal().await?;
        let exec = Exec { timeout, output_limit: BUILD_OUTPUT_LIMIT, ..exec };
        let ended = self.execute(guest, job, exec, None, |piece| self.server.journal().push(piece)).await?;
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

    /// Returns once it is ready for traffic. One that runs and is not is left running, because a
    /// dev server may yet recover from a mistake in a file.
    pub(super) async fn start_server(
        &self,
        guest: &Guest,
        job: &Job,
        recipe: &Recipe,
        host: &str,
    ) -> Result<()> {
        let stage = Stage::of(&self.sandbox);
        let (name, command) =
            if stage == Stage::Preview { ("dev", &recipe.dev) } else { ("start", &recipe.start) };
        let script = command.clone().with_context(|| {
            format!("There is no `{name}` command in berm.toml, and no such script in package.json.")
        })?;
        ensure!(
            guest.agent.knock().await?.is_err(),
            "Another process listens on port {SERVER_PORT}. End it first."
        );
        let secrets = fenced!(self.fenced_db, |db, sandbox| {
            servers::note_start(db, sandbox, host).await?;
            secrets::values(db, &self.host.key, sandbox.client_id()).await?
        })?;
        ensure!(
            secrets.values().map(String::len).sum::<usize>() <= SECRETS_BYTES,
            "A server takes at most {} KiB of Secrets.",
            SECRETS_BYTES >> 10
        );
        self.server.journal().begin(&secrets);
        let port = SERVER_PORT.to_string();
        let own = [("PORT", &*port), ("BERM_HOST", host), ("__VITE_ADDITIONAL_SERVER_ALLOWED_HOSTS", host)];
        let env = secrets.into_iter().chain(own.map(|(name, value)| (name.into(), value.into()))).collect();
        guest.agent.start_server(Exec { script, env, role: Role::Server, ..Exec::default() }).await?;

        let (mut listens, mut answer) = (false, None);
        let probing = async {
            loop {
                match guest.agent.knock().await? {
                    Err(running) => ensure!(running, "The server exited before it was ready."),
                    Ok(()) if stage == Stage::Preview => return Ok(()),
                    Ok(()) => {
                        listens = true;
                        if let Ok(connection) = guest.agent.connect().await?
                            && let Ok(status) = probe(connection, host).await
                        {
                            if !status.is_server_error() {
                                return Ok(());
                            }
                            answer = Some(status);
                        }
                    }
                };
                sleep(PROBE_EVERY).await;
            }
        };
        let seconds = self.host.settings.server_seconds;
        let probed = tokio::select! {
            probed = self.host.lease.timeout(Duration::from_secs(seconds), probing) => probed,
            () = self.killed(job) => Some(Err(self.killing(job).into())),
        };
        let fault = match answer {
            Some(status) => format!("it answers `GET /` with {status}"),
            None if listens => "it does not answer `GET /`".into(),
            None => format!("nothing listens on port {SERVER_PORT}"),
        };
        probed.with_context(|| format!("The server was not ready after {seconds} s: {fault}."))?
    }

    /// Brings the log up to date, and tells whether the server runs.
    async fn fetch_output(&self, guest: &Guest) -> Result<bool> {
        let _fetching = self.server.fetching.lock().await;
        if !self.server.journal().has_begun() {
            self.begin_journal().await?;
        }
        let (running, output) = guest.agent.server_output().await?;
        self.server.journal().push(&output);
        let lines = self.server.journal().take_lines();
        if !lines.is_empty() {
            fenced!(self.fenced_db, |db, sandbox| logs::append(db, sandbox, &lines).await?)?;
        }
        Ok(running)
    }

    pub(super) async fn keep_log(&self, guest: &Guest) -> Result<Infallible> {
        loop {
            self.server.watched.subscribe().wait_for(|watched| *watched).await.ok();
            sleep(FETCH_EVERY).await;
            let mark = guest.activity.mark();
            if !self.fetch_output(guest).await? && mark == Some(guest.activity.count()) {
                self.server.journal().end();
                self.server.watched.send_replace(false);
                self.fetch_output(guest).await?;
            }
        }
    }
}

fn failure_code(stage: Stage) -> Code {
    if stage == Stage::Preview { Code::PreviewFailed } else { Code::ServerFailed }
}

async fn probe(connection: berm_protocol::link::Channel, host: &str) -> Result<hyper::StatusCode> {
    let (mut sender, connection) = forwarding::connect(connection).await?;
    let connection = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection));
    let request = hyper::Request::get("/").header(hyper::header::HOST, host).body(Empty::<Bytes>::new())?;
    let (head, mut body) = sender.send_request(request).await?.into_parts();
    let ending_well = async {
        while let Some(Ok(_)) = body.frame().await {}
        drop(sender);
        connection.await
    };
    tokio::time::timeout(Duration::from_secs(1), ending_well).await.ok();
    Ok(head.status)
}
