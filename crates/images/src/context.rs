//! The files that were uploaded for a build. Like an image, they are never unpacked on the host, so no link
//! leads out of them.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use berm_protocol::builds::packing::{Files, Kind, Link, Stat};

use crate::layers::{self, Whiteouts};
use crate::tree::{Content, Tree};
use crate::{Limit, TooLarge};

pub struct BuildContext(Tree);

impl BuildContext {
    pub fn empty() -> Result<Self> {
        Ok(Self(Tree::new(Limit { image_limit_mib: 1 })?))
    }

    /// Takes a tar archive, plain or compressed. Blocks the thread.
    pub fn read(archive: impl Read, limit_mib: u64) -> Result<Self> {
        let mut tree = Tree::new(Limit { image_limit_mib: limit_mib })?;
        match layers::add_archive(&mut tree, archive, None, Whiteouts::KeepAsFiles) {
            Err(error) if error.is::<TooLarge>() => Err(anyhow!("they take over {limit_mib} MiB")),
            added => added.map(|()| Self(tree)),
        }
    }
}

impl Files for BuildContext {
    /// All files belong to root, as in Docker.
    fn stat(&self, path: &Path, link: Link) -> Result<Option<Stat>> {
        let tree = &self.0;
        let path = path.as_os_str().as_bytes();
        let found = if link == Link::Follow { tree.follow(path) } else { tree.lookup(path) };
        // A link that leads out of the files, or in a circle, leads nowhere.
        let Ok(Some(id)) = found else { return Ok(None) };
        let node = &tree.nodes[id];
        let kind = match &node.content {
            Content::Folder(_) => Kind::Folder,
            Content::File(range) => Kind::File { bytes: range.end - range.start, identity: (0, id as u64) },
            Content::Symlink(range) => {
                let mut target = Vec::new();
                tree.reader(range)?.read_to_end(&mut target)?;
                Kind::Symlink(OsString::from_vec(target).into())
            }
            Content::Fifo => Kind::Special,
        };
        let mode = node.attributes.permissions.into();
        Ok(Some(Stat { kind, mode, uid: 0, gid: 0, modified: node.attributes.modified, capabilities: None }))
    }

    fn names(&self, folder: &Path) -> Result<Vec<OsString>> {
        let node = self.0.follow(folder.as_os_str().as_bytes()).unwrap_or_default();
        let entries = node.and_then(|node| self.0.entries(node)).into_iter().flatten();
        Ok(entries.map(|(name, _)| OsStr::from_bytes(name).into()).collect())
    }

    fn open(&self, file: &Path) -> Result<impl Read> {
        let content = self.0.file_content(file.as_os_str().as_bytes())?;
        self.0.reader(&content.with_context(|| format!("`{}` is not a file", file.display()))?)
    }
}
