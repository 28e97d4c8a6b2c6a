//! The folder in which an App's server keeps the data that outlasts a deployment.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, chown};

use anyhow::{Result, ensure};
use berm_protocol::agent::{APP_DATA_DIR, AppDataStep};
use walkdir::WalkDir;

use crate::files::DEPTH_LIMIT;
use crate::users::server_id;

const BLOCK_BYTES: u64 = 4096;

/// Does nothing if the folder exists. Only the agent can create it, because its parent is root's. The server owns
/// it, and so owns the data that is imported into it.
pub fn create(user: u32) -> io::Result<()> {
    if fs::exists(APP_DATA_DIR)? {
        return Ok(());
    }
    fs::create_dir_all(APP_DATA_DIR)?;
    chown(APP_DATA_DIR, Some(server_id(user)), Some(user))?;
    fs::set_permissions(APP_DATA_DIR, PermissionsExt::from_mode(0o775))
}

/// Returns the count that the step is answered by.
pub fn perform(step: AppDataStep, user: u32) -> Result<u64> {
    match step {
        AppDataStep::MeasureData => size_of_copy(),
        AppDataStep::MeasureRoom => {
            let disk = rustix::fs::statvfs("/")?;
            Ok(disk.f_bavail * disk.f_frsize + size_of_copy()?)
        }
        AppDataStep::RemoveIfEmpty => match fs::remove_dir(APP_DATA_DIR) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(1),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(0),
        },
        AppDataStep::Clear => {
            create(user)?;
            fs::remove_dir_all(APP_DATA_DIR)?;
            create(user)?;
            Ok(0)
        }
    }
}

/// About what a copy of the folder's contents takes, in which no file is sparse or shared. It is 0 only for an empty
/// or missing folder. The server may be changing the folder meanwhile.
fn size_of_copy() -> Result<u64> {
    let mut bytes = 0u64;
    for entry in WalkDir::new(APP_DATA_DIR).min_depth(1) {
        let entry = match entry {
            Err(error) if error.io_error().is_some_and(|cause| cause.kind() == ErrorKind::NotFound) => {
                continue;
            }
            entry => entry?,
        };
        ensure!(entry.depth() < DEPTH_LIMIT, "`$BERM_DATA` has a folder that is over {DEPTH_LIMIT} deep");
        let Ok(metadata) = entry.metadata() else { continue };
        bytes = bytes.saturating_add(metadata.len().next_multiple_of(BLOCK_BYTES).max(1));
    }
    Ok(bytes)
}
