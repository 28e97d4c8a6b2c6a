//! Selects the sources of a `COPY` or an `ADD`, and packs them as a tar archive. The API does this with a
//! build's context, and the agent with the files of an earlier stage.
//!
//! A file that a source names directly is called `file/NAME` in the archive, because the destination may rename
//! it. The content of a folder or of an unpacked archive is below `content/`.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use globset::{GlobBuilder, GlobMatcher};
use tar::{EntryType, Header};

use crate::tarballs;

pub const FILE_PREFIX: &str = "file";
pub const CONTENT_PREFIX: &str = "content";
/// The name of the pax record that holds a file's capabilities.
pub const CAPABILITIES_RECORD: &str = "SCHILY.xattr.security.capability";
const DEPTH_LIMIT: usize = 256;
const TAR_BLOCK_BYTES: u64 = 512;

/// A tree of files. All paths are absolute.
pub trait Files {
    /// `None` if nothing is there.
    fn stat(&self, path: &Path, link: Link) -> Result<Option<Stat>>;
    /// The names in a folder, in byte order. Empty if `folder` is anything else.
    fn names(&self, folder: &Path) -> Result<Vec<OsString>>;
    fn open(&self, file: &Path) -> Result<impl Read>;
}

/// What to do with a symlink at the end of a path.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Link {
    Follow,
    Keep,
}

pub struct Stat {
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds since the Unix epoch.
    pub modified: u64,
    pub capabilities: Option<Vec<u8>>,
}

pub enum Kind {
    Folder,
    /// Hard links to one file have the same `identity`.
    File {
        bytes: u64,
        identity: (u64, u64),
    },
    Symlink(PathBuf),
    /// A socket, a FIFO or a device, which is left out.
    Special,
}

/// The absolute form of a path, without `.` and `..`. No `..` leads above the root.
pub fn clean_path(path: &Path) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => {
                clean.pop();
            }
            _ => {}
        }
    }
    clean
}

/// Compiles a pattern in Docker's syntax, in which braces mean nothing.
pub fn wildcard(pattern: &str) -> Result<GlobMatcher> {
    let escaped = pattern.replace('{', "\\{").replace('}', "\\}");
    let glob = GlobBuilder::new(&escaped).literal_separator(true).build();
    Ok(glob.ok().with_context(|| format!("`{pattern}` is not a valid pattern"))?.compile_matcher())
}

/// The paths that a source matches. A source with a wildcard may match nothing, and any other must exist.
pub fn find(files: &impl Files, source: &str) -> Result<Vec<PathBuf>> {
    let has_wildcard = |text: &str| text.contains(['*', '?', '[']);
    let mut found = vec![PathBuf::from("/")];
    for name in clean_path(source.as_ref()).iter().skip(1).filter_map(OsStr::to_str) {
        if !has_wildcard(name) {
            found.iter_mut().for_each(|path| path.push(name));
            continue;
        }
        let matcher = wildcard(name)?;
        for folder in std::mem::take(&mut found) {
            let matching = files.names(&folder)?.into_iter().filter(|name| matcher.is_match(name));
            found.extend(matching.map(|name| folder.join(name)));
        }
    }
    let mut existing = Vec::new();
    for path in found {
        if files.stat(&path, Link::Keep)?.is_some() {
            existing.push(path);
        }
    }
    ensure!(has_wildcard(source) || !existing.is_empty(), "`{source}` was not found");
    Ok(existing)
}

pub struct Packer<W: Write> {
    archive: tar::Builder<W>,
    max_bytes: u64,
    bytes: u64,
    /// The name under which each file was first packed, for hard links.
    packed_files: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<W> {
    pub fn new(output: W, max_bytes: u64) -> Self {
        Self { archive: tar::Builder::new(output), max_bytes, bytes: 0, packed_files: HashMap::new() }
    }

    /// Adds a file, or the content of a folder. A link that leads nowhere is added as a link.
    pub fn add(&mut self, files: &impl Files, path: &Path, link: Link) -> Result<()> {
        let stat = files.stat(path, link)?.or(files.stat(path, Link::Keep)?);
        let stat = stat.with_context(|| format!("`{}` was not found", path.display()))?;
        let name = match stat.kind {
            Kind::Folder => PathBuf::from(CONTENT_PREFIX),
            _ => Path::new(FILE_PREFIX).join(path.file_name().unwrap_or_default()),
        };
        self.packed_files.clear();
        self.add_recursively(files, path, stat, &name)
    }

    /// Adds a file that belongs to root.
    pub fn add_file(&mut self, name: &str, mode: u32, bytes: u64, content: impl Read) -> Result<()> {
        let mut header = Header::new_gnu();
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(std::time::UNIX_EPOCH.elapsed()?.as_secs());
        self.append(header, &Path::new(FILE_PREFIX).join(name), bytes, content)
    }

    /// Adds the entries of a tar archive, which may be compressed.
    pub fn add_archive(&mut self, archive: impl Read) -> Result<()> {
        let content_name = |path: &[u8]| {
            let clean = clean_path(OsStr::from_bytes(path).as_ref());
            Path::new(CONTENT_PREFIX).iter().chain(clean.iter().skip(1)).collect::<PathBuf>()
        };
        tarballs::each_entry(tarballs::decompress(archive)?, |path, entry| {
            let original = entry.header();
            let mut header = Header::new_gnu();
            header.set_entry_type(original.entry_type());
            header.set_mode(original.mode()?);
            header.set_uid(original.uid().unwrap_or(0));
            header.set_gid(original.gid().unwrap_or(0));
            header.set_mtime(original.mtime().unwrap_or(0));
            let name = content_name(path);
            let target = entry.link_name_bytes().unwrap_or_default().into_owned();
            match header.entry_type() {
                EntryType::Directory => self.append(header, &name, 0, io::empty()),
                EntryType::Symlink => self.append_link(header, &name, OsStr::from_bytes(&target).as_ref()),
                EntryType::Link => self.append_link(header, &name, &content_name(&target)),
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    header.set_entry_type(EntryType::Regular);
                    self.append_capabilities(capabilities_of(entry)?.as_deref())?;
                    self.append(header, &name, entry.size(), entry)
                }
                _ => Ok(()),
            }
        })?;
        Ok(())
    }

    pub fn finish(self) -> Result<W> {
        Ok(self.archive.into_inner()?)
    }

    fn add_recursively(&mut self, files: &impl Files, path: &Path, stat: Stat, name: &Path) -> Result<()> {
        let mut header = Header::new_gnu();
        header.set_mode(stat.mode);
        header.set_uid(stat.uid.into());
        header.set_gid(stat.gid.into());
        header.set_mtime(stat.modified);
        match stat.kind {
            Kind::Special => Ok(()),
            Kind::Symlink(target) => {
                header.set_entry_type(EntryType::Symlink);
                self.append_link(header, name, &target)
            }
            Kind::File { bytes, identity } => {
                if let Some(first_name) = self.packed_files.get(&identity).cloned() {
                    header.set_entry_type(EntryType::Link);
                    return self.append_link(header, name, &first_name);
                }
                self.packed_files.insert(identity, name.into());
                self.append_capabilities(stat.capabilities.as_deref())?;
                self.append(header, name, bytes, files.open(path)?.take(bytes))
            }
            Kind::Folder => {
                ensure!(name.iter().count() <= DEPTH_LIMIT, "a folder is over {DEPTH_LIMIT} levels deep");
                header.set_entry_type(EntryType::Directory);
                self.append(header, name, 0, io::empty())?;
                for child in files.names(path)? {
                    let child_path = path.join(&child);
                    if let Some(stat) = files.stat(&child_path, Link::Keep)? {
                        self.add_recursively(files, &child_path, stat, &name.join(&child))?;
                    }
                }
                Ok(())
            }
        }
    }

    fn append(&mut self, mut header: Header, name: &Path, bytes: u64, content: impl Read) -> Result<()> {
        self.count(bytes)?;
        header.set_size(bytes);
        Ok(self.archive.append_data(&mut header, name, content)?)
    }

    fn append_link(&mut self, mut header: Header, name: &Path, target: &Path) -> Result<()> {
        self.count(0)?;
        header.set_size(0);
        Ok(self.archive.append_link(&mut header, name, target)?)
    }

    fn append_capabilities(&mut self, capabilities: Option<&[u8]>) -> io::Result<()> {
        self.archive.append_pax_extensions(capabilities.map(|value| (CAPABILITIES_RECORD, value)))
    }

    fn count(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes).saturating_add(TAR_BLOCK_BYTES);
        if self.bytes > self.max_bytes {
            bail!("the files take more than the build's disk of {} MiB", self.max_bytes >> 20);
        }
        Ok(())
    }
}

pub fn capabilities_of(entry: &mut tarballs::Entry<impl Read>) -> Result<Option<Vec<u8>>> {
    let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let found = records.find(|record| record.key_bytes() == CAPABILITIES_RECORD.as_bytes());
    Ok(found.map(|record| record.value_bytes().to_vec()))
}

/// Whether a file is a tar archive, plain or compressed. As in Docker, its name does not matter.
pub fn is_archive(file: impl Read) -> bool {
    let Ok(unpacked) = tarballs::decompress(file) else { return false };
    let mut archive = tar::Archive::new(unpacked);
    archive.entries().is_ok_and(|entries| entries.raw(true).next().is_some_and(|first| first.is_ok()))
}
