//! The format of every object but a pack, version 2.
//!
//! The content is cut into segments. Each is stored as a length of four bytes, big-endian, and a sealed frame.
//! The frame holds one byte, which is 1 for the last segment, and the segment compressed with zstd. Its context
//! is the object's path and the segment's number, so segments cannot be moved or dropped unnoticed.

use std::io::ErrorKind;

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use tokio::io::AsyncWriteExt;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;

use crate::key::StoreKey;
use crate::store::{DataLost, Store, read_error};

const SEGMENT_BYTES: usize = 256 << 10;

/// Seals and opens the segments of one object, in order.
struct Segments {
    key: StoreKey,
    path: Path,
    next_number: u64,
}

struct Segment {
    content: Vec<u8>,
    is_last: bool,
}

impl Segments {
    fn next_context(&mut self) -> String {
        self.next_number += 1;
        format!("{} {}", self.path, self.next_number - 1)
    }

    fn seal(&mut self, segment: &Segment, zstd_level: i32) -> Result<Vec<u8>> {
        let compressed = zstd::bulk::compress(&segment.content, zstd_level)?;
        let context = self.next_context();
        let frame =
            self.key.seal(context.as_bytes(), &[&[segment.is_last.into()], &compressed[..]].concat())?;
        Ok([&u32::try_from(frame.len())?.to_be_bytes(), &frame[..]].concat())
    }

    fn open(&mut self, frame: &[u8]) -> Option<Segment> {
        let context = self.next_context();
        let opened = self.key.open(context.as_bytes(), frame)?;
        let (marker, compressed) = opened.split_first()?;
        Some(Segment {
            content: zstd::bulk::decompress(compressed, SEGMENT_BYTES).ok()?,
            is_last: *marker == 1,
        })
    }
}

/// Writes an object in pieces. The object appears in the store only after [`Writer::finish`].
pub struct Writer {
    upload: BufWriter,
    segments: Segments,
    zstd_level: i32,
    /// The start of the next segment.
    pending: Vec<u8>,
    stored_bytes: u64,
}

impl Writer {
    pub(crate) fn new(store: &Store, key: StoreKey, path: Path, zstd_level: i32) -> Self {
        Self {
            upload: BufWriter::new(store.backend.clone(), path.clone()).with_max_concurrency(2),
            segments: Segments { key, path, next_number: 0 },
            zstd_level,
            pending: Vec::new(),
            stored_bytes: 0,
        }
    }

    pub async fn write(&mut self, mut piece: Bytes) -> Result<()> {
        while !piece.is_empty() {
            let fitting = piece.split_to(piece.len().min(SEGMENT_BYTES - self.pending.len()));
            self.pending.extend_from_slice(&fitting);
            if self.pending.len() == SEGMENT_BYTES {
                let content = std::mem::take(&mut self.pending);
                self.upload_segment(Segment { content, is_last: false }).await?;
            }
        }
        Ok(())
    }

    /// Returns the size of the object in the store.
    pub async fn finish(mut self) -> Result<u64> {
        let content = std::mem::take(&mut self.pending);
        self.upload_segment(Segment { content, is_last: true }).await?;
        self.upload.shutdown().await.context("write to the store")?;
        Ok(self.stored_bytes)
    }

    pub async fn abort(mut self) {
        self.upload.abort().await.ok();
    }

    async fn upload_segment(&mut self, segment: Segment) -> Result<()> {
        let stored = self.segments.seal(&segment, self.zstd_level)?;
        self.stored_bytes += stored.len() as u64;
        self.upload.put(stored.into()).await.context("write to the store")
    }
}

/// The content of the object whose stored bytes are `stored`. `what` names the object in errors.
pub(crate) fn read(
    key: StoreKey,
    path: Path,
    stored: BoxStream<'static, object_store::Result<Bytes>>,
    what: String,
) -> BoxStream<'static, Result<Bytes>> {
    let frames = LengthDelimitedCodec::builder()
        .max_frame_length(2 * SEGMENT_BYTES)
        .new_read(StreamReader::new(stored));
    let reading = (frames, Segments { key, path, next_number: 0 }, what);
    let pieces = stream::try_unfold(Some(reading), async |reading| {
        let Some((mut frames, mut segments, what)) = reading else { return Ok(None) };
        let segment = match frames.try_next().await {
            Ok(frame) => frame.and_then(|frame| segments.open(&frame)),
            // The length of a frame is impossible.
            Err(error) if error.kind() == ErrorKind::InvalidData => None,
            Err(error) => return Err(read_error(&what, error)),
        };
        let segment = segment.ok_or_else(|| DataLost(format!("{what} is damaged in the store")))?;
        Ok(Some((segment.content.into(), (!segment.is_last).then_some((frames, segments, what)))))
    });
    pieces.boxed()
}

/// Drops the first `bytes` bytes, and all empty pieces.
pub(crate) fn skip(
    pieces: BoxStream<'static, Result<Bytes>>,
    mut bytes: u64,
) -> BoxStream<'static, Result<Bytes>> {
    let shortened = pieces.map_ok(move |mut piece| {
        let skipped = bytes.min(piece.len() as u64);
        bytes -= skipped;
        piece.advance(skipped as usize);
        piece
    });
    shortened.try_filter(|piece| std::future::ready(!piece.is_empty())).boxed()
}
