//! The part of the working folder that a diff scans.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Paths are relative to the working folder, whose own path is empty.
#[derive(Default)]
pub struct Scope {
    /// Written paths. Everything below them is in scope too.
    written: HashSet<Vec<u8>>,
    /// Written paths and their ancestors, which a walk must pass through.
    written_ancestors: HashSet<Vec<u8>>,
}

impl Scope {
    /// `written_paths` has the format that [`berm_sandbox_os::write_tracker::WriteTracker::take`] returns.
    pub fn of(workdir: &Path, written_paths: &[u8]) -> Self {
        let mut scope = Self::default();
        for path in written_paths.split(|byte| *byte == 0).filter(|path| !path.is_empty()) {
            // A write to `.git` or `.gitignore` can change what is ignored, so it counts for their whole
            // folder.
            let is_ordinary = |name: &&OsStr| *name != ".git" && *name != ".gitignore";
            let path: PathBuf = Path::new(OsStr::from_bytes(path)).iter().take_while(is_ordinary).collect();
            let relative = match path.strip_prefix(workdir) {
                Ok(relative) => relative,
                Err(_) if workdir.starts_with(&path) => Path::new(""),
                Err(_) => continue,
            };
            let relative = relative.as_os_str().as_bytes();
            scope.written_ancestors.extend(ancestors(relative).map(Vec::from));
            scope.written.insert(relative.into());
        }
        scope
    }

    pub fn is_empty(&self) -> bool {
        self.written.is_empty()
    }

    pub fn includes(&self, path: &[u8]) -> bool {
        self.written.contains(&b""[..])
            || self.written_ancestors.contains(path)
            || ancestors(path).any(|path| self.written.contains(path))
    }
}

pub fn parent(path: &[u8]) -> Option<&[u8]> {
    (!path.is_empty()).then(|| &path[..path.iter().rposition(|byte| *byte == b'/').unwrap_or(0)])
}

/// The path itself, then each parent, ending with the empty path.
pub fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(path), |path| parent(path))
}
