//! The folder in which an App's server keeps the data that outlasts a deployment.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, chown};

use berm_protocol::agent::{APP_DATA_DIR, AppDataStep};

/// Does nothing if the folder exists. Only the agent can create it, because its parent is root's.
pub fn create(user: u32) -> io::Result<()> {
    if fs::exists(APP_DATA_DIR)? {
        return Ok(());
    }
    fs::create_dir_all(APP_DATA_DIR)?;
    chown(APP_DATA_DIR, Some(user), Some(user))?;
    fs::set_permissions(APP_DATA_DIR, PermissionsExt::from_mode(0o775))
}

/// Returns whether the folder has anything in it afterwards.
pub fn perform(step: AppDataStep, user: u32) -> io::Result<bool> {
    let has_data = match step {
        AppDataStep::Look => fs::read_dir(APP_DATA_DIR).map(|mut entries| entries.next().is_some()),
        AppDataStep::RemoveIfEmpty => fs::remove_dir(APP_DATA_DIR).map(|()| false),
        AppDataStep::Clear => {
            create(user)?;
            fs::remove_dir_all(APP_DATA_DIR)?;
            create(user).map(|()| false)
        }
    };
    match has_data {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(true),
        other => other,
    }
}
