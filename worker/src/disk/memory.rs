//! A guest's memory on the worker's disk. Once it is stored, its two files are cached like checkpoints. Guests
//! that resume from the same memory map the same file, and so share the pages that they do not change.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use berm_core::engine::sandboxes::StoredMemory;
use berm_storage::manifest::{self, AccountStore, StoredVolume};
use berm_types::sandboxes::Resources;
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use super::Volumes;
use super::checkpoint_cache::Purpose;
use super::disk_reservation::Reservation;
use crate::sys::{files, sparse};

const RAM_FILE: &str = "ram";
const DEVICES_FILE: &str = "devices";

/// A suspended guest, without its disks.
pub struct MemoryFiles {
    /// The guest's RAM from its lowest address up, less any gap for devices. Pages of zeroes may be holes.
    pub ram: File,
    /// The state of the CPUs and the devices, in the VMM's own format.
    pub devices: File,
}

impl MemoryFiles {
    pub fn create_in(folder: &Path) -> Result<Self> {
        Ok(Self {
            ram: File::create_new(folder.join(RAM_FILE))?,
            devices: File::create_new(folder.join(DEVICES_FILE))?,
        })
    }

    pub fn open_in(folder: &Path) -> Result<Self> {
        Ok(Self { ram: File::open(folder.join(RAM_FILE))?, devices: File::open(folder.join(DEVICES_FILE))? })
    }
}

/// Files for memory that is yet to be stored. Dropping this deletes them.
pub struct ScratchMemory {
    ram: NamedTempFile,
    devices: NamedTempFile,
}

impl ScratchMemory {
    pub fn open(&self) -> Result<MemoryFiles> {
        Ok(MemoryFiles { ram: self.ram.reopen()?, devices: self.devices.reopen()? })
    }
}

pub struct UploadedMemory {
    pub ram: StoredVolume,
    pub devices: StoredVolume,
}

impl Volumes {
    /// Reserves twice the guest's memory, because cloud-hypervisor writes all of the memory to a file, which
    /// is then copied.
    pub async fn reserve_for_memory(&self, resources: Resources) -> Result<Reservation<'_>> {
        self.reservations.reserve(2 * i64::from(resources.memory_mib), || self.spare_mib()).await
    }

    pub fn scratch_memory(&self) -> Result<ScratchMemory> {
        Ok(ScratchMemory { ram: self.partial_file()?, devices: self.partial_file()? })
    }

    /// `changed` are the ranges of the RAM that may differ from the manifest `base`.
    pub async fn store_memory(
        &self,
        account_store: AccountStore<'_>,
        memory: ScratchMemory,
        base: Option<&str>,
        changed: Vec<Range<u64>>,
    ) -> Result<UploadedMemory> {
        let changed_ram = if base.is_some() { changed } else { sparse::data_ranges(memory.ram.as_file())? };
        let all_devices = sparse::data_ranges(memory.devices.as_file())?;
        Ok(UploadedMemory {
            ram: self.store_and_cache(account_store, memory.ram, base, &changed_ram).await?,
            devices: self.store_and_cache(account_store, memory.devices, None, &all_devices).await?,
        })
    }

    async fn store_and_cache(
        &self,
        account_store: AccountStore<'_>,
        file: NamedTempFile,
        base: Option<&str>,
        changed: &[Range<u64>],
    ) -> Result<StoredVolume> {
        let stored = manifest::save(account_store, base, Arc::new(file.reopen()?), changed).await?;
        block_in_place(|| files::publish(file, &self.cached_path(account_store.account, &stored.manifest)))?;
        Ok(stored)
    }

    pub async fn fetch_memory(
        &self,
        account_store: AccountStore<'_>,
        memory: &StoredMemory,
    ) -> Result<MemoryFiles> {
        let ram = self.fetch(account_store, &memory.ram, Purpose::Mapping).await?;
        let devices = self.fetch(account_store, &memory.devices, Purpose::Mapping).await?;
        Ok(MemoryFiles { ram: ram.try_clone()?, devices: devices.try_clone()? })
    }
}
