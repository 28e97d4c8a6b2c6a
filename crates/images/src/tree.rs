//! A root filesystem: its folder structure in memory, and the content of all files in one temporary file.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};

use crate::Limit;

const ENTRY_LIMIT: usize = 1_000_000;
const DEPTH_LIMIT: usize = 256;
/// How many symlinks one path may go through, as in Linux.
const SYMLINK_LIMIT: usize = 40;
const NAME_LIMIT: usize = 255;

/// An index into [`Tree::nodes`].
pub type NodeId = usize;
pub const ROOT: NodeId = 0;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Attributes {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: u64,
    pub xattrs: Vec<(String, Vec<u8>)>,
}

impl Attributes {
    pub fn owned_by_root(permissions: u16) -> Self {
        Self { permissions, ..Self::default() }
    }
}

/// The ranges are positions in the tree's temporary file. A symlink's content is its target.
pub enum Content {
    File(Range<u64>),
    Symlink(Range<u64>),
    Folder(BTreeMap<Vec<u8>, DirEntry>),
    Fifo,
}

pub struct DirEntry {
    pub node: NodeId,
    /// The last layer that wrote at or below this entry. Whiteouts hide only what earlier layers wrote.
    layer: usize,
}

/// What an OCI whiteout removes from a folder.
#[derive(Clone, Copy)]
pub enum Whiteout<'a> {
    Name(&'a [u8]),
    /// Every entry.
    Opaque,
}

/// An inode. With hard links, several entries point at the same node.
pub struct Node {
    pub attributes: Attributes,
    pub content: Content,
}

pub struct Tree {
    pub nodes: Vec<Node>,
    content_file: File,
    content_bytes: u64,
    entry_count: usize,
    layer: usize,
    pub limit: Limit,
}

impl Tree {
    pub fn new(limit: Limit) -> Result<Self> {
        let root =
            Node { attributes: Attributes::owned_by_root(0o755), content: Content::Folder(BTreeMap::new()) };
        let content_file = tempfile::tempfile().context("create a temporary file")?;
        Ok(Self { nodes: vec![root], content_file, content_bytes: 0, entry_count: 0, layer: 0, limit })
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// Appends `length` bytes to the temporary file, and returns their position.
    pub fn store_content(&mut self, source: impl Read, length: u64) -> Result<Range<u64>> {
        self.limit.check(self.content_bytes.saturating_add(length))?;
        let copied = io::copy(&mut source.take(length), &mut &self.content_file)?;
        ensure!(copied == length, "the archive ends too soon");
        self.content_bytes += length;
        Ok(self.content_bytes - length..self.content_bytes)
    }

    /// Only one reader may be in use at a time, and no content may be stored once a reader was made.
    pub fn reader(&self, range: &Range<u64>) -> Result<io::Take<&File>> {
        (&self.content_file).seek(SeekFrom::Start(range.start))?;
        Ok((&self.content_file).take(range.end - range.start))
    }

    /// Adds a node, in place of whatever is there. A folder that replaces a folder keeps the old entries.
    pub fn add(&mut self, path: &[u8], node: Node) -> Result<()> {
        match (self.lookup(path)?, &node.content) {
            (Some(old), Content::Folder(_)) if self.entries(old).is_some() => {
                self.nodes[old].attributes = node.attributes;
                self.create_folders(path).map(drop)
            }
            _ => {
                self.nodes.push(node);
                self.link(path, self.nodes.len() - 1)
            }
        }
    }

    pub fn add_hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let node = self.lookup(target)?.filter(|node| self.entries(*node).is_none());
        self.link(path, node.context("it is a hard link to no file")?)
    }

    /// Removes entries of earlier layers from the folder at `path`.
    pub fn apply_whiteout(&mut self, path: &[u8], whiteout: Whiteout) -> Result<()> {
        let folder = self.create_folders(path)?;
        self.apply_whiteout_in(folder, whiteout);
        Ok(())
    }

    fn apply_whiteout_in(&mut self, folder: NodeId, whiteout: Whiteout) {
        let Content::Folder(entries) = &mut self.nodes[folder].content else { return };
        let hidden_names = match whiteout {
            Whiteout::Name(name) => vec![name.to_vec()],
            Whiteout::Opaque => entries.keys().cloned().collect(),
        };
        let mut kept = Vec::new();
        for name in hidden_names {
            match entries.get(&name) {
                Some(entry) if entry.layer == self.layer => kept.push(entry.node),
                _ => {
                    entries.remove(&name);
                }
            }
        }
        // A folder that the current layer wrote to stays, but may still hold entries of earlier layers.
        for node in kept {
            self.apply_whiteout_in(node, Whiteout::Opaque);
        }
    }

    /// The position of the content of the regular file at `path`. Follows symlinks.
    pub fn file_content(&self, path: &[u8]) -> Result<Option<Range<u64>>> {
        Ok(match self.follow(path)?.map(|node| &self.nodes[node].content) {
            Some(Content::File(range)) => Some(range.clone()),
            _ => None,
        })
    }

    /// The node that `path` leads to, with all symlinks followed.
    pub fn follow(&self, path: &[u8]) -> Result<Option<NodeId>> {
        Ok(last_node(&self.resolve(path)?))
    }

    /// The node at `path`. A symlink in the last segment is not followed.
    pub fn lookup(&self, path: &[u8]) -> Result<Option<NodeId>> {
        let (parent, name) = split(path);
        if matches!(name, b"" | b"." | b"..") {
            return self.follow(path);
        }
        Ok(self.follow(parent)?.and_then(|folder| self.child(folder, name)))
    }

    fn child(&self, folder: NodeId, name: &[u8]) -> Option<NodeId> {
        Some(self.entries(folder)?.get(name)?.node)
    }

    /// `None` if the node is not a folder.
    pub fn entries(&self, node: NodeId) -> Option<&BTreeMap<Vec<u8>, DirEntry>> {
        match &self.nodes[node].content {
            Content::Folder(entries) => Some(entries),
            _ => None,
        }
    }

    /// Gives `node` the name `path`, in place of any entry that is there.
    fn link(&mut self, path: &[u8], node: NodeId) -> Result<()> {
        let (parent, name) = split(path);
        ensure!(!matches!(name, b"" | b"." | b".."), "it names a folder, and is none");
        let folder = self.create_folders(parent)?;
        self.entry_count += 1;
        self.set_entry(folder, name.into(), node)
    }

    /// The caller counts a new entry in `entry_count` first.
    fn set_entry(&mut self, folder: NodeId, name: Vec<u8>, node: NodeId) -> Result<()> {
        ensure!(
            name.len() <= NAME_LIMIT && !name.contains(&0),
            "a name is over {NAME_LIMIT} bytes, or holds NUL"
        );
        ensure!(self.entry_count <= ENTRY_LIMIT, "it has over {ENTRY_LIMIT} entries");
        let Content::Folder(entries) = &mut self.nodes[folder].content else { bail!("it is below a file") };
        entries.insert(name, DirEntry { node, layer: self.layer });
        Ok(())
    }

    /// Like `mkdir -p`. Also marks every entry on the way as written by the current layer.
    fn create_folders(&mut self, path: &[u8]) -> Result<NodeId> {
        let mut folder = ROOT;
        for segment in self.resolve(path)? {
            let node = match segment.node {
                Some(node) => node,
                None => {
                    let content = Content::Folder(BTreeMap::new());
                    self.nodes.push(Node { attributes: Attributes::owned_by_root(0o755), content });
                    self.entry_count += 1;
                    self.nodes.len() - 1
                }
            };
            self.set_entry(folder, segment.name, node)?;
            folder = node;
        }
        Ok(folder)
    }

    /// The segments from the root to `path`, with all symlinks followed.
    fn resolve(&self, path: &[u8]) -> Result<Vec<Segment>> {
        let names_in = |path: &[u8]| path.split(|byte| *byte == b'/').map(Vec::from).collect::<VecDeque<_>>();
        let mut remaining = names_in(path);
        let mut resolved = Vec::new();
        let mut symlinks_followed = 0;
        while let Some(name) = remaining.pop_front() {
            if matches!(&name[..], b"" | b".") {
                continue;
            }
            if name == b".." {
                resolved.pop().context("it would escape the root")?;
                continue;
            }
            let node = last_node(&resolved).and_then(|folder| self.child(folder, &name));
            if let Some(Content::Symlink(range)) = node.map(|node| &self.nodes[node].content) {
                symlinks_followed += 1;
                ensure!(symlinks_followed <= SYMLINK_LIMIT, "its links lead in a circle");
                let mut target = vec![0; (range.end - range.start) as usize];
                self.content_file.read_exact_at(&mut target, range.start)?;
                if target.starts_with(b"/") {
                    resolved.clear();
                }
                remaining = names_in(&target).into_iter().chain(remaining).collect();
            } else {
                ensure!(resolved.len() < DEPTH_LIMIT, "it is over {DEPTH_LIMIT} folders deep");
                resolved.push(Segment { name, node });
            }
        }
        Ok(resolved)
    }
}

/// One name in a resolved path.
struct Segment {
    name: Vec<u8>,
    /// `None` if nothing exists under that name.
    node: Option<NodeId>,
}

/// The node that a resolved path leads to, if it exists.
fn last_node(segments: &[Segment]) -> Option<NodeId> {
    segments.last().map_or(Some(ROOT), |segment| segment.node)
}

/// Splits a path into its folder and its last name. Trailing slashes are ignored.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let trimmed_length = path.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1);
    let path = &path[..trimmed_length];
    let name_start = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
    path.split_at(name_start)
}
