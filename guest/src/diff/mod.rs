//! Finds which files changed in a folder, leaving out files that Git would ignore.
//!
//! The diff base is an index of each file's Git blob id, and a store of the files' contents. The base is kept
//! on the volume, so that a restart or a fork need not read every file again. The base is only a cache: a Run
//! always starts by bringing it up to date, so a missing or newer base costs nothing but time.
//!
//! Only the paths that the write tracker reports are scanned, provided that the base was correct when
//! tracking began and that no write can have escaped the tracker. Otherwise the whole folder is scanned.

mod binary;
mod chunks;
mod clean_marker;
mod comparison;
mod contents;
mod index;
mod patch;
mod scan;
mod scope;
#[cfg(test)]
mod tests;
mod writer;

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use berm_protocol::agent::Change;
use berm_protocol::globs::Globs;
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_protocol::masking::Masker;
use berm_protocol::paths;
use berm_sandbox_os::write_tracker;

use self::clean_marker::CleanMarker;
use self::contents::ContentStore;
use self::index::{Entries, Entry, Index};
use self::scan::has_no_symlink_above;
use self::scope::Scope;
use self::writer::{PatchWriter, SizeLimited};

/// The base's folder. The name holds the format version, and a base of any other version is rebuilt.
const FOLDER: &str = "diff-base.v2";
/// For scanning and writing the patch together. The worker waits a minute longer.
const TIME_LIMIT: Duration = Duration::from_secs(240);

pub struct DiffBase {
    folder: PathBuf,
    contents: ContentStore,
    pub clean_marker: CleanMarker,
    state: Mutex<State>,
}

struct State {
    index: Index,
    /// Whether the working folder differs from the index only at paths that the write tracker has recorded.
    is_tracked: bool,
    /// Whether the whole index is on the volume, and not only in memory.
    is_stored: bool,
}

/// The writes since the base was last advanced.
pub struct RecentWrites {
    /// The write generation just before `written_paths` was taken. `None` if at that moment a request was
    /// writing, a process existed, or part of the working folder was not on the volume.
    pub idle_generation: Option<u64>,
    /// Absolute paths, separated by NUL.
    pub written_paths: Vec<u8>,
}

/// What a patch must not show.
#[derive(Default)]
pub struct PatchFilter {
    pub masker: Masker,
    pub excluded: Globs,
}

/// How the working folder differed from the base.
#[derive(Default)]
pub struct Report {
    /// Sorted by path.
    pub changes: Vec<(String, Change)>,
    /// Why the patch is incomplete.
    pub patch_error: Option<String>,
}

impl DiffBase {
    /// Call before anything is written.
    pub fn open(state: &Path, is_checkpoint: bool) -> Self {
        let folder = state.join(FOLDER);
        for entry in fs::read_dir(state).into_iter().flatten().flatten() {
            let is_base = entry.file_name().as_bytes().starts_with(b"diff-base.");
            // After a crash, the base may describe writes that never reached the disk.
            if is_base && (entry.path() != folder || !is_checkpoint) {
                fs::remove_dir_all(entry.path()).ok();
            }
        }
        let (clean_marker, is_tracked) = CleanMarker::open(folder.join("seal"), is_checkpoint);
        let state =
            Mutex::new(State { index: Index::new(folder.join("index")), is_tracked, is_stored: true });
        Self { contents: ContentStore(folder.join("contents")), folder, clean_marker, state }
    }

    /// Makes the current state of `dir` the base. With a `filter`, also writes a patch against the previous
    /// base to `channel`, and reports the changes.
    pub fn advance<W: Write>(
        &self,
        dir: &Path,
        channel: &mut W,
        take_writes: impl FnOnce(&mut W) -> Result<RecentWrites>,
        filter: Option<PatchFilter>,
    ) -> Result<Report> {
        let deadline = Instant::now() + TIME_LIMIT;
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let was_tracked = std::mem::take(&mut state.is_tracked);
        let writes = take_writes(channel)?;
        let is_tracked = was_tracked && writes.idle_generation.is_some();
        let paths_to_scan = if is_tracked { &writes.written_paths } else { write_tracker::EVERYTHING };
        let scope = Arc::new(Scope::of(dir, paths_to_scan));
        let mut report = Report::default();
        let mut patch = BufWriter::with_capacity(MAX_PAYLOAD_BYTES, channel);
        if !scope.is_empty() {
            self.clean_marker.set_clean_at(None);
            for name in ["index", "contents"] {
                fs::create_dir_all(self.folder.join(name)).ok();
            }
            let before = state.index.entries_in(&scope);
            let after = self.contents.scan(dir, scope, &before)?;
            if let Some(PatchFilter { masker, excluded }) = filter {
                let out = SizeLimited::new(&mut patch);
                let writer = PatchWriter { out, dir, contents: &self.contents, masker, deadline };
                report = write_patch(writer, &excluded, &before, &after);
            }
            state.is_stored = state.index.replace(&before, &after);
            for (name, entry) in &before {
                let successor = after.get(name).and_then(|entry| entry.blob);
                if let Some(stale) = entry.blob.filter(|id| successor != Some(*id)) {
                    self.contents.remove(name, stale, successor);
                }
            }
        }
        state.is_tracked = writes.idle_generation.is_some();
        self.clean_marker.set_clean_at(writes.idle_generation.filter(|_| state.is_stored));
        patch.flush()?;
        Ok(report)
    }
}

/// Writes the patch, and lists every change even if the patch fails part way.
fn write_patch(
    mut writer: PatchWriter<impl Write>,
    excluded: &Globs,
    before: &Entries,
    after: &Entries,
) -> Report {
    let mut report = Report::default();
    for (name, change) in compare(writer.dir, before, after) {
        if excluded.cover(OsStr::from_bytes(name).as_ref()) {
            continue;
        }
        let display_path = paths::to_display_string(&writer.masker.mask(name));
        let [old, new] = [before, after].map(|entries| entries.get(name).filter(|entry| entry.is_file()));
        if report.patch_error.is_none()
            && let Err(error) = writer.add(name, old, new)
        {
            report.patch_error = Some(format!("`{display_path:.300}` cannot be in the patch: {error:#}"));
        }
        report.changes.push((display_path, change));
    }
    report
}

/// Replaces a file's content in its existing disk blocks. Each freed block would become a hole in the volume,
/// and every hole slows every later checkpoint.
fn overwrite(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = fs::File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)
}

/// Whether the write tracker sees all of `dir`: no symlink leads to it, and nothing is mounted at or below
/// it.
pub fn is_on_volume(dir: &Path) -> bool {
    if !dir.canonicalize().is_ok_and(|real| real == dir) {
        return false;
    }
    let Ok(mounts) = fs::read("/proc/self/mountinfo") else { return false };
    let mounts = String::from_utf8_lossy(&mounts);
    // The fifth field of each line is the mount point.
    let mut mount_points = mounts.lines().filter_map(|line| line.split(' ').nth(4));
    !mount_points.any(|mount_point| Path::new(mount_point).starts_with(dir))
}

/// The files that were added, modified or deleted, sorted by path.
fn compare<'a>(dir: &Path, before: &'a Entries, after: &'a Entries) -> Vec<(&'a Vec<u8>, Change)> {
    let files = |entries: &'a Entries| entries.iter().filter(|(_, entry)| entry.is_file());
    let present =
        files(after).filter_map(|(name, entry)| match before.get(name).filter(|known| known.is_file()) {
            None => Some((name, Change::Added)),
            Some(known) => {
                (known.mode != entry.mode || !known.same_content(entry)).then_some((name, Change::Modified))
            }
        });
    // A file that a new ignore rule hides has not been deleted.
    let is_newly_ignored = |name: &[u8]| {
        let path = dir.join(OsStr::from_bytes(name));
        has_no_symlink_above(&path)
            && path.symlink_metadata().is_ok_and(|metadata| Entry::mode_of(&metadata).is_some())
    };
    let deleted = files(before)
        .filter(|(name, _)| !after.get(*name).is_some_and(Entry::is_file) && !is_newly_ignored(name));
    let mut changes: Vec<_> = present.chain(deleted.map(|(name, _)| (name, Change::Deleted))).collect();
    changes.sort_by_key(|(name, _)| *name);
    changes
}
