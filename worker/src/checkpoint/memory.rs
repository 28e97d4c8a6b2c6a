//! Stores a MicroVM's memory, together with the volume that the memory belongs to.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use anyhow::{Context, Result};
use berm_core::engine::memory::NewMemory;
use berm_storage::manifest::AccountStore;
use tokio::time::timeout;

use super::{Checkpointer, PendingCheckpoint, STORE_TIMEOUT, Thaw};
use crate::drivers::memory_timeout;

impl<'a> Checkpointer<'a> {
    /// The guest's processes must be frozen. The caller records both results in one transaction, and then ends
    /// the guest. After an error, the guest may be suspended, with its agent detached and its volume frozen.
    pub async fn store_volume_and_memory(self) -> Result<(PendingCheckpoint<'a>, NewMemory)> {
        let Self { host, guest, .. } = self;
        let platform = host.require_platform()?.to_owned();
        let sandbox = fenced!(self.db, |_db, sandbox| sandbox.clone())?;
        let resources = sandbox.spec.resources;
        let _reservation =
            host.volumes.reserve_for_memory(resources).await.context("find room for the memory")?;

        guest.set_suspended(false).await?;
        let has_secrets = guest.agent.has_secret_holders().await?;
        let checkpoint = self.try_store_volume(Thaw::OnResume).await?;

        let began = Instant::now();
        let scratch = host.volumes.scratch_memory()?;
        let saving = async {
            guest.agent.detach().await?;
            if guest.was_sent_secrets.load(SeqCst) {
                guest.machine.overwrite_link_buffers().await?;
            }
            guest.set_suspended(true).await?;
            guest.machine.save_memory(&scratch.open()?).await
        };
        let saved = timeout(memory_timeout(host.settings.boot(), resources), saving).await;
        let changed = saved.context("it took too long").flatten().context("save the guest's memory")?;

        let account_store = AccountStore { store: &host.store, account: self.account };
        let base = sandbox.memory.as_ref().map(|memory| memory.ram.as_str());
        let storing = host.volumes.store_memory(account_store, scratch, base, changed);
        let stored =
            host.lease.timeout(STORE_TIMEOUT, storing).await.context("write to the store in time")??;
        metrics::histogram!("berm_hibernate_seconds").record(began.elapsed());
        metrics::counter!("berm_memory_bytes_total").increment(stored.ram.new_bytes().unsigned_abs());
        Ok((checkpoint, NewMemory { ram: stored.ram, devices: stored.devices, platform, has_secrets }))
    }
}
