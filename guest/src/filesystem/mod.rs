//! Operations on any path of an Environment, for E2B's SDKs. See [`berm_protocol::filesystem`].
//!
//! These run as root and follow symlinks. That gives nothing away, because the client can also run commands
//! as root.

mod changes;
mod entries;
mod inotify;
mod watchers;

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use berm_protocol::agent::Reply;
use berm_protocol::files::RefusalKind;
use berm_protocol::filesystem::{Inspection, LISTING_LIMIT};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use walkdir::WalkDir;

pub use self::changes::change;
use self::entries::{Describer, OrRefuse, require_folder, require_regular_file, send_in_batches};
pub use self::watchers::Watchers;
use crate::blocking_channel::BlockingChannel;
use crate::users::Identity;

pub fn inspect(
    user: &str,
    inspection: Inspection,
    watchers: &Watchers,
    channel: &mut BlockingChannel,
) -> Result<Reply> {
    let user = Identity::require(user)?;
    match inspection {
        Inspection::Stat { path } => stat(&user.absolute_path(&path), channel)?,
        Inspection::List { path, depth } => list(&user.absolute_path(&path), depth, channel)?,
        Inspection::Read { path, offset, length } => {
            read(&user.absolute_path(&path), offset, length, channel)?
        }
        Inspection::Watch(watch) => watchers.follow(&user, watch, channel)?,
        Inspection::CreateWatcher(watch) => channel.send(&Reply::Count(watchers.create(&user, watch)?))?,
        Inspection::TakeEvents { watcher } => watchers.send_events(watcher, channel)?,
        Inspection::RemoveWatcher { watcher } => watchers.remove(watcher)?,
    }
    Ok(Reply::Done)
}

fn stat(path: &Path, channel: &mut BlockingChannel) -> Result<()> {
    let entry = match Describer::new().describe(path) {
        // Clients ask whether a path exists, and none does below a file.
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Err(rustix::io::Errno::NOENT.into()),
        described => described,
    };
    channel.send(&Reply::Entries(vec![entry.or_refuse(path)?]))
}

fn list(folder: &Path, depth: u32, channel: &mut BlockingChannel) -> Result<()> {
    require_folder(folder)?;
    let describer = Describer::new();
    let walk = WalkDir::new(folder).min_depth(1).max_depth(depth as usize).sort_by_file_name();
    let mut entries = Vec::new();
    for found in walk {
        match found.map_err(io::Error::from).and_then(|found| describer.describe(found.path())) {
            // A process has deleted the file meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            entry => entries.push(entry.or_refuse(folder)?),
        }
        let advice = "List a subfolder, or lower `depth`";
        ensure!(
            entries.len() <= LISTING_LIMIT,
            RefusalKind::LimitReached
                .because(format!("The listing has over {LISTING_LIMIT} entries. {advice}."))
        );
    }
    send_in_batches(entries, Reply::Entries, channel)
}

fn read(path: &Path, offset: u64, length: u64, channel: &mut BlockingChannel) -> Result<()> {
    require_regular_file(path, &path.metadata().or_refuse(path)?)?;
    // Some files in /proc would otherwise wait for data for ever.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).or_refuse(path)?;
    if offset > 0 {
        file.seek(SeekFrom::Start(offset)).or_refuse(path)?;
    }
    channel.send(&Reply::Ready)?;
    io::copy(&mut BufReader::with_capacity(MAX_PAYLOAD_BYTES, file.take(length)), channel).or_refuse(path)?;
    Ok(())
}
