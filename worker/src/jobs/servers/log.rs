//! Copies what an App's installs, builds and server print into the App's log.

use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_core::apps::logs;
use berm_types::failure::{Code, Failure};
use tokio::sync::watch;
use tokio::time::sleep;

use super::log_buffer::LogBuffer;
use crate::errors::catch_failure;
use crate::jobs::context::JobContext;

const FETCH_EVERY: Duration = Duration::from_millis(250);

pub struct ServerLog {
    buffer: Mutex<LogBuffer>,
    /// Held from fetching output until it is in the log, so that lines keep their order.
    fetching: tokio::sync::Mutex<()>,
    may_have_output: watch::Sender<bool>,
}

impl ServerLog {
    pub fn new(server_may_run: bool) -> Self {
        Self {
            buffer: Mutex::default(),
            fetching: Default::default(),
            may_have_output: watch::Sender::new(server_may_run),
        }
    }

    pub(super) fn buffer(&self) -> MutexGuard<'_, LogBuffer> {
        self.buffer.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Keeps the log current while the guest runs.
pub async fn follow_log(cx: &JobContext<'_>) -> Result<Infallible> {
    let log = &cx.state.server_log;
    let quiet_generation = || cx.guest.saves.state().quiet_generation();
    loop {
        log.may_have_output.subscribe().wait_for(|may_have| *may_have).await.ok();
        sleep(FETCH_EVERY).await;

        let before = quiet_generation();
        let server_runs = fetch_output(cx).await?;
        // A job that was active meanwhile may be about to start the server.
        let no_job_was_active = before.is_some() && before == quiet_generation();
        if !server_runs && no_job_was_active {
            log.buffer().end();
            log.may_have_output.send_replace(false);
            fetch_output(cx).await?;
        }
    }
}

/// Runs `work` with its output logged. If it fails, the failure gets `code` and the last lines of output.
pub async fn with_log(cx: &JobContext<'_>, code: Code, work: impl Future<Output = Result<()>>) -> Result<()> {
    let log = &cx.state.server_log;
    log.may_have_output.send_replace(true);
    let _writer = cx.guest.saves.writer();
    let result = catch_failure(code, work.await)?;

    let server_runs = fetch_output(cx).await?;
    if !server_runs {
        log.buffer().end();
    }
    let result = result.map_err(|failure| Failure { detail: Some(log.buffer().tail()), ..failure });
    log.may_have_output.send_replace(server_runs);
    fetch_output(cx).await?;
    Ok(result?)
}

/// Makes the buffer ready for the output of a new process, to be masked with the current Secrets.
pub async fn begin_process(cx: &JobContext<'_>) -> Result<()> {
    let secrets = cx.secrets().await?;
    cx.state.server_log.buffer().begin(&secrets);
    Ok(())
}

/// Brings the log up to date. Returns whether the server runs.
pub async fn fetch_output(cx: &JobContext<'_>) -> Result<bool> {
    let log = &cx.state.server_log;
    let _fetching = log.fetching.lock().await;
    if !log.buffer().has_begun() {
        begin_process(cx).await?;
    }
    let server = cx.guest.agent.server_output().await?;
    log.buffer().push(&server.output);
    let lines = log.buffer().take_lines();
    if !lines.is_empty() {
        fenced!(cx.db, |db, sandbox| logs::append(db, sandbox, &lines).await?)?;
    }
    Ok(server.is_running)
}
