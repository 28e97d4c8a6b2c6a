//! The owner and the time that an imported entry takes from the place it goes to.
//!
//! What exists keeps its owner, and what is new takes its folder's. A file whose content changes gets
//! the present time, so that `make` and its like see it as newer than anything built before.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::time::SystemTime;

use berm_protocol::files::have_same_content;
use rustix::fs::OFlags;

use super::folder::{Folder, Owner, give};

pub struct Inheritance {
    /// The same for all files of one import, so that none of them is newer than another.
    pub now: SystemTime,
    /// Whether new files get the present time too, and not the archive's.
    pub touches_new_files: bool,
}

impl Inheritance {
    /// Call just before the entry `name` moves from `staged` to `target`.
    pub fn apply(&self, staged: &Folder, target: &Folder, name: &OsStr) -> io::Result<()> {
        let Ok(present) = target.at(name).symlink_metadata() else {
            return self.hand_over(staged, name, target.owner()?, self.touches_new_files);
        };
        if !(present.is_file() && staged.at(name).symlink_metadata()?.is_file()) {
            return self.hand_over(staged, name, Owner::of(&present), true);
        }
        let (old, new) = (open(target, name)?, open(staged, name)?);
        let is_changed = !have_same_content(&old, &new)?;
        self.hand_over(staged, name, Owner::of(&present), is_changed)?;
        // An unchanged file must not go back in time, nor look as if it had changed.
        if is_changed { Ok(()) } else { new.set_modified(present.modified()?) }
    }

    /// Gives a staged entry, and all that is below it, to `owner`.
    fn hand_over(&self, staged: &Folder, name: &OsStr, owner: Owner, touch: bool) -> io::Result<()> {
        let metadata = staged.at(name).symlink_metadata()?;
        if Owner::of(&metadata) == owner && !touch {
            return Ok(());
        } else if metadata.is_symlink() {
            return lchown(staged.at(name), Some(owner.user), Some(owner.group));
        }
        let entry = open(staged, name)?;
        give(&entry, owner, metadata.mode())?;
        if metadata.is_dir() {
            let folder = Folder(entry);
            folder.names()?.iter().try_for_each(|name| self.hand_over(&folder, name, owner, touch))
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
