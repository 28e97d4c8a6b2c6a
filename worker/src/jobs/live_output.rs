//! What the running command or Run has printed so far. It is kept outside the job's future, because that
//! future is dropped when the guest dies. A Run's output is also saved every few seconds, in case the
//! worker dies.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_core::environments::runs;
use berm_storage::Store;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::fenced_db::FencedDb;
use crate::recorder::Uploader;

const SAVE_EVERY: Duration = Duration::from_secs(2);

/// Each field is `None` unless a job of that kind is running.
#[derive(Default)]
pub struct LiveOutput {
    pub run: tokio::sync::Mutex<Option<Uploader>>,
    command: Mutex<Option<Vec<u8>>>,
}

impl LiveOutput {
    /// Secrets are not masked in it yet.
    pub fn command(&self) -> MutexGuard<'_, Option<Vec<u8>>> {
        self.command.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Saves the Run's output as it grows, until `work` has ended.
    pub async fn save_run_during<T>(&self, store: &Store, db: &FencedDb, work: impl Future<Output = T>) -> T {
        let ended = CancellationToken::new();
        let working = async {
            let _cancel_on_exit = ended.drop_guard_ref();
            work.await
        };
        // A save that has begun is waited for, so that no upload is left half done.
        let saving = async {
            while ended.run_until_cancelled(sleep(SAVE_EVERY)).await.is_some() {
                if let Err(error) = self.save_run_so_far(store, db).await {
                    tracing::debug!("a Run's output is saved again shortly: {error:#}");
                }
            }
        };
        let (result, ()) = tokio::join!(working, saving);
        result
    }

    async fn save_run_so_far(&self, store: &Store, fenced_db: &FencedDb) -> Result<()> {
        let mut uploader = self.run.lock().await;
        let uploader = uploader.as_mut().context("no Run is running")?;
        if uploader.has_caught_up() {
            return Ok(());
        }
        let uploaded = uploader.catch_up(store).await;
        // The Run may print more.
        let is_complete = false;
        fenced!(fenced_db, |db, _sandbox| {
            runs::save_output(db, &uploader.address.run, &uploader.record, is_complete).await?
        })?;
        uploaded
    }

    /// Call once the guest has ended, and before its jobs are marked as interrupted.
    pub async fn save_run_of_lost_guest(&self, store: &Store, fenced_db: &FencedDb) -> Result<()> {
        let Some(mut uploader) = self.run.lock().await.take() else { return Ok(()) };
        if let Err(error) = uploader.catch_up(store).await {
            tracing::warn!("a Run's output was not stored: {error:#}");
        }
        let is_complete = uploader.is_complete();
        fenced!(fenced_db, |db, _sandbox| runs::save_output(
            db,
            &uploader.address.run,
            &uploader.record,
            is_complete
        )
        .await?)
    }
}
