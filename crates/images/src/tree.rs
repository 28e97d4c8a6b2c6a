//! A root filesystem: its names in memory, and its content in one temporary file.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};

use crate::Limit;

const ENTRY_LIMIT: usize = 1_000_000;
const DEPTH_LIMIT: usize = 256;
/// As in Linux.
const LINK_LIMIT: usize = 40;
const NAME_LIMIT: usize = 255;

pub type Id = usize;
pub const ROOT: Id = 0;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Attributes {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: u64,
    pub extended: Vec<(String, Vec<u8>)>,
}

impl Attributes {
    pub fn of_root(permissions: u16) -> Self {
        Self { permissions, ..Self::default() }
    }
}

pub enum Content {
    File(Range<u64>),
    Link(Range<u64>),
    Folder(BTreeMap<Vec<u8>, Name>),
    Fifo,
}

pub struct Name {
    pub node: Id,
    /// The last layer that wrote here or below. Whiteouts hide only what earlier ones wrote.
    layer: usize,
}

pub struct Node {
    pub attributes: Attributes,
    pub content: Content,
}

pub struct Tree {
    pub nodes: Vec<Node>,
    spool: File,
    spooled: u64,
    entries: usize,
    layer: usize,
    pub limit: Limit,
}

impl Tree {
    pub fn new(limit: Limit) -> Result<Self> {
        let root = Node { attributes: Attributes::of_root(0o755), content: Content::Folder(BTreeMap::new()) };
        let spool = tempfile::tempfile().context("create a temporary file")?;
        Ok(Self { nodes: vec![root], spool, spooled: 0, entries: 0, layer: 0, limit })
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    pub fn store(&mut self, source: impl Read, length: u64) -> Result<Range<u64>> {
        self.limit.check(self.spooled.saturating_add(length))?;
        let copied = io::copy(&mut source.take(length), &mut &self.spool)?;
        ensure!(copied == length, "the archive ends too soon");
        self.spooled += length;
        Ok(self.spooled - length..self.spooled)
    }

    /// Only one reader may be in use at a time, and nothing can be stored after the first.
    pub fn reader(&self, range: &Range<u64>) -> Result<io::Take<&File>> {
        (&self.spool).seek(SeekFrom::Start(range.start))?;
        Ok((&self.spool).take(range.end - range.start))
    }

    /// Adds a node, in place of whatever is there. A folder over a folder keeps its entries.
    pub fn add(&mut self, path: &[u8], node: Node) -> Result<()> {
        match (self.lookup(path)?, &node.content) {
            (Some(old), Content::Folder(_)) if self.names(old).is_some() => {
                self.nodes[old].attributes = node.attributes;
                self.folder(path).map(drop)
            }
            _ => {
                self.nodes.push(node);
                self.name(path, self.nodes.len() - 1)
            }
        }
    }

    pub fn add_hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let node = self.lookup(target)?.filter(|node| self.names(*node).is_none());
        self.name(path, node.context("it is a hard link to no file")?)
    }

    /// Removes what earlier layers have at `name` in the folder `path`, or at every name.
    pub fn hide(&mut self, path: &[u8], name: Option<&[u8]>) -> Result<()> {
        let folder = self.folder(path)?;
        self.hide_in(folder, name);
        Ok(())
    }

    fn hide_in(&mut self, folder: Id, only: Option<&[u8]>) {
        let Content::Folder(names) = &mut self.nodes[folder].content else { return };
        let chosen = match only {
            Some(name) => vec![name.to_vec()],
            None => names.keys().cloned().collect(),
        };
        let mut newer = Vec::new();
        for name in chosen {
            match names.get(&name) {
                Some(found) if found.layer == self.layer => newer.push(found.node),
                _ => drop(names.remove(&name)),
            }
        }
        newer.into_iter().for_each(|node| self.hide_in(node, None));
    }

    /// The content of the file at `path`, through any links.
    pub fn file(&self, path: &[u8]) -> Result<Option<Range<u64>>> {
        let node = self.resolve(path)?.last().map_or(Some(ROOT), |(_, node)| *node);
        Ok(match node.map(|node| &self.nodes[node].content) {
            Some(Content::File(range)) => Some(range.clone()),
            _ => None,
        })
    }

    /// The node at `path`, which may itself be a link.
    pub fn lookup(&self, path: &[u8]) -> Result<Option<Id>> {
        let (parent, name) = split(path);
        let last = |path| anyhow::Ok(self.resolve(path)?.last().map_or(Some(ROOT), |(_, node)| *node));
        match name {
            b"" | b"." | b".." => last(path),
            _ => Ok(last(parent)?.and_then(|folder| Some(self.names(folder)?.get(name)?.node))),
        }
    }

    pub fn names(&self, node: Id) -> Option<&BTreeMap<Vec<u8>, Name>> {
        match &self.nodes[node].content {
            Content::Folder(names) => Some(names),
            _ => None,
        }
    }

    fn name(&mut self, path: &[u8], node: Id) -> Result<()> {
        let (parent, name) = split(path);
        ensure!(!matches!(name, b"" | b"." | b".."), "it names a folder, and is none");
        let folder = self.folder(parent)?;
        self.set(folder, name.into(), node, true)
    }

    fn set(&mut self, folder: Id, name: Vec<u8>, node: Id, is_new: bool) -> Result<()> {
        ensure!(
            name.len() <= NAME_LIMIT && !name.contains(&0),
            "a name is over {NAME_LIMIT} bytes, or holds NUL"
        );
        self.entries += usize::from(is_new);
        ensure!(self.entries <= ENTRY_LIMIT, "the image has over {ENTRY_LIMIT} entries");
        let Content::Folder(names) = &mut self.nodes[folder].content else { bail!("it is below a file") };
        names.insert(name, Name { node, layer: self.layer });
        Ok(())
    }

    /// Creates the folders that are missing, and marks all on the way as this layer's.
    fn folder(&mut self, path: &[u8]) -> Result<Id> {
        self.resolve(path)?.into_iter().try_fold(ROOT, |folder, (name, found)| {
            let node = found.unwrap_or_else(|| {
                let content = Content::Folder(BTreeMap::new());
                self.nodes.push(Node { attributes: Attributes::of_root(0o755), content });
                self.nodes.len() - 1
            });
            self.set(folder, name, node, found.is_none()).map(|()| node)
        })
    }

    /// The names from the root to `path` with all links followed, each with its node if it exists.
    fn resolve(&self, path: &[u8]) -> Result<Vec<(Vec<u8>, Option<Id>)>> {
        let segments = |path: &[u8]| path.split(|byte| *byte == b'/').map(Vec::from).collect::<VecDeque<_>>();
        let (mut ahead, mut links) = (segments(path), 0);
        let mut walked: Vec<(Vec<u8>, Option<Id>)> = Vec::new();
        while let Some(name) = ahead.pop_front() {
            if name == b".." {
                walked.pop().context("it would escape the root")?;
            } else if !matches!(&name[..], b"" | b".") {
                let folder = walked.last().map_or(Some(ROOT), |(_, node)| *node);
                let node = folder.and_then(|folder| Some(self.names(folder)?.get(&name)?.node));
                if let Some(Content::Link(range)) = node.map(|node| &self.nodes[node].content) {
                    links += 1;
                    ensure!(links <= LINK_LIMIT, "its links lead in a circle");
                    let mut target = vec![0; (range.end - range.start) as usize];
                    self.spool.read_exact_at(&mut target, range.start)?;
                    if target.starts_with(b"/") {
                        walked.clear();
                    }
                    ahead = segments(&target).into_iter().chain(ahead).collect();
                } else {
                    ensure!(walked.len() < DEPTH_LIMIT, "it is over {DEPTH_LIMIT} folders deep");
                    walked.push((name, node));
                }
            }
        }
        Ok(walked)
    }
}

/// A path's folder and its last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let path = &path[..path.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1)];
    path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1))
}
