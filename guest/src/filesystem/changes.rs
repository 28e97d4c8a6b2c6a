//! Writes, creates, moves and removes files. Each change is safe to repeat after a crash.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use berm_protocol::agent::Reply;
use berm_protocol::files::RefusalKind;
use berm_protocol::filesystem::{FileMetadata, PathChange, UploadedFile};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr};

use super::entries::{
    Describer, METADATA_PREFIX, OrRefuse, display, read_metadata, require_regular_file, send_in_batches,
};
use crate::blocking_channel::BlockingChannel;
use crate::users::Identity;

pub fn change(
    user: &str,
    change: PathChange,
    is_retry: bool,
    channel: &mut BlockingChannel,
) -> Result<Reply> {
    let user = &Identity::require(user)?;
    let made = match change {
        PathChange::Write { files, metadata } => write_files(user, &files, &metadata, channel)?,
        PathChange::MakeFolder { path } => vec![make_folder(user, &path, is_retry)?],
        PathChange::Move { source, destination } => vec![move_path(user, &source, &destination, is_retry)?],
        PathChange::Remove { path } => return remove(&user.absolute_path(&path)).map(|()| Reply::Done),
    };
    let describer = Describer::new();
    let entries = made.iter().map(|path| describer.describe(path).or_refuse(path));
    send_in_batches(entries.collect::<Result<_, _>>()?, Reply::Entries, channel)?;
    Ok(Reply::Done)
}

/// Returns the absolute paths. If one file fails, the earlier files stay written.
fn write_files(
    user: &Identity,
    files: &[UploadedFile],
    metadata: &FileMetadata,
    channel: &mut BlockingChannel,
) -> Result<Vec<PathBuf>> {
    channel.request_content()?;
    let mut contents = BufReader::with_capacity(MAX_PAYLOAD_BYTES, channel);
    let mut written = Vec::new();
    for file in files {
        let path = user.absolute_path(&file.path);
        let size = write_file(user, &path, metadata, (&mut contents).take(file.size))?;
        ensure!(size == file.size, "the upload ended early");
        written.push(path);
    }
    // The worker reads replies only once it has sent the end of the contents.
    io::copy(&mut contents, &mut io::sink())?;
    Ok(written)
}

/// Writes in place, so that hard links, open descriptors and watchers see the new content. Returns the size.
fn write_file(
    user: &Identity,
    path: &Path,
    metadata: &FileMetadata,
    mut content: impl BufRead,
) -> Result<u64> {
    match path.metadata() {
        Ok(existing) => require_regular_file(path, &existing)?,
        Err(_) => create_parents(user, path)?,
    }
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o644).custom_flags(libc::O_NONBLOCK);
    let mut file = options.open(path).or_refuse(path)?;
    // The files in /proc and /sys cannot change their owner.
    fchown(&file, Some(user.uid), Some(user.gid)).ok();
    let size = io::copy(&mut content, &mut file).or_refuse(path)?;
    for stale in read_metadata(path).keys().filter(|key| !metadata.contains_key(*key)) {
        fremovexattr(&file, format!("{METADATA_PREFIX}{stale}")).or_refuse(path)?;
    }
    for (key, value) in metadata {
        fsetxattr(&file, format!("{METADATA_PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())
            .or_refuse(path)?;
    }
    Ok(size)
}

fn make_folder(user: &Identity, path: &str, is_retry: bool) -> Result<PathBuf> {
    let path = user.absolute_path(path);
    let already_exists =
        |kind: RefusalKind, what| kind.because(format!("'{}' already exists{what}.", display(&path)));
    match path.symlink_metadata() {
        Ok(_) if !path.is_dir() => bail!(already_exists(RefusalKind::InvalidPath, " as a file")),
        Ok(_) => ensure!(is_retry, already_exists(RefusalKind::AlreadyExists, "")),
        Err(_) => create_folders(user, &path)?,
    }
    Ok(path)
}

/// Returns the absolute destination.
fn move_path(user: &Identity, source: &str, destination: &str, is_retry: bool) -> Result<PathBuf> {
    let source = user.absolute_path(source);
    let destination = user.absolute_path(destination);
    let was_moved = is_retry && source.symlink_metadata().is_err() && destination.symlink_metadata().is_ok();
    if !was_moved {
        source.symlink_metadata().or_refuse(&source)?;
        create_parents(user, &destination)?;
        fs::rename(&source, &destination).or_refuse(&destination)?;
    }
    Ok(destination)
}

fn remove(path: &Path) -> Result<()> {
    ensure!(
        path.file_name().is_some(),
        RefusalKind::InvalidPath.because("The root, and a path that ends in `..`, cannot be removed.")
    );
    let removed = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => Ok(removed.or_refuse(path)?),
    }
}

fn create_parents(user: &Identity, path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| create_folders(user, parent))
}

/// Creates `folder` and its missing ancestors, all owned by the user.
fn create_folders(user: &Identity, folder: &Path) -> Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    for path in missing.into_iter().rev() {
        match DirBuilder::new().mode(0o755).create(path) {
            // A process has created the folder meanwhile, or the path ends in `..`.
            Err(_) if path.is_dir() => {}
            created => created.and_then(|()| chown(path, Some(user.uid), Some(user.gid))).or_refuse(path)?,
        }
    }
    Ok(())
}
