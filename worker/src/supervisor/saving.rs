//! Checkpoints of a running guest: the data first, then the row.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use berm_core::engine::checkpoints::{self, Checkpoint, CheckpointKind, Label};
use berm_core::engine::sandboxes::Sandbox;
use berm_core::failure::{Code, Failure};
use berm_core::id::CheckpointId;
use berm_core::manifest::{Shelf, Stored};
use berm_protocol::agent::Written;
use sqlx::PgConnection;
use tokio::sync::MutexGuard;
use tokio::time::{MissedTickBehavior, interval_at};

use super::guest::Guest;
use super::{Supervisor, as_failure, is_fatal};
use crate::disk::{StoredSnapshot, Volume, VolumeDamaged};

const STORE_LIMIT: Duration = Duration::from_secs(1800);

pub struct Saver {
    volume: Volume,
    /// Whether a freeze has come without a committed checkpoint. The guest knows only what was
    /// written since the last freeze.
    behind: bool,
    /// The guest's activity, as long as the last checkpoint is sure to hold everything.
    pub complete_at: Option<u64>,
}

impl Saver {
    pub fn new(volume: Volume) -> Self {
        Self { volume, behind: false, complete_at: None }
    }
}

/// A volume that is in the store. Record it in a transaction, then call [`Self::committed`].
pub struct Saved<'a> {
    supervisor: &'a Supervisor<'a>,
    guest: &'a Guest,
    saver: MutexGuard<'a, Saver>,
    stored: Stored,
    /// `None` if nothing was written since the last checkpoint.
    still: Option<StoredSnapshot>,
    quiet_mark: Option<u64>,
}

impl Supervisor<'_> {
    pub(super) async fn save<'a>(&'a self, guest: &'a Guest) -> Result<Saved<'a>> {
        self.try_save(guest).await.map_err(|error| {
            if is_fatal(&error) {
                return error;
            }
            tracing::warn!("a checkpoint failed: {error:#}");
            metrics::counter!("berm_checkpoint_failures_total").increment(1);
            let hint = if self.host.volumes.spare_mib() == 0 {
                " The disk of the sandbox's worker is full."
            } else {
                ""
            };
            // The whole chain may name the store's paths, which are not for clients.
            Failure::new(
                Code::CheckpointFailed,
                format!("The checkpoint was not stored: could not {error}.{hint}"),
            )
            .into()
        })
    }

    async fn try_save<'a>(&'a self, guest: &'a Guest) -> Result<Saved<'a>> {
        let (host, mut saver) = (self.host, guest.saver.lock().await);
        if saver.behind {
            // Its last checkpoint may have committed after all.
            let current = fenced!(self.fenced_db, |_db, sandbox| sandbox.manifest.clone())?;
            saver.volume.rebase(current.as_deref());
        }
        let (began, quiet_mark) = (Instant::now(), guest.quiet_mark().await?);
        let (stored, still) = match (guest.flush().await?, saver.volume.manifest()) {
            (Written::Damaged, _) => bail!(VolumeDamaged),
            (Written::Nothing, Some(manifest)) if !saver.behind => (Stored::existing(manifest.into()), None),
            _ => {
                saver.behind = true;
                let still = guest.frozen(|| host.volumes.capture(&saver.volume)).await?;
                let shelf = Shelf { store: &host.store, account: &self.sandbox.account_id };
                let storing =
                    host.lease.timeout(STORE_LIMIT, host.volumes.store(shelf, &saver.volume, still));
                let Some((stored, still)) = storing.await.transpose()? else {
                    bail!("write to the store in time")
                };
                let bytes = stored.packs.iter().map(|(_, bytes)| bytes.unsigned_abs()).sum();
                metrics::counter!("berm_checkpoint_bytes_total").increment(bytes);
                metrics::histogram!("berm_checkpoint_seconds").record(began.elapsed());
                (stored, Some(still))
            }
        };
        Ok(Saved { supervisor: self, guest, saver, stored, still, quiet_mark })
    }

    /// Takes a checkpoint if anything was written.
    pub(super) async fn save_now(&self, guest: &Guest, kind: CheckpointKind) -> Result<()> {
        let (saved, label) = (self.save(guest).await?, Label::new(kind));
        fenced!(self.fenced_db, |db, sandbox| saved.record_if_new(db, sandbox, &label).await?)?;
        saved.committed();
        Ok(())
    }

    pub(super) async fn save_regularly(&self, guest: &Guest) -> Result<Infallible> {
        let every = Duration::from_secs(self.host.settings.checkpoint_seconds);
        let mut ticks = interval_at(tokio::time::Instant::now() + every, every);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.host.lease.until_held_is(true).await;
            let saving = async {
                if guest.is_saved().await? {
                    Ok(())
                } else {
                    self.save_now(guest, CheckpointKind::Auto).await
                }
            };
            // A failure is logged and counted where it happens, and the next tick tries again.
            as_failure(Code::CheckpointFailed, saving.await)?.ok();
        }
    }
}

impl Saved<'_> {
    /// Asked under the row's lock: a job that begins later marks the sandbox unsaved again.
    fn is_complete(&self) -> bool {
        self.quiet_mark == Some(self.guest.activity.count())
    }

    pub async fn record(
        &self,
        db: &mut PgConnection,
        sandbox: &Sandbox,
        label: &Label,
    ) -> Result<Checkpoint> {
        checkpoints::record(db, sandbox, label, &self.stored, self.is_complete()).await
    }

    /// Returns the current checkpoint instead, if that has the same content.
    pub async fn record_if_new(
        &self,
        db: &mut PgConnection,
        sandbox: &Sandbox,
        label: &Label,
    ) -> Result<CheckpointId> {
        match &sandbox.checkpoint_id {
            Some(current) if sandbox.manifest.as_ref() == Some(&self.stored.manifest) => {
                if self.is_complete() {
                    checkpoints::confirm(db, sandbox).await?;
                }
                Ok(current.clone())
            }
            _ => Ok(self.record(db, sandbox, label).await?.id),
        }
    }

    pub fn committed(mut self) {
        (self.saver.behind, self.saver.complete_at) = (false, self.quiet_mark);
        let Supervisor { host, sandbox, .. } = self.supervisor;
        if let Some(still) = self.still
            && let Err(error) =
                host.volumes.advance(&sandbox.account_id, &mut self.saver.volume, still, self.stored.manifest)
        {
            tracing::warn!("a checkpoint is stored, but not cached: {error:#}");
        }
    }
}
