//! Writes a tree as an uncompressed erofs filesystem, in the format of Linux's `fs/erofs/erofs_fs.h`.
//!
//! The superblock and all inodes come first, each with the tail of its content if that fits in its
//! block. The rest of the content follows. The same tree always gives the same bytes.
//!
//! `mkfs.erofs` is no use here: before version 1.7 it takes only an unpacked folder, whose owners
//! nobody but root can set.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use bytes::BufMut;
use tempfile::NamedTempFile;

use crate::tree::{Attributes, Content, Node, NodeId, ROOT, Tree};

const MAGIC: u32 = 0xE0F5_E1E2;
const BLOCK_BITS: u8 = 12;
const BLOCK_BYTES: u64 = 1 << BLOCK_BITS;
const SUPERBLOCK_OFFSET: u64 = 1024;
const FIRST_INODE_OFFSET: u64 = SUPERBLOCK_OFFSET + 128;
/// An inode's number is its offset in these units.
const SLOT_BYTES: u64 = 32;
const INODE_BYTES: u64 = 64;
/// The 64-byte form of an inode, with content in consecutive blocks.
const EXTENDED_FLAT: u16 = 1;
/// The 64-byte form of an inode, with the last part of the content after the inode.
const EXTENDED_INLINE: u16 = 1 | 2 << 1;
const DIRENT_BYTES: usize = 12;
const XATTR_HEADER_BYTES: usize = 12;
const XATTR_INDEX_USER: u8 = 1;
const XATTR_INDEX_SECURITY: u8 = 6;

/// Where an inode goes in the image, and the fields of it that depend on the rest of the tree.
#[derive(Clone, Default)]
struct InodeLayout {
    offset: u64,
    parent: NodeId,
    links: u32,
    size: u64,
    /// How many of the content's last bytes are stored right after the inode.
    inline_bytes: u64,
}

struct Layout {
    /// The nodes that are reachable from the root, in breadth-first order.
    order: Vec<NodeId>,
    /// Indexed by [`NodeId`].
    inodes: Vec<InodeLayout>,
    /// The offset after the last inode.
    inodes_end: u64,
}

pub fn write(mut tree: Tree) -> Result<NamedTempFile> {
    if tree.lookup(b"tmp")?.is_none() {
        tree.add(
            b"tmp",
            Node { attributes: Attributes::owned_by_root(0o1777), content: Content::Folder(BTreeMap::new()) },
        )?;
    }
    let Layout { order, inodes, inodes_end } = lay_out(&tree);
    let image = NamedTempFile::new()?;
    let mut file = image.as_file();
    let mut next_block = inodes_end.div_ceil(BLOCK_BYTES);
    for (serial, &id) in (1..).zip(&order) {
        let node = &tree.nodes[id];
        let layout = &inodes[id];
        let mut content: Box<dyn Read> = match &node.content {
            Content::File(range) | Content::Symlink(range) => Box::new(tree.reader(range)?),
            Content::Folder(_) => Box::new(io::Cursor::new(encode_folder(&tree, &inodes, id))),
            Content::Fifo => Box::new(io::empty()),
        };
        let bytes_in_blocks = layout.size - layout.inline_bytes;
        file.seek(SeekFrom::Start(next_block * BLOCK_BYTES))?;
        io::copy(&mut content.by_ref().take(bytes_in_blocks), &mut file)
            .context("write the image to a temporary file")?;

        let first_block = if bytes_in_blocks == 0 { 0 } else { next_block.try_into()? };
        let mut inode = encode_inode(node, layout, serial, first_block);
        // The rest of the content is inline.
        content.read_to_end(&mut inode)?;
        file.write_all_at(&inode, layout.offset)?;
        next_block += bytes_in_blocks.div_ceil(BLOCK_BYTES);
    }
    let superblock = encode_superblock(&inodes[ROOT], order.len() as u64, next_block.try_into()?);
    file.write_all_at(&superblock, SUPERBLOCK_OFFSET)?;
    file.set_len(next_block * BLOCK_BYTES)?;
    Ok(image)
}

/// Gives each inode its offset, and counts its links.
fn lay_out(tree: &Tree) -> Layout {
    let mut order = vec![ROOT];
    let mut inodes = vec![InodeLayout::default(); tree.nodes.len()];
    inodes[ROOT].links = 1;
    let mut offset = FIRST_INODE_OFFSET;
    let mut next = 0;
    while let Some(&id) = order.get(next) {
        next += 1;
        let size = match &tree.nodes[id].content {
            Content::File(range) | Content::Symlink(range) => range.end - range.start,
            Content::Folder(_) => encode_folder(tree, &inodes, id).len() as u64,
            Content::Fifo => 0,
        };
        // An inode, its extended attributes and its inline content must lie within one block.
        let metadata_bytes = INODE_BYTES + encode_xattrs(&tree.nodes[id]).len() as u64;
        let tail_bytes = size % BLOCK_BYTES;
        let inline_bytes = if metadata_bytes + tail_bytes <= BLOCK_BYTES { tail_bytes } else { 0 };
        if offset % BLOCK_BYTES + metadata_bytes + inline_bytes > BLOCK_BYTES {
            offset = offset.next_multiple_of(BLOCK_BYTES);
        }
        inodes[id] = InodeLayout { offset, size, inline_bytes, ..inodes[id] };
        offset += (metadata_bytes + inline_bytes).next_multiple_of(SLOT_BYTES);

        let Some(entries) = tree.entries(id) else { continue };
        // A folder's links include its own `.`, and the `..` of each subfolder.
        inodes[id].links += 1;
        for child in entries.values().map(|entry| entry.node) {
            let is_first_link = inodes[child].links == 0;
            if is_first_link {
                order.push(child);
            }
            inodes[child].links += 1;
            inodes[child].parent = id;
            if tree.entries(child).is_some() {
                inodes[id].links += 1;
            }
        }
    }
    Layout { order, inodes, inodes_end: offset }
}

/// The two ways in which erofs encodes a node's type.
struct FileType {
    mode_bits: u16,
    dirent_type: u8,
}

fn file_type(node: &Node) -> FileType {
    match node.content {
        Content::File(_) => FileType { mode_bits: 0o100_000, dirent_type: 1 },
        Content::Folder(_) => FileType { mode_bits: 0o040_000, dirent_type: 2 },
        Content::Fifo => FileType { mode_bits: 0o010_000, dirent_type: 5 },
        Content::Symlink(_) => FileType { mode_bits: 0o120_000, dirent_type: 7 },
    }
}

fn encode_superblock(root: &InodeLayout, inodes: u64, blocks: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes.put_u32_le(MAGIC);
    bytes.put_bytes(0, 8); // No checksum and no optional features.
    bytes.put_slice(&[BLOCK_BITS, 0]);
    bytes.put_u16_le((root.offset / SLOT_BYTES) as u16);
    bytes.put_u64_le(inodes);
    bytes.put_bytes(0, 12); // The time of the build.
    bytes.put_u32_le(blocks);
    bytes
}

/// A `struct erofs_inode_extended`, followed by the node's extended attributes.
fn encode_inode(node: &Node, layout: &InodeLayout, serial: u32, first_block: u32) -> Vec<u8> {
    let attributes = &node.attributes;
    let xattrs = encode_xattrs(node);
    let mut bytes = Vec::new();
    bytes.put_u16_le(if layout.inline_bytes == 0 { EXTENDED_FLAT } else { EXTENDED_INLINE });
    bytes.put_u16_le((xattrs.len().saturating_sub(8) / 4) as u16); // `i_xattr_icount`
    bytes.put_u16_le(file_type(node).mode_bits | attributes.permissions);
    bytes.put_u16_le(0); // Reserved.
    bytes.put_u64_le(layout.size);
    bytes.put_u32_le(first_block);
    bytes.put_u32_le(serial);
    bytes.put_u32_le(attributes.uid);
    bytes.put_u32_le(attributes.gid);
    bytes.put_u64_le(attributes.modified);
    bytes.put_u32_le(0); // The nanoseconds of the modification time.
    bytes.put_u32_le(layout.links);
    bytes.resize(INODE_BYTES as usize, 0);
    bytes.extend(xattrs);
    bytes
}

/// A blank header, then each extended attribute, with a number in place of its name's prefix. Empty if the
/// node has no extended attributes.
fn encode_xattrs(node: &Node) -> Vec<u8> {
    if node.attributes.xattrs.is_empty() {
        return Vec::new();
    }
    let mut bytes = vec![0; XATTR_HEADER_BYTES];
    for (name, value) in &node.attributes.xattrs {
        let (prefix, name) = name.split_once('.').unwrap_or_default();
        bytes.put_u8(name.len() as u8);
        bytes.put_u8(if prefix == "user" { XATTR_INDEX_USER } else { XATTR_INDEX_SECURITY });
        bytes.put_u16_le(value.len() as u16);
        bytes.put_slice(name.as_bytes());
        bytes.put_slice(value);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

/// A folder's content: blocks that each hold some directory entries and then their names, sorted by name.
fn encode_folder(tree: &Tree, inodes: &[InodeLayout], folder: NodeId) -> Vec<u8> {
    let children = tree.entries(folder).into_iter().flatten().map(|(name, entry)| (&name[..], entry.node));
    let mut entries: Vec<_> = children.chain([(&b"."[..], folder), (b"..", inodes[folder].parent)]).collect();
    entries.sort();

    let mut bytes = Vec::new();
    let mut remaining = &entries[..];
    while !remaining.is_empty() {
        let (block, rest) = remaining.split_at(entries_in_one_block(remaining));
        remaining = rest;
        bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES as usize), 0);
        let mut name_offset = block.len() * DIRENT_BYTES;
        for (name, node) in block {
            bytes.put_u64_le(inodes[*node].offset / SLOT_BYTES);
            bytes.put_u16_le(name_offset as u16);
            bytes.put_u8(file_type(&tree.nodes[*node]).dirent_type);
            bytes.put_u8(0); // Reserved.
            name_offset += name.len();
        }
        for (name, _) in block {
            bytes.put_slice(name);
        }
    }
    bytes
}

/// How many of the first `entries` fit in a block, with their names.
fn entries_in_one_block(entries: &[(&[u8], NodeId)]) -> usize {
    let mut used = 0;
    for (index, (name, _)) in entries.iter().enumerate() {
        used += DIRENT_BYTES + name.len();
        if used > BLOCK_BYTES as usize {
            return index;
        }
    }
    entries.len()
}
