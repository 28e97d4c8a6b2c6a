//! What a Docker daemon needs from the sandbox that it runs in.

use std::fs;
use std::io;
use std::path::Path;

use berm_protocol::agent::{DEFAULT_PATH, STATE_DIR};
use rustix::mount::mount_bind;

const DATA_DIR: &str = "/var/lib/docker";
/// The daemon creates this folder before it tries anything that a container forbids.
const RUNTIME_DIR: &str = "/run/docker";

/// Puts Docker's data directly on the volume, because its storage driver cannot work on top of the sandbox's
/// overlay. For MicroVMs only. A folder that already has data is left as it is.
pub fn mount_data_folder() -> io::Result<()> {
    fs::create_dir_all(DATA_DIR)?;
    if fs::read_dir(DATA_DIR)?.next().is_some() {
        return Ok(());
    }
    let on_volume = Path::new(STATE_DIR).join("docker");
    fs::create_dir_all(&on_volume)?;
    Ok(mount_bind(on_volume, DATA_DIR)?)
}

/// Whether a daemon has tried to start since the last call. For containers only, where every such try fails.
pub fn take_failed_start() -> bool {
    let is_installed = || std::env::split_paths(DEFAULT_PATH).any(|folder| folder.join("dockerd").exists());
    Path::new(RUNTIME_DIR).exists() && is_installed() && fs::remove_dir_all(RUNTIME_DIR).is_ok()
}
