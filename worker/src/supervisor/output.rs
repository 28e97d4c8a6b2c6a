//! What the running command or Run has printed. It is held outside the job's own future, which is
//! dropped when the guest dies, and a Run's output is also saved every few seconds in case the worker does.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_core::environments::runs;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Supervisor;
use crate::recorder::Uploader;

const SAVE_EVERY: Duration = Duration::from_secs(2);

/// Each is `None` unless a job of that kind is running.
#[derive(Default)]
pub struct LiveOutput {
    pub run: tokio::sync::Mutex<Option<Uploader>>,
    command: Mutex<Option<Vec<u8>>>,
}

impl LiveOutput {
    /// Not masked yet.
    pub fn command(&self) -> MutexGuard<'_, Option<Vec<u8>>> {
        self.command.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Supervisor<'_> {
    /// Saves the Run's output as it grows, until `work` has ended.
    pub(super) async fn saving_output<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let ended = CancellationToken::new();
        let working = async {
            let _guard = ended.drop_guard_ref();
            work.await
        };
        // A save that has begun is waited for, so that no upload is left half done.
        let saving = async {
            while ended.run_until_cancelled(sleep(SAVE_EVERY)).await.is_some() {
                if let Err(error) = self.save_output_so_far().await {
                    tracing::debug!("a Run's output is saved again shortly: {error:#}");
                }
            }
        };
        tokio::join!(working, saving).0
    }

    async fn save_output_so_far(&self) -> Result<()> {
        let mut uploader = self.output.run.lock().await;
        let uploader = uploader.as_mut().context("no Run is running")?;
        if uploader.has_caught_up() {
            return Ok(());
        }
        let uploaded = uploader.catch_up(&self.host.store).await;
        fenced!(self.fenced_db, |db, _sandbox| runs::save_output(
            db,
            &uploader.run,
            &uploader.record,
            false
        )
        .await?)?;
        uploaded
    }

    /// Call once the guest has ended, and before its jobs are interrupted.
    pub(super) async fn save_output_of_lost_guest(&self) -> Result<()> {
        let Some(mut uploader) = self.output.run.lock().await.take() else { return Ok(()) };
        if let Err(error) = uploader.catch_up(&self.host.store).await {
            tracing::warn!("a Run's output was not stored: {error:#}");
        }
        let is_complete = uploader.is_complete();
        fenced!(self.fenced_db, |db, _sandbox| runs::save_output(
            db,
            &uploader.run,
            &uploader.record,
            is_complete
        )
        .await?)
    }
}
