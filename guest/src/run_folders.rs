//! Preserves the folders in `/run` across checkpoints.
//!
//! `/run` is in memory, so that no checkpoint holds its sockets, process ids or credentials. But servers
//! expect the folders that their image or package created there, and no init system recreates them. So
//! folders and symlinks are copied to the volume before each checkpoint, and back at each start.

use std::ffi::OsString;
use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use berm_protocol::agent::STORED_RUN_DIR;
use walkdir::WalkDir;

const RUN_DIR: &str = "/run";
const LOCK_DIR: &str = "/run/lock";
/// The agent's own folder, which is made anew for each guest.
const AGENT_FOLDER: &str = "berm";
/// These are not preserved. The daemons make them, and cannot start a container whose old folder is still there.
const DOCKER_FOLDERS: [&str; 2] = ["containerd", "docker"];
/// Folders and links past these limits are left out.
const DEPTH_LIMIT: usize = 8;
const ENTRY_LIMIT: usize = 4096;

/// Copies the stored folders and symlinks into `/run`. Call before any command runs.
pub fn restore() -> io::Result<()> {
    let stored = Path::new(STORED_RUN_DIR);
    if let Some(private) = stored.parent().filter(|private| private.exists()) {
        // Another user could otherwise swap a folder for a link while root changes its owner.
        fs::set_permissions(private, Permissions::from_mode(0o700))?;
        mirror(stored, RUN_DIR.as_ref());
    }
    if fs::create_dir(LOCK_DIR).is_ok() {
        fs::set_permissions(LOCK_DIR, Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

/// Copies `/run` to the volume. Writes only differences, so that a volume with no unsaved changes gets none.
pub fn store() {
    mirror(RUN_DIR.as_ref(), STORED_RUN_DIR.as_ref());
}

/// Deletes the files in `/run`, which no checkpoint keeps.
pub fn delete_files() {
    let agent_folder = Path::new(RUN_DIR).join(AGENT_FOLDER);
    let entries = WalkDir::new(RUN_DIR).same_file_system(true).into_iter();
    for entry in entries.filter_entry(|entry| entry.path() != agent_folder).flatten() {
        if !entry.file_type().is_dir() && !entry.file_type().is_symlink() {
            fs::remove_file(entry.path()).ok();
        }
    }
}

/// Makes the folders and symlinks in `target` match `source`. Errors are ignored, because a sandbox whose
/// volume is full must still start and be saved.
fn mirror(source: &Path, target: &Path) {
    let mut entries_left = ENTRY_LIMIT;
    mirror_folder(source, target, 0, &mut entries_left).ok();
}

fn mirror_folder(source: &Path, target: &Path, depth: usize, entries_left: &mut usize) -> io::Result<()> {
    let wanted = folders_and_links(source, depth)?;
    for (name, _) in folders_and_links(target, depth)? {
        if wanted.binary_search_by(|(other, _)| other.cmp(&name)).is_err() {
            remove(&target.join(name));
        }
    }
    for (name, metadata) in wanted {
        let Some(left) = entries_left.checked_sub(1) else { break };
        *entries_left = left;
        let source = source.join(&name);
        let target = target.join(&name);
        if metadata.is_symlink() {
            copy_link(&source, &target).ok();
        } else if copy_folder(&metadata, &target).is_ok() && depth + 1 < DEPTH_LIMIT {
            mirror_folder(&source, &target, depth + 1, entries_left).ok();
        }
    }
    Ok(())
}

/// The subfolders and symlinks in `folder`, sorted by name. Leaves out mount points, and the folders of the agent
/// and of Docker.
fn folders_and_links(folder: &Path, depth: usize) -> io::Result<Vec<(OsString, Metadata)>> {
    let device = folder.metadata()?.dev();
    let mut found = Vec::new();
    let is_left_out = |name: OsString| {
        depth == 0 && (name == AGENT_FOLDER || DOCKER_FOLDERS.iter().any(|docker| name == *docker))
    };
    for entry in fs::read_dir(folder)?.flatten().filter(|entry| !is_left_out(entry.file_name())) {
        if let Ok(metadata) = entry.metadata()
            && (metadata.is_symlink() || metadata.is_dir() && metadata.dev() == device)
        {
            found.push((entry.file_name(), metadata));
        }
    }
    found.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok(found)
}

fn copy_link(source: &Path, target: &Path) -> io::Result<()> {
    let destination = fs::read_link(source)?;
    if fs::read_link(target).is_ok_and(|present| present == destination) {
        return Ok(());
    }
    remove(target);
    symlink(destination, target)
}

fn copy_folder(source: &Metadata, target: &Path) -> io::Result<()> {
    if !target.symlink_metadata().is_ok_and(|present| present.is_dir()) {
        remove(target);
        fs::create_dir(target)?;
    }
    let attributes = |folder: &Metadata| (folder.uid(), folder.gid(), folder.mode());
    if attributes(&target.metadata()?) != attributes(source) {
        lchown(target, Some(source.uid()), Some(source.gid()))?;
        fs::set_permissions(target, source.permissions())?;
    }
    Ok(())
}

pub fn remove(path: &Path) {
    fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)).ok();
}
