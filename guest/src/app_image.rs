//! Makes any image fit for an App. The default image already is.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use anyhow::{Result, ensure};
use berm_protocol::agent::{DEFAULT_PATH, Prepare, User};

use crate::shell;

/// Gives the App's user an entry in `/etc/passwd`, a home folder and the working folder. Writes only what is
/// missing.
pub fn add_user(sandbox: &Prepare) -> io::Result<()> {
    let User { id, name, home } = &sandbox.user;
    for folder in [home, &sandbox.workdir] {
        fs::create_dir_all(folder)?;
        if fs::metadata(folder)?.uid() != *id {
            chown(folder, Some(*id), Some(*id))?;
        }
    }
    add_entry("/etc/passwd", *id, &format!("{name}:x:{id}:{id}::{home}:/bin/bash"))?;
    add_entry("/etc/group", *id, &format!("{name}:x:{id}:"))
}

/// Appends `line`, unless the file has an entry with this id.
fn add_entry(path: &str, id: u32, line: &str) -> io::Result<()> {
    let entries = fs::read_to_string(path).unwrap_or_default();
    if entries.lines().any(|entry| entry.split(':').nth(2) == Some(&id.to_string())) {
        return Ok(());
    }
    writeln!(File::options().create(true).append(true).open(path)?, "{line}")
}

/// An App's commits are made with Bash and Git.
pub fn require_programs() -> Result<()> {
    let variables = shell::image_variables();
    let search_path = variables.get("PATH").map_or(DEFAULT_PATH, String::as_str);
    let has_git = search_path.split(':').any(|folder| Path::new(folder).join("git").is_file());
    let has_bash = shell::find().is_some_and(|shell| shell.ends_with("bash"));
    ensure!(has_git && has_bash, "an App's image must have Bash and Git");
    Ok(())
}
