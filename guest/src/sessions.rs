//! The folders of an Environment's Sessions. The folders are on the volume, outside the overlay, so they are
//! checkpointed and rolled back with the files. A fork erases its source's Sessions before running any
//! command.

use std::fs;
use std::path::Path;

use anyhow::Result;
use berm_protocol::agent::SESSIONS_DIR;

/// Erases the Sessions of every Environment but `owner`. Returns whether any were found.
pub fn erase_inherited(owner: &str) -> Result<bool> {
    let owners = fs::read_dir(Path::new(SESSIONS_DIR)).into_iter().flatten().flatten();
    let inherited: Vec<_> = owners.filter(|folder| folder.file_name() != owner).collect();
    for folder in &inherited {
        fs::remove_dir_all(folder.path()).or_else(|_| fs::remove_file(folder.path()))?;
    }
    Ok(!inherited.is_empty())
}
