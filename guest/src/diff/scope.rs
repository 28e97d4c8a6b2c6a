//! The part of the working folder that is looked at.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Paths are from the working folder, which is the empty one.
#[derive(Default)]
pub struct Scope {
    /// With all that is below them.
    touched: HashSet<Vec<u8>>,
    above: HashSet<Vec<u8>>,
}

impl Scope {
    /// `touches` is as from [`berm_sandbox_os::write_tracker::WriteTracker::take`].
    pub fn of(workdir: &Path, touches: &[u8]) -> Self {
        let mut scope = Self::default();
        for path in touches.split(|byte| *byte == 0).filter(|path| !path.is_empty()) {
            // These decide what is ignored in all of their folder.
            let is_plain = |name: &&OsStr| *name != ".git" && *name != ".gitignore";
            let path: PathBuf = Path::new(OsStr::from_bytes(path)).iter().take_while(is_plain).collect();
            if let Some(path) =
                path.strip_prefix(workdir).ok().or(workdir.starts_with(&path).then_some(Path::new("")))
            {
                let path = path.as_os_str().as_bytes();
                scope.above.extend(ancestors(path).map(Vec::from));
                scope.touched.insert(path.into());
            }
        }
        scope
    }

    pub fn is_empty(&self) -> bool {
        self.touched.is_empty()
    }

    pub fn reaches(&self, path: &[u8]) -> bool {
        self.touched.contains(&b""[..])
            || self.above.contains(path)
            || ancestors(path).any(|path| self.touched.contains(path))
    }
}

pub fn parent(path: &[u8]) -> Option<&[u8]> {
    (!path.is_empty()).then(|| &path[..path.iter().rposition(|byte| *byte == b'/').unwrap_or(0)])
}

/// From the path itself, up to the empty one.
pub fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(path), |path| parent(path))
}
