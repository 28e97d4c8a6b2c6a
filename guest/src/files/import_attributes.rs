//! Chooses the owner and modification time of each imported entry, from its destination.
//!
//! An existing path keeps its owner, and a new path takes the owner of its folder. A file whose content
//! changes gets the current time, so that tools such as `make` see the file as newer than anything built
//! before.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::time::SystemTime;

use berm_protocol::files::have_same_content;
use rustix::fs::OFlags;

use super::folder::{Folder, Owner, set_owner_and_mode};

pub struct ImportAttributes {
    /// The same for all files of one import, so that none of them is newer than another.
    pub now: SystemTime,
    /// Whether new files also get the current time, instead of the time in the archive.
    pub touches_new_files: bool,
}

impl ImportAttributes {
    /// Call just before the entry `name` moves from `staged` to `target`.
    pub fn apply(&self, staged: &Folder, target: &Folder, name: &OsStr) -> io::Result<()> {
        let Ok(existing) = target.entry_path(name).symlink_metadata() else {
            return self.set_recursively(staged, name, target.owner()?, self.touches_new_files);
        };
        if !(existing.is_file() && staged.entry_path(name).symlink_metadata()?.is_file()) {
            return self.set_recursively(staged, name, Owner::of(&existing), true);
        }
        let old = open(target, name)?;
        let new = open(staged, name)?;
        let is_changed = !have_same_content(&old, &new)?;
        self.set_recursively(staged, name, Owner::of(&existing), is_changed)?;
        // An unchanged file must not go back in time, nor look as if it had changed.
        if is_changed { Ok(()) } else { new.set_modified(existing.modified()?) }
    }

    /// Gives a staged entry, and everything below it, to `owner`. With `touch`, files also get the current
    /// time.
    fn set_recursively(&self, staged: &Folder, name: &OsStr, owner: Owner, touch: bool) -> io::Result<()> {
        let metadata = staged.entry_path(name).symlink_metadata()?;
        if Owner::of(&metadata) == owner && !touch {
            return Ok(());
        } else if metadata.is_symlink() {
            return lchown(staged.entry_path(name), Some(owner.user), Some(owner.group));
        }
        let entry = open(staged, name)?;
        set_owner_and_mode(&entry, owner, metadata.mode())?;
        if metadata.is_dir() {
            let folder = Folder(entry);
            folder.names()?.iter().try_for_each(|name| self.set_recursively(&folder, name, owner, touch))
        } else if touch {
            entry.set_modified(self.now)
        } else {
            Ok(())
        }
    }
}

fn open(folder: &Folder, name: &OsStr) -> io::Result<File> {
    folder.open_below(name.as_ref(), OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)
}
