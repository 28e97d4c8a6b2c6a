//! Content-defined chunking of large files. The chunk boundaries depend on the content, so an edit changes
//! only the chunks around it. The old file's chunk list is enough to tell which parts of the new file are
//! unchanged.

use std::collections::HashMap;
use std::io::{self, Read};

use fastcdc::v2020::StreamCDC;
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};
use twox_hash::XxHash3_128;

const SMALLEST_CHUNK: usize = 8 << 10;
const AVERAGE_CHUNK: usize = 32 << 10;
const LARGEST_CHUNK: usize = 128 << 10;
/// A copy in Git's deltas has three bytes for its length.
const LONGEST_COPY: u32 = (1 << 24) - 1;

/// The SHA-1 by which Git knows a file's content.
pub type BlobId = [u8; 20];

/// The hash need not withstand an attacker, because `git apply` checks its result against the blob id.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Chunk {
    pub length: u32,
    hash: u128,
}

/// One instruction of a delta, which builds the new file from the old file.
#[derive(Clone, Copy)]
pub enum Step {
    /// Bytes of the old file.
    Copy { offset: u32, length: u32 },
    /// A chunk that only the new file has.
    Insert(Chunk),
}

impl Chunk {
    pub fn of(bytes: &[u8]) -> Self {
        Self { length: bytes.len() as u32, hash: XxHash3_128::oneshot(bytes) }
    }
}

fn blob_hasher(size: u64) -> Sha1 {
    Sha1::new_with_prefix(format!("blob {size}\0"))
}

pub fn blob_id(content: &[u8]) -> BlobId {
    blob_hasher(content.len() as u64).chain_update(content).finalize().into()
}

pub fn total_length(chunks: &[Chunk]) -> u64 {
    chunks.iter().map(|chunk| u64::from(chunk.length)).sum()
}

/// Returns the blob id and the chunks of the first `size` bytes. Fails if `source` has fewer.
pub fn split(source: impl Read, size: u64) -> io::Result<(BlobId, Vec<Chunk>)> {
    let mut hasher = blob_hasher(size);
    let mut chunks = Vec::new();
    for chunk in StreamCDC::new(source.take(size), SMALLEST_CHUNK, AVERAGE_CHUNK, LARGEST_CHUNK) {
        let bytes = chunk?.data;
        hasher.update(&bytes);
        chunks.push(Chunk::of(&bytes));
    }
    if total_length(&chunks) < size {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((hasher.finalize().into(), chunks))
}

/// The delta from `old` to `new`, with adjacent copies merged. The old file must be under 4 GiB.
pub fn steps(old: &[Chunk], new: &[Chunk]) -> Vec<Step> {
    let mut offsets = HashMap::new();
    let mut next_offset = 0;
    for chunk in old {
        offsets.entry(*chunk).or_insert(next_offset);
        next_offset += chunk.length;
    }
    let mut steps = Vec::new();
    for chunk in new {
        match (offsets.get(chunk), steps.last_mut()) {
            (Some(found), Some(Step::Copy { offset, length }))
                if *offset + *length == *found && *length + chunk.length <= LONGEST_COPY =>
            {
                *length += chunk.length
            }
            (Some(found), _) => steps.push(Step::Copy { offset: *found, length: chunk.length }),
            (None, _) => steps.push(Step::Insert(*chunk)),
        }
    }
    steps
}
