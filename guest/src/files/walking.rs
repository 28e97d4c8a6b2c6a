//! Walks the files that no ignore rule picks.

use std::path::Path;

use anyhow::{Result, ensure};
use berm_protocol::files::Refusal;
use ignore::{WalkBuilder, WalkParallel};

const THREADS: usize = 4;

/// Walks what no rule picks, less the paths that `skips` picks.
pub fn walk(folder: &Path, skips: impl Fn(&Path) -> bool + Send + Sync + 'static) -> Result<WalkParallel> {
    // Opening a FIFO of that name would never return.
    let has_odd_rules = |folder: &Path| {
        folder.join(".gitignore").metadata().is_ok_and(|rules| !rules.is_file() && !rules.is_dir())
    };
    ensure!(
        !folder.ancestors().any(has_odd_rules),
        Refusal::InvalidPath.because("A .gitignore is not a regular file.")
    );
    let mut walk = WalkBuilder::new(folder);
    walk.standard_filters(false).parents(true).git_ignore(true).git_exclude(true).require_git(false);
    walk.filter_entry(move |entry| {
        let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
        !(skips(entry.path()) || is_folder && has_odd_rules(entry.path()))
    });
    let threads = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(THREADS));
    Ok(walk.threads(threads).build_parallel())
}
