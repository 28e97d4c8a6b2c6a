//! Which files changed in a folder, less those that Git would ignore.
//!
//! The base is an index of each file's Git blob id, and a folder with their contents. It is kept on the
//! volume, so that a restart or a fork need not read every file again. It is only a cache: a Run
//! always starts by bringing it up to date, so a missing or newer one costs nothing but time.
//!
//! Only the paths that were touched are looked at, provided that the base was right when they
//! began to be recorded, and that no write can have escaped the record.

mod binary;
mod chunks;
mod contents;
mod index;
mod patch;
mod scan;
mod scope;
mod seal;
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
use berm_protocol::link::PIECE_BYTES;
use berm_protocol::masking::Masker;
use berm_protocol::paths;
use berm_sandbox_os::write_tracker;

use self::contents::Contents;
use self::index::{Entries, Entry, Index};
use self::scan::is_reached_directly;
use self::scope::Scope;
use self::seal::Seal;
use self::writer::{Limited, PatchWriter};

/// With the version of the base's format. A base of any other version is made anew.
const FOLDER: &str = "diff-base.v2";
/// For scanning and writing the patch together. The worker waits a minute longer.
const TIME_LIMIT: Duration = Duration::from_secs(240);

pub struct Base {
    folder: PathBuf,
    contents: Contents,
    pub seal: Seal,
    state: Mutex<State>,
}

struct State {
    index: Index,
    /// Whether the folder differs from the index only where it was touched.
    is_followed: bool,
    is_stored: bool,
}

/// What has happened since the base was last advanced.
pub struct Since {
    /// The seal's mark, if no process was left and the folder was wholly on the volume just before
    /// the touches were taken.
    pub quiet: Option<u64>,
    pub touches: Vec<u8>,
}

/// How the working folder differed from the base.
#[derive(Default)]
pub struct Report {
    /// By path.
    pub changes: Vec<(String, Change)>,
    /// Why the patch is not whole.
    pub patch_error: Option<String>,
}

impl Base {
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
        let (seal, is_followed) = Seal::open(folder.join("seal"), is_checkpoint);
        let state =
            Mutex::new(State { index: Index::new(folder.join("index")), is_followed, is_stored: true });
        Self { contents: Contents(folder.join("contents")), folder, seal, state }
    }

    /// Makes `dir` as it is now the base. With a `masker`, writes a patch to `wire` and reports how it
    /// differs from the last.
    pub fn advance<W: Write>(
        &self,
        dir: &Path,
        wire: &mut W,
        since: impl FnOnce(&mut W) -> Result<Since>,
        masker: Option<Masker>,
    ) -> Result<Report> {
        let deadline = Instant::now() + TIME_LIMIT;
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (was_followed, since) = (std::mem::take(&mut state.is_followed), since(wire)?);
        let is_followed = was_followed && since.quiet.is_some();
        let scope =
            Arc::new(Scope::of(dir, if is_followed { &since.touches } else { write_tracker::EVERYTHING }));
        let (mut report, mut patch) = (Report::default(), BufWriter::with_capacity(PIECE_BYTES, wire));
        if !scope.is_empty() {
            self.seal.set(None);
            ["index", "contents"].iter().for_each(|name| drop(fs::create_dir_all(self.folder.join(name))));
            let before = state.index.within(&scope);
            let after = self.contents.scan(dir, scope, &before)?;
            if let Some(masker) = masker {
                let out = Limited::new(&mut patch);
                let writer = PatchWriter { out, dir, contents: &self.contents, masker, deadline };
                report = describe(writer, &before, &after);
            }
            state.is_stored = state.index.replace(&before, &after);
            for (name, entry) in &before {
                let successor = after.get(name).and_then(|entry| entry.blob);
                if let Some(stale) = entry.blob.filter(|id| successor != Some(*id)) {
                    self.contents.retire(name, stale, successor);
                }
            }
        }
        state.is_followed = since.quiet.is_some();
        self.seal.set(since.quiet.filter(|_| state.is_stored));
        patch.flush()?;
        Ok(report)
    }
}

/// Lists every change, also after the patch has failed.
fn describe(mut writer: PatchWriter<impl Write>, before: &Entries, after: &Entries) -> Report {
    let mut report = Report::default();
    for (name, change) in compare(writer.dir, before, after) {
        let shown = paths::text_of(&writer.masker.mask(name, false));
        let [old, new] = [before, after].map(|entries| entries.get(name).filter(|entry| entry.is_file()));
        if report.patch_error.is_none()
            && let Err(error) = writer.add(name, old, new)
        {
            report.patch_error = Some(format!("`{shown:.300}` cannot be in the patch: {error:#}"));
        }
        report.changes.push((shown, change));
    }
    report
}

/// Keeps the file's blocks. Each that was freed would become a hole in the volume, and every later
/// checkpoint takes time for each hole.
fn overwrite(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = fs::File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)
}

/// Whether all of `dir` is where its touches are recorded.
pub fn is_on_volume(dir: &Path) -> bool {
    dir.canonicalize().is_ok_and(|real| real == dir)
        && fs::read("/proc/self/mountinfo")
            .is_ok_and(|mounts| !String::from_utf8_lossy(&mounts).contains(&format!(" {}", dir.display())))
}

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
    let hidden = |name: &[u8]| {
        let path = dir.join(OsStr::from_bytes(name));
        is_reached_directly(&path)
            && path.symlink_metadata().is_ok_and(|metadata| Entry::mode_of(&metadata).is_some())
    };
    let deleted =
        files(before).filter(|(name, _)| !after.get(*name).is_some_and(Entry::is_file) && !hidden(name));
    let mut changes: Vec<_> = present.chain(deleted.map(|(name, _)| (name, Change::Deleted))).collect();
    changes.sort_by_key(|(name, _)| *name);
    changes
}
