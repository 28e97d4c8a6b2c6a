//! Takes checkpoints of a running guest. The data goes to the store first, and the row is written last.

mod memory;
mod pending;

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berm_core::engine::checkpoints::NewCheckpoint;
use berm_protocol::agent::VolumeChanges;
use berm_storage::manifest::{AccountStore, StoredVolume};
use berm_types::checkpoints::CheckpointKind;
use berm_types::failure::{Code, Failure};
use berm_types::id::AccountId;
use tokio::time::{MissedTickBehavior, interval_at};

pub use self::pending::PendingCheckpoint;
use crate::disk::{StoredSnapshot, Volume, VolumeDamaged};
use crate::errors::{catch_failure, is_fatal};
use crate::fenced_db::FencedDb;
use crate::guest::Guest;
use crate::host::Host;

const STORE_TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy)]
pub struct Checkpointer<'a> {
    pub host: &'a Host,
    pub db: &'a FencedDb,
    pub guest: &'a Guest,
    pub account: &'a AccountId,
}

/// When the guest's volume thaws, after it was frozen for a checkpoint.
#[derive(Clone, Copy, PartialEq)]
enum Thaw {
    AtOnce,
    /// When the guest is next resumed. Until then, the volume equals the checkpoint block for block.
    OnResume,
}

impl<'a> Checkpointer<'a> {
    /// Takes a checkpoint and records it, unless the last one has the same content.
    pub async fn save(self, kind: CheckpointKind) -> Result<()> {
        let pending = self.store_volume().await?;
        let new_checkpoint = NewCheckpoint::new(kind);
        fenced!(self.db, |db, sandbox| pending.record_if_new(db, sandbox, &new_checkpoint).await?)?;
        pending.committed();
        Ok(())
    }

    pub async fn save_if_unsaved(self, kind: CheckpointKind) -> Result<()> {
        if self.guest.is_saved().await? { Ok(()) } else { self.save(kind).await }
    }

    /// Takes checkpoints periodically, which bounds how much work is lost if the worker fails.
    pub async fn save_periodically(self) -> Result<Infallible> {
        let period = Duration::from_secs(self.host.settings.checkpoint_seconds);
        let mut ticks = interval_at(tokio::time::Instant::now() + period, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.host.lease.until_held_is(true).await;
            // A failure is logged and counted where it happens, and the next tick tries again.
            catch_failure(Code::CheckpointFailed, self.save_if_unsaved(CheckpointKind::Auto).await)?.ok();
        }
    }

    /// The first half of a checkpoint, for a caller that records it together with something else.
    pub async fn store_volume(self) -> Result<PendingCheckpoint<'a>> {
        match self.try_store_volume(Thaw::AtOnce).await {
            Err(error) if !is_fatal(&error) => Err(self.report(&error).into()),
            result => result,
        }
    }

    async fn try_store_volume(self, thaw: Thaw) -> Result<PendingCheckpoint<'a>> {
        let guest = self.guest;
        let mut volume = guest.volume.lock().await;
        let is_unconfirmed = guest.saves.state().is_unconfirmed();
        if is_unconfirmed {
            // The last attempt may have committed after all, and is then the base of this checkpoint.
            let current = fenced!(self.db, |_db, sandbox| sandbox.manifest.clone())?;
            volume.discard_base_unless(current.as_deref());
        }

        let began = Instant::now();
        let mut attempt = guest.saves.state().begin_checkpoint();
        if attempt.may_be_complete() && guest.agent.has_running_processes().await? {
            attempt.found_running_processes();
        }
        let (stored, snapshot) = match (guest.flush().await?, volume.manifest()) {
            (VolumeChanges::Damaged, _) => bail!(VolumeDamaged),
            (VolumeChanges::Nothing, Some(manifest)) if !is_unconfirmed && thaw == Thaw::AtOnce => {
                (StoredVolume::existing(manifest.into()), None)
            }
            _ => {
                let (stored, snapshot) = self.store_changes(&volume, thaw).await?;
                metrics::histogram!("berm_checkpoint_seconds").record(began.elapsed());
                (stored, Some(snapshot))
            }
        };
        Ok(PendingCheckpoint {
            volumes: &self.host.volumes,
            account: self.account,
            saves: &guest.saves,
            volume,
            stored,
            snapshot,
            attempt,
        })
    }

    async fn store_changes(self, volume: &Volume, thaw: Thaw) -> Result<(StoredVolume, StoredSnapshot)> {
        let host = self.host;
        self.guest.saves.state().volume_will_be_frozen();
        let early_mapping = host.volumes.prepare_capture(volume);
        let capture = || host.volumes.capture(volume, early_mapping);
        let snapshot = match thaw {
            Thaw::AtOnce => self.guest.while_volume_is_frozen(capture).await?,
            Thaw::OnResume => {
                self.guest.agent.freeze_until_resume().await?;
                capture()?
            }
        };

        let account_store = AccountStore { store: &host.store, account: self.account };
        let storing = host.lease.timeout(STORE_TIMEOUT, host.volumes.store(account_store, volume, snapshot));
        let (stored, snapshot) = storing.await.context("write to the store in time")??;

        metrics::counter!("berm_checkpoint_bytes_total").increment(stored.new_bytes().unsigned_abs());
        Ok((stored, snapshot))
    }

    /// Logs the whole error, and returns what a client may see. The causes can name the store's paths.
    pub fn report(self, error: &anyhow::Error) -> Failure {
        tracing::warn!("a checkpoint failed: {error:#}");
        metrics::counter!("berm_checkpoint_failures_total").increment(1);
        let disk_is_full = self.host.volumes.spare_mib() == 0;
        let hint = if disk_is_full { " The disk of the sandbox's worker is full." } else { "" };
        Failure::new(
            Code::CheckpointFailed,
            format!("The checkpoint was not stored: could not {error}.{hint}"),
        )
    }
}
