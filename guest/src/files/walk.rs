//! Walks a folder in parallel, following Git's ignore rules.

use std::path::Path;

use anyhow::{Result, ensure};
use berm_protocol::files::RefusalKind;
use ignore::{WalkBuilder, WalkParallel};

const THREAD_LIMIT: usize = 4;

/// Walks the paths that Git would not ignore, except those for which `is_skipped` is true.
pub fn walk(
    folder: &Path,
    is_skipped: impl Fn(&Path) -> bool + Send + Sync + 'static,
) -> Result<WalkParallel> {
    // Opening a `.gitignore` that is a FIFO would block for ever.
    let has_special_gitignore = |folder: &Path| {
        folder.join(".gitignore").metadata().is_ok_and(|rules| !rules.is_file() && !rules.is_dir())
    };
    ensure!(
        !folder.ancestors().any(has_special_gitignore),
        RefusalKind::InvalidPath.because("A .gitignore is not a regular file.")
    );
    let mut walk = WalkBuilder::new(folder);
    walk.standard_filters(false).parents(true).git_ignore(true).git_exclude(true).require_git(false);
    walk.filter_entry(move |entry| {
        let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
        !(is_skipped(entry.path()) || is_folder && has_special_gitignore(entry.path()))
    });
    let threads = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(THREAD_LIMIT));
    Ok(walk.threads(threads).build_parallel())
}
