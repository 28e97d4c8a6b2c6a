//! Puts the files of commits into an archive, straight from Git's objects.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufWriter, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use gix::index::entry::Mode;
use gix::{ObjectId, Repository};
use tar::{EntryType, Header};

const ENTRY_LIMIT: usize = 500_000;
/// How a file begins whose content is stored by Git LFS.
const LFS_POINTER_START: &[u8] = b"version https://git-lfs.github.com/spec/v1\n";
const LFS_POINTER_LIMIT: usize = 1024;

/// The limits apply to a repository and its submodules together.
pub struct Archive {
    builder: tar::Builder<BufWriter<File>>,
    limit_mib: u64,
    bytes: u64,
    entries: usize,
    pub lfs_pointers: Vec<PathBuf>,
}

impl Archive {
    pub fn new(file: File, limit_mib: u64) -> Self {
        let mut builder = tar::Builder::new(BufWriter::new(file));
        builder.sparse(false);
        Self { builder, limit_mib, bytes: 0, entries: 0, lfs_pointers: Vec::new() }
    }

    /// Refuses a tree with too many entries, or one that is too deep. A few small trees that refer to each other
    /// many times can expand to billions of files, so call this before making an index.
    pub fn count_entries(&mut self, repository: &Repository, commit: ObjectId) -> Result<()> {
        let mut trees = vec![(repository.find_commit(commit)?.tree_id()?.detach(), 0)];
        while let Some((tree, depth)) = trees.pop() {
            for entry in repository.find_tree(tree)?.iter() {
                let entry = entry?;
                self.entries += 1;
                ensure!(
                    self.entries <= ENTRY_LIMIT && depth < 256,
                    "the repository has over {ENTRY_LIMIT} files, or folders over 256 deep"
                );
                if entry.mode().is_tree() {
                    trees.push((entry.object_id(), depth + 1));
                }
            }
        }
        Ok(())
    }

    /// Adds the files of `index` below `folder`. A submodule becomes an empty folder, as after `git clone`.
    pub fn add_files(
        &mut self,
        folder: &Path,
        repository: &Repository,
        index: &gix::index::File,
    ) -> Result<()> {
        let now = UNIX_EPOCH.elapsed()?.as_secs();
        for entry in index.entries() {
            let path = folder.join(OsStr::from_bytes(entry.path(index)));
            let content = match entry.mode {
                Mode::COMMIT => Vec::new(),
                _ => repository
                    .find_blob(entry.id)
                    .with_context(|| format!("read {}", path.display()))?
                    .take_data(),
            };
            self.bytes += content.len() as u64;
            ensure!(
                self.bytes <= self.limit_mib << 20,
                "the repository's files are over the limit of {} MiB",
                self.limit_mib
            );
            if content.len() < LFS_POINTER_LIMIT && content.starts_with(LFS_POINTER_START) {
                self.lfs_pointers.push(path.clone());
            }

            let mut header = Header::new_gnu();
            header.set_mtime(now);
            header.set_mode(if entry.mode == Mode::FILE { 0o644 } else { 0o755 });
            header.set_size(0);
            if entry.mode == Mode::SYMLINK {
                header.set_entry_type(EntryType::Symlink);
                self.builder.append_link(&mut header, path, OsStr::from_bytes(&content))?;
            } else {
                let is_submodule = entry.mode == Mode::COMMIT;
                header.set_entry_type(if is_submodule { EntryType::Directory } else { EntryType::Regular });
                header.set_size(content.len() as u64);
                self.builder.append_data(&mut header, path, &content[..])?;
            }
        }
        Ok(())
    }

    pub fn add_git_dir(&mut self, folder: &Path, repository: &Repository) -> Result<()> {
        Ok(self.builder.append_dir_all(folder.join(".git"), repository.git_dir())?)
    }

    pub fn finish(self) -> Result<File> {
        let mut file = self.builder.into_inner()?.into_inner()?;
        file.rewind()?;
        Ok(file)
    }
}
