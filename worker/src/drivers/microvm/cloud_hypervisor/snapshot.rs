//! Moves a snapshot's three files into and out of a VMM's folder. Outside it, the two JSON files are one.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Restore;
use crate::disk::MemoryFiles;
use crate::drivers::microvm::DEVICES_LIMIT;
use crate::drivers::microvm::vmm::{Launcher, VmmFolder};
use crate::sys::files::path_of;
use crate::sys::sparse;

const CONFIG: &str = "config.json";
const STATE: &str = "state.json";
/// The guest's memory from its lowest address up, less the gap for devices.
const MEMORY: &str = "memory-ranges";

#[derive(Serialize, Deserialize)]
struct Devices {
    config: Value,
    state: Value,
}

/// Puts a snapshot in the VMM's folder, rewritten so that the guest's memory is private.
pub fn stage(saved: &MemoryFiles, launcher: &mut Launcher, restore: Restore) -> Result<()> {
    let memory = launcher.share_read_only(&path_of(&saved.ram))?;
    let Devices { mut config, mut state } = read_json(&path_of(&saved.devices))?;
    let zone = config
        .pointer_mut("/memory/zones/0")
        .and_then(Value::as_object_mut)
        .context("the snapshot has no memory")?;
    zone.insert("shared".into(), false.into());
    zone.insert("file".into(), json!((restore == Restore::AsZone).then_some(&memory)));
    if restore == Restore::AsZone {
        map_from_zone(&mut state).context("the snapshot's memory is not laid out as expected")?;
    }
    for (name, content) in [(CONFIG, config), (STATE, state)] {
        fs::write(launcher.vmm_folder.path(name), content.to_string())?;
        fs::set_permissions(launcher.vmm_folder.path(name), fs::Permissions::from_mode(0o644))?;
    }
    Ok(symlink(memory, launcher.vmm_folder.path(MEMORY))?)
}

/// Clears the ranges that the VMM would copy, and points each region of memory at its part of the zone's
/// file.
fn map_from_zone(state: &mut Value) -> Option<()> {
    let text = state.pointer_mut("/snapshots/memory-manager/snapshot_data/state")?;
    let mut memory: Value = serde_json::from_str(text.as_str()?).ok()?;
    memory.pointer_mut("/memory_ranges/data")?.as_array_mut()?.clear();
    let mut offset = 0u64;
    for region in memory.get_mut("guest_ram_mappings")?.as_array_mut()? {
        *region.get_mut("file_offset")? = offset.into();
        offset = offset.checked_add(region["size"].as_u64()?)?;
    }
    *text = memory.to_string().into();
    Some(())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    File::open(path)?.take(DEVICES_LIMIT).read_to_end(&mut bytes)?;
    serde_json::from_slice(&bytes).context("the snapshot is damaged")
}

/// Removes the staged files, so that the VMM can write a new snapshot.
pub fn unstage(vmm_folder: &VmmFolder) {
    for name in [CONFIG, STATE, MEMORY] {
        fs::remove_file(vmm_folder.path(name)).ok();
    }
}

/// Copies a snapshot out of the VMM's reach. Pages of zeroes become holes.
pub fn collect(vmm_folder: &VmmFolder, target: &MemoryFiles) -> Result<()> {
    let devices =
        Devices { config: read_json(&vmm_folder.path(CONFIG))?, state: read_json(&vmm_folder.path(STATE))? };
    (&target.devices).write_all(&serde_json::to_vec(&devices)?)?;
    sparse::copy(&File::open(vmm_folder.path(MEMORY))?, &target.ram)?;
    unstage(vmm_folder);
    Ok(())
}
