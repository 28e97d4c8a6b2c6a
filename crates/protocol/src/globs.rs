//! The globs that choose which files of a batch's task are collected, and which are excluded. The API compiles
//! them to check them, and the agent to use them.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use globset::{GlobBuilder, GlobSet};

/// Paths are relative to the working folder.
#[derive(Default)]
pub struct Globs {
    set: GlobSet,
    /// For each glob, the folders that it begins with, up to the first wildcard.
    fixed_starts: Vec<PathBuf>,
}

impl Globs {
    /// Each glob matches from the top of the working folder, as in a shell.
    pub fn from_top(globs: &[String]) -> Result<Self> {
        Self::new(globs.iter().map(|glob| trim(glob).into()))
    }

    /// A glob with no `/` before its end matches at any depth, as in a `.gitignore`.
    pub fn at_any_depth(globs: &[String]) -> Result<Self> {
        Self::new(globs.iter().map(|glob| match glob.trim_end_matches('/').contains('/') {
            true => trim(glob).into(),
            false => format!("**/{}", trim(glob)),
        }))
    }

    fn new(globs: impl Iterator<Item = String>) -> Result<Self> {
        let mut set = GlobSet::builder();
        let mut fixed_starts = Vec::new();
        for glob in globs {
            let is_inside = !glob.split('/').any(|name| matches!(name, "" | ".."));
            ensure!(is_inside, "{glob:?} is not a path from the top of the workspace");
            let compiled = GlobBuilder::new(&glob).literal_separator(true).build();
            set.add(compiled.map_err(|error| anyhow!("{glob:?} is no glob: {}", error.kind()))?);
            let is_fixed = |name: &&str| !name.contains(['*', '?', '[', '{', '\\']);
            fixed_starts.push(glob.split('/').take_while(is_fixed).collect());
        }
        Ok(Self { set: set.build()?, fixed_starts })
    }

    /// Whether a glob matches the path, or a folder above it.
    pub fn cover(&self, path: &Path) -> bool {
        path.ancestors().any(|path| path != Path::new("") && self.set.is_match(path))
    }

    /// False if nothing in the folder can be covered.
    pub fn may_cover_part_of(&self, folder: &Path) -> bool {
        self.fixed_starts.iter().any(|start| start.starts_with(folder) || folder.starts_with(start))
    }
}

fn trim(glob: &str) -> &str {
    match glob.trim_start_matches("./").trim_end_matches('/') {
        "." => "*",
        "" if glob.starts_with('.') => "*",
        trimmed => trimmed,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_glob_covers_whole_folders_and_is_anchored_as_documented() {
        let covered = |globs: Result<Globs>| {
            let globs = globs.unwrap();
            let paths = ["a.xml", "out/b.xml", "src/out/c", "output"];
            paths.into_iter().filter(|path| globs.cover(path.as_ref())).collect::<Vec<_>>()
        };
        assert_eq!(covered(Globs::from_top(&["*.xml".into()])), ["a.xml"]);
        assert_eq!(covered(Globs::from_top(&["./out/".into()])), ["out/b.xml"]);
        assert_eq!(covered(Globs::from_top(&[".".into()])).len(), 4);
        assert_eq!(covered(Globs::at_any_depth(&["out/".into()])), ["out/b.xml", "src/out/c"]);
        assert_eq!(covered(Globs::at_any_depth(&["./out".into()])), ["out/b.xml"]);
        for refused in ["/workspace/out", "../out", "", "/", "a[", "{a"] {
            assert!(Globs::from_top(&[refused.into()]).is_err(), "{refused}");
            assert!(Globs::at_any_depth(&[refused.into()]).is_err(), "{refused}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_folder_is_skipped_that_has_a_covered_path(
            glob in r"((a|b|\*|\*\*|a\*|\{a,b/a\})/){0,2}(a|b|\*)", path in "([ab]/){1,3}[ab]",
        ) {
            let globs = Globs::from_top(&[glob]).unwrap();
            let path = Path::new(&path);
            if globs.cover(path) {
                prop_assert!(path.ancestors().skip(1).all(|folder| globs.may_cover_part_of(folder)));
            }
        }
    }
}
