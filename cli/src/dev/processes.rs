//! The child processes of `berm dev`: starting them, restarting any that die, and ending them in
//! an order that loses nothing.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use berm_core::engine::workers;
use berm_worker::sys::programs;
use rustix::process::{Pid, Signal, kill_process};
use sqlx::PgPool;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Variables;
use crate::postgres::{self, Postgres};

const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A process that keeps dying is restarted no more often than this.
const RESTART_EVERY: Duration = Duration::from_secs(2);

pub enum Role {
    /// `berm dev` keeps the socket, so requests wait while the API restarts.
    Api(TcpListener),
    Scheduler,
    Worker(PathBuf),
}

struct Process {
    role: Role,
    metrics: Option<SocketAddr>,
    child: Child,
    started: Instant,
}

pub struct Processes {
    variables: Variables,
    postgres: Option<Postgres>,
    server: Option<Child>,
    roles: Vec<Process>,
}

impl Role {
    fn name(&self) -> &'static str {
        match self {
            Self::Api(_) => "api",
            Self::Scheduler => "scheduler",
            Self::Worker(_) => "worker",
        }
    }

    fn spawn(&self, variables: &Variables, metrics: Option<SocketAddr>) -> Result<Child> {
        // This very program, even if a build has replaced its file since.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("berm").arg(self.name()).envs(variables.iter().cloned()).stdin(Stdio::null());
        command.envs(metrics.map(|address| ("BERM_METRICS_LISTEN", address.to_string())));
        match self {
            Self::Api(listener) => {
                command.arg("--listen-on-stdin").stdin(OwnedFd::from(listener.try_clone()?))
            }
            Self::Scheduler => &mut command,
            Self::Worker(folder) => command.arg("--worker-dir").arg(folder),
        };
        // Without Postgres a worker could not save anyway. Its volumes wait on disk for the next.
        Ok(programs::spawn_tied(command, Signal::KILL)?)
    }
}

impl Processes {
    pub fn new(variables: Variables, postgres: Option<Postgres>) -> Self {
        Self { variables, postgres, server: None, roles: Vec::new() }
    }

    /// Returns the URL of the private Postgres, if there is to be one.
    pub async fn start_postgres(&mut self) -> Result<Option<String>> {
        let Some(postgres) = &self.postgres else { return Ok(None) };
        self.server = Some(postgres.start().await?);
        Ok(Some(postgres.url()))
    }

    pub fn start(&mut self, role: Role, metrics: Option<SocketAddr>) -> Result<()> {
        let child = role.spawn(&self.variables, metrics)?;
        self.roles.push(Process { role, metrics, child, started: Instant::now() });
        Ok(())
    }

    /// Whether each worker has registered. A role that dies this early would only die again.
    pub async fn are_ready(&mut self, pool: &PgPool) -> Result<bool> {
        let registered = workers::registered_pids(pool).await?;
        let mut ready = true;
        for Process { role, child, .. } in &mut self.roles {
            ensure!(child.try_wait()?.is_none(), "the {} did not start; the cause is above", role.name());
            ready &= !matches!(role, Role::Worker(_)) || registered.contains(&child.id().cast_signed());
        }
        Ok(ready)
    }

    pub async fn supervise(&mut self) -> Result<()> {
        loop {
            sleep(CHECK_EVERY).await;
            if let Err(error) = self.keep_postgres().await {
                tracing::error!("{error:#}");
                sleep(RESTART_EVERY).await;
            }
            for process in self.roles.iter_mut().filter(|process| process.started.elapsed() > RESTART_EVERY) {
                if let Some(status) = process.child.try_wait()? {
                    tracing::warn!("the {} ended ({status}), and is restarted", process.role.name());
                    process.child = process.role.spawn(&self.variables, process.metrics)?;
                    process.started = Instant::now();
                }
            }
        }
    }

    async fn keep_postgres(&mut self) -> Result<()> {
        if let Some(status) = self.server.as_mut().map(Child::try_wait).transpose()?.flatten() {
            tracing::warn!("Postgres ended ({status}), and is restarted");
            self.start_postgres().await?;
        }
        Ok(())
    }

    /// Workers go first, so that they can save and waiting clients get their answers. Once
    /// `hurry` is cancelled they are killed instead.
    pub async fn stop(&mut self, hurry: CancellationToken) -> Result<()> {
        let (workers, others): (Vec<_>, Vec<_>) = std::mem::take(&mut self.roles)
            .into_iter()
            .partition(|process| matches!(process.role, Role::Worker(_)));
        if !workers.is_empty() {
            tracing::info!("saving all work; a second Ctrl-C gives that up");
            self.keep_postgres().await.ok();
        }
        let saved =
            end(workers.into_iter().map(|process| process.child).collect(), Signal::TERM, &hurry).await?;
        end(others.into_iter().map(|process| process.child).collect(), Signal::TERM, &hurry).await?;
        end(self.server.take().into_iter().collect(), postgres::STOP_SIGNAL, &CancellationToken::new())
            .await?;
        if !saved {
            bail!("a worker ended without saving; the next `berm dev` recovers from its volumes");
        }
        Ok(())
    }
}

/// Returns whether all that were still running ended well.
async fn end(mut children: Vec<Child>, signal: Signal, hurry: &CancellationToken) -> Result<bool> {
    children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
    children.iter().try_for_each(|child| kill_process(Pid::from_child(child), signal))?;
    let mut all_well = true;
    for child in &mut children {
        while child.try_wait()?.is_none() {
            if hurry.is_cancelled() {
                child.kill()?;
            }
            sleep(CHECK_EVERY / 5).await;
        }
        all_well &= child.wait()?.success();
    }
    Ok(all_well)
}
