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

use super::EnvVars;
use crate::postgres::{self, Postgres};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A process that keeps dying is restarted no more often than this.
const MIN_RESTART_INTERVAL: Duration = Duration::from_secs(2);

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
    env_vars: EnvVars,
    postgres: Option<Postgres>,
    postgres_child: Option<Child>,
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

    fn spawn(&self, env_vars: &EnvVars, metrics: Option<SocketAddr>) -> Result<Child> {
        // Runs this same binary, even if a build has since replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("berm").arg(self.name()).envs(env_vars.iter().cloned()).stdin(Stdio::null());
        command.envs(metrics.map(|address| ("BERM_METRICS_LISTEN", address.to_string())));
        match self {
            Self::Api(listener) => {
                command.arg("--listen-on-stdin").stdin(OwnedFd::from(listener.try_clone()?))
            }
            Self::Scheduler => &mut command,
            Self::Worker(folder) => command.arg("--worker-dir").arg(folder),
        };
        // The child is killed if `berm dev` dies. Postgres stops then too, so a worker could not save its
        // sandboxes anyway. Its volumes stay on disk, and the next start recovers them.
        Ok(programs::spawn_with_death_signal(command, Signal::KILL)?)
    }
}

impl Processes {
    pub fn new(env_vars: EnvVars, postgres: Option<Postgres>) -> Self {
        Self { env_vars, postgres, postgres_child: None, roles: Vec::new() }
    }

    /// Starts the private Postgres and returns its URL, or returns `None` if an external database is used.
    pub async fn start_postgres(&mut self) -> Result<Option<String>> {
        let Some(postgres) = &self.postgres else { return Ok(None) };
        self.postgres_child = Some(postgres.start().await?);
        Ok(Some(postgres.url()))
    }

    pub fn start(&mut self, role: Role, metrics: Option<SocketAddr>) -> Result<()> {
        let child = role.spawn(&self.env_vars, metrics)?;
        self.roles.push(Process { role, metrics, child, started: Instant::now() });
        Ok(())
    }

    /// Whether every worker has registered. A process that exits during startup is an error, because a
    /// restart would fail in the same way.
    pub async fn are_ready(&mut self, pool: &PgPool) -> Result<bool> {
        let registered = workers::registered_pids(pool).await?;
        let mut ready = true;
        for Process { role, child, .. } in &mut self.roles {
            ensure!(child.try_wait()?.is_none(), "the {} did not start; the cause is above", role.name());
            if matches!(role, Role::Worker(_)) && !registered.contains(&child.id().cast_signed()) {
                ready = false;
            }
        }
        Ok(ready)
    }

    /// Restarts any process that exits. Returns only on an error.
    pub async fn supervise(&mut self) -> Result<()> {
        loop {
            sleep(POLL_INTERVAL).await;
            if let Err(error) = self.restart_postgres_if_dead().await {
                tracing::error!("{error:#}");
                sleep(MIN_RESTART_INTERVAL).await;
            }
            for process in
                self.roles.iter_mut().filter(|process| process.started.elapsed() > MIN_RESTART_INTERVAL)
            {
                if let Some(status) = process.child.try_wait()? {
                    tracing::warn!("the {} ended ({status}), and is restarted", process.role.name());
                    process.child = process.role.spawn(&self.env_vars, process.metrics)?;
                    process.started = Instant::now();
                }
            }
        }
    }

    async fn restart_postgres_if_dead(&mut self) -> Result<()> {
        if let Some(status) = self.postgres_child.as_mut().map(Child::try_wait).transpose()?.flatten() {
            tracing::warn!("Postgres ended ({status}), and is restarted");
            self.start_postgres().await?;
        }
        Ok(())
    }

    /// Stops the workers first, so that they can save their sandboxes and waiting clients get their replies.
    /// Once `force` is cancelled, every process but Postgres is killed instead.
    pub async fn stop(&mut self, force: CancellationToken) -> Result<()> {
        let (workers, others): (Vec<_>, Vec<_>) = std::mem::take(&mut self.roles)
            .into_iter()
            .partition(|process| matches!(process.role, Role::Worker(_)));
        if !workers.is_empty() {
            tracing::info!("saving all work; a second Ctrl-C gives that up");
            self.restart_postgres_if_dead().await.ok();
        }
        let saved =
            terminate(workers.into_iter().map(|process| process.child).collect(), Signal::TERM, &force)
                .await?;
        terminate(others.into_iter().map(|process| process.child).collect(), Signal::TERM, &force).await?;
        terminate(
            self.postgres_child.take().into_iter().collect(),
            postgres::STOP_SIGNAL,
            &CancellationToken::new(),
        )
        .await?;
        if !saved {
            bail!("a worker ended without saving; the next `berm dev` recovers from its volumes");
        }
        Ok(())
    }
}

/// Sends `signal` to the children that still run, waits for them, and returns whether all exited with 0.
async fn terminate(mut children: Vec<Child>, signal: Signal, force: &CancellationToken) -> Result<bool> {
    children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
    for child in &children {
        kill_process(Pid::from_child(child), signal)?;
    }
    let mut all_succeeded = true;
    for child in &mut children {
        while child.try_wait()?.is_none() {
            if force.is_cancelled() {
                child.kill()?;
            }
            sleep(POLL_INTERVAL / 5).await;
        }
        all_succeeded &= child.wait()?.success();
    }
    Ok(all_succeeded)
}
