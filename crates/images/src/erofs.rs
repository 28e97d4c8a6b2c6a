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

use anyhow::{Context, Result, ensure};
use berm_protocol::agent::SHELLS;
use bytes::BufMut;
use tempfile::NamedTempFile;

use crate::tree::{Attributes, Content, Id, Node, ROOT, Tree};

const MAGIC: u32 = 0xE0F5_E1E2;
const BLOCK_BITS: u8 = 12;
const BLOCK: u64 = 1 << BLOCK_BITS;
const SUPERBLOCK_AT: u64 = 1024;
const FIRST_INODE_AT: u64 = SUPERBLOCK_AT + 128;
/// An inode's number is its offset in these units.
const SLOT: u64 = 32;
const INODE_BYTES: u64 = 64;
/// The 64-byte form of an inode, with content in consecutive blocks.
const EXTENDED_FLAT: u16 = 1;
/// The same, with the last part of the content after the inode.
const EXTENDED_INLINE: u16 = 1 | 2 << 1;
const DIRENT_BYTES: usize = 12;

#[derive(Clone, Default)]
struct Place {
    offset: u64,
    parent: Id,
    links: u32,
    size: u64,
    /// How many of the last bytes follow the inode.
    tail: u64,
}

pub fn write(mut tree: Tree) -> Result<NamedTempFile> {
    let has_shell = SHELLS.iter().any(|shell| matches!(tree.file(shell.as_bytes()), Ok(Some(_))));
    ensure!(has_shell, "it has neither bash nor /bin/sh; in a root tarball, `bin` and `etc` are at the top");
    if tree.lookup(b"tmp")?.is_none() {
        tree.add(
            b"tmp",
            Node { attributes: Attributes::of_root(0o1777), content: Content::Folder(BTreeMap::new()) },
        )?;
    }
    let (order, places, inodes_end) = place(&tree);
    let image = NamedTempFile::new()?;
    let (mut file, mut next_block) = (image.as_file(), inodes_end.div_ceil(BLOCK));
    for (serial, &id) in (1..).zip(&order) {
        let (node, place) = (&tree.nodes[id], &places[id]);
        let mut content: Box<dyn Read> = match &node.content {
            Content::File(range) | Content::Link(range) => Box::new(tree.reader(range)?),
            Content::Folder(_) => Box::new(io::Cursor::new(listing(&tree, &places, id))),
            Content::Fifo => Box::new(io::empty()),
        };
        let body = place.size - place.tail;
        file.seek(SeekFrom::Start(next_block * BLOCK))?;
        io::copy(&mut content.by_ref().take(body), &mut file)
            .context("write the image to a temporary file")?;
        let mut inode = inode(node, place, serial, if body == 0 { 0 } else { next_block.try_into()? });
        content.read_to_end(&mut inode)?;
        file.write_all_at(&inode, place.offset)?;
        next_block += body.div_ceil(BLOCK);
    }
    file.write_all_at(&superblock(&places[ROOT], order.len() as u64, next_block.try_into()?), SUPERBLOCK_AT)?;
    file.set_len(next_block * BLOCK)?;
    Ok(image)
}

/// The nodes that still have a name, the root first; where each inode goes; and where they end.
fn place(tree: &Tree) -> (Vec<Id>, Vec<Place>, u64) {
    let (mut order, mut places) = (vec![ROOT], vec![Place::default(); tree.nodes.len()]);
    places[ROOT].links = 1;
    let (mut offset, mut next) = (FIRST_INODE_AT, 0);
    while let Some(&id) = order.get(next) {
        let size = match &tree.nodes[id].content {
            Content::File(range) | Content::Link(range) => range.end - range.start,
            Content::Folder(_) => listing(tree, &places, id).len() as u64,
            Content::Fifo => 0,
        };
        let head = INODE_BYTES + extended(&tree.nodes[id]).len() as u64;
        let tail = Some(size % BLOCK).filter(|tail| head + tail <= BLOCK).unwrap_or(0);
        if offset % BLOCK + head + tail > BLOCK {
            offset = offset.next_multiple_of(BLOCK);
        }
        places[id] = Place { offset, size, tail, ..places[id] };
        offset += (head + tail).next_multiple_of(SLOT);
        // A folder also counts its own `.`, and the `..` of each folder in it.
        places[id].links += u32::from(tree.names(id).is_some());
        for child in tree.names(id).into_iter().flat_map(BTreeMap::values).map(|name| name.node) {
            order.extend((places[child].links == 0).then_some(child));
            places[child].links += 1;
            places[child].parent = id;
            places[id].links += u32::from(tree.names(child).is_some());
        }
        next += 1;
    }
    (order, places, offset)
}

/// A node's type in an inode's mode, and in a folder's entry.
fn kind(node: &Node) -> (u16, u8) {
    match node.content {
        Content::File(_) => (0o100_000, 1),
        Content::Folder(_) => (0o040_000, 2),
        Content::Fifo => (0o010_000, 5),
        Content::Link(_) => (0o120_000, 7),
    }
}

fn superblock(root: &Place, inodes: u64, blocks: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes.put_u32_le(MAGIC);
    bytes.put_bytes(0, 8); // No checksum and no optional features.
    bytes.put_slice(&[BLOCK_BITS, 0]);
    bytes.put_u16_le((root.offset / SLOT) as u16);
    bytes.put_u64_le(inodes);
    bytes.put_bytes(0, 12); // The time of the build.
    bytes.put_u32_le(blocks);
    bytes
}

fn inode(node: &Node, place: &Place, serial: u32, first_block: u32) -> Vec<u8> {
    let (mut bytes, attributes, extended) = (Vec::new(), &node.attributes, extended(node));
    bytes.put_u16_le(if place.tail == 0 { EXTENDED_FLAT } else { EXTENDED_INLINE });
    bytes.put_u16_le((extended.len().saturating_sub(8) / 4) as u16);
    bytes.put_u16_le(kind(node).0 | attributes.permissions);
    bytes.put_u16_le(0);
    bytes.put_u64_le(place.size);
    [first_block, serial, attributes.uid, attributes.gid]
        .into_iter()
        .for_each(|field| bytes.put_u32_le(field));
    bytes.put_u64_le(attributes.modified);
    bytes.put_u32_le(0);
    bytes.put_u32_le(place.links);
    bytes.resize(INODE_BYTES as usize, 0);
    [bytes, extended].concat()
}

/// The extended attributes that follow an inode: a blank header, then each by its prefix's number.
fn extended(node: &Node) -> Vec<u8> {
    let mut bytes = vec![0; if node.attributes.extended.is_empty() { 0 } else { 12 }];
    for (name, value) in &node.attributes.extended {
        let (prefix, name) = name.split_once('.').unwrap_or_default();
        bytes.put_slice(&[name.len() as u8, if prefix == "user" { 1 } else { 6 }]);
        bytes.put_u16_le(value.len() as u16);
        bytes.put_slice(name.as_bytes());
        bytes.put_slice(value);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}

/// Blocks that each hold some entries and then their names, all in byte order.
fn listing(tree: &Tree, places: &[Place], folder: Id) -> Vec<u8> {
    let names = tree.names(folder).into_iter().flatten().map(|(name, to)| (&name[..], to.node));
    let mut entries: Vec<_> = names.chain([(&b"."[..], folder), (b"..", places[folder].parent)]).collect();
    entries.sort();
    let (mut bytes, mut rest) = (Vec::new(), &entries[..]);
    while !rest.is_empty() {
        let mut used = 0;
        let fits = |(name, _): &&(&[u8], Id)| {
            used += DIRENT_BYTES + name.len();
            used <= BLOCK as usize
        };
        let block;
        (block, rest) = rest.split_at(rest.iter().take_while(fits).count());
        bytes.resize(bytes.len().next_multiple_of(BLOCK as usize), 0);
        let mut name_at = block.len() * DIRENT_BYTES;
        for (name, node) in block {
            bytes.put_u64_le(places[*node].offset / SLOT);
            bytes.put_u16_le(name_at as u16);
            bytes.put_slice(&[kind(&tree.nodes[*node]).1, 0]);
            name_at += name.len();
        }
        block.iter().for_each(|(name, _)| bytes.put_slice(name));
    }
    bytes
}
