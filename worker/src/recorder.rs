//! Takes a Run's output or patch: masks it, spools it on the worker's disk, and copies it from there to
//! the store.

use std::fs::File;
use std::io::{Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use berm_core::engine::executions::{OUTPUT_LIMIT, Output};
use berm_core::environments::runs::{RECORD_LIMIT, Record, RecordKind};
use berm_protocol::link::PIECE_BYTES;
use berm_protocol::masking::Masker;
use berm_storage::{Object, Store};
use berm_types::id::{RunId, SandboxId};
use futures::TryStreamExt;
use tokio::sync::watch;

use crate::agent::content_of;

/// What a Run's row holds of a record's start, and at most of its end.
const ROW_BYTES: u64 = OUTPUT_LIMIT as u64;

pub struct Recorder {
    masker: Masker,
    taken: usize,
    /// Kept in memory, so that short output survives a full disk.
    head: Output,
    spool: File,
    progress: watch::Sender<Progress>,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// How much the spool has.
    pub bytes: u64,
    /// Whether more came than the limit or the disk allows. Nothing is added after that.
    pub is_cut: bool,
}

/// The spool, for those who follow it. It stops changing once the recorder is gone.
pub struct Tail {
    spool: File,
    pub progress: watch::Receiver<Progress>,
}

impl Recorder {
    /// Masking may shorten what it is given, so a little more is taken than is kept.
    pub const INPUT_LIMIT: usize = RECORD_LIMIT + (1 << 20);

    pub fn new(masker: Masker, spool: File) -> Self {
        Self { masker, taken: 0, head: Output::default(), spool, progress: watch::Sender::default() }
    }

    pub fn tail(&self) -> Result<Tail> {
        Ok(Tail { spool: self.spool.try_clone()?, progress: self.progress.subscribe() })
    }

    pub fn is_cut(&self) -> bool {
        self.progress.borrow().is_cut || self.taken >= Self::INPUT_LIMIT
    }

    pub fn is_past_limit(&self) -> bool {
        self.progress.borrow().bytes == RECORD_LIMIT as u64 || self.taken >= Self::INPUT_LIMIT
    }

    pub fn push(&mut self, piece: &[u8]) {
        self.taken += piece.len();
        if !(self.progress.borrow().is_cut && self.head.truncated) {
            let masked = self.masker.push(piece);
            self.write(&masked);
        }
    }

    /// Call it when the input has ended. Returns the head.
    pub fn finish(&mut self) -> Output {
        if self.taken < Self::INPUT_LIMIT {
            let rest = self.masker.finish();
            self.write(&rest);
        }
        self.head.clone()
    }

    fn write(&mut self, masked: &[u8]) {
        self.head.push(masked);
        let Progress { bytes, is_cut } = *self.progress.borrow();
        if is_cut || masked.is_empty() {
            return;
        }
        let kept = &masked[..masked.len().min(RECORD_LIMIT - bytes as usize)];
        self.progress.send_replace(match self.spool.write_all(kept) {
            Ok(()) => Progress { bytes: bytes + kept.len() as u64, is_cut: kept.len() < masked.len() },
            Err(_) => Progress { bytes, is_cut: true },
        });
    }
}

impl Tail {
    /// The range must be within what the spool has.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.spool.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }
}

/// Copies a spool to the store, a part at a time.
pub struct Uploader {
    pub run: RunId,
    sandbox: SandboxId,
    kind: RecordKind,
    tail: Tail,
    /// Describes all that has been copied. Its caller puts it in the Run's row.
    pub record: Record,
    /// The end of a part whose upload has not succeeded. It is tried again with the same bytes, because
    /// the first try may yet arrive.
    unconfirmed_end: Option<u64>,
}

impl Uploader {
    pub fn new(sandbox: &SandboxId, run: &RunId, kind: RecordKind, tail: Tail) -> Self {
        Self {
            run: run.clone(),
            sandbox: sandbox.clone(),
            kind,
            tail,
            record: Record::default(),
            unconfirmed_end: None,
        }
    }

    /// Whether the record has all that the spool has.
    pub fn has_caught_up(&self) -> bool {
        self.record.bytes.unsigned_abs() == self.tail.progress.borrow().bytes
    }

    /// Whether the record has all that the recorder was given.
    pub fn is_complete(&self) -> bool {
        self.has_caught_up() && !self.tail.progress.borrow().is_cut
    }

    /// After a failure, the record is still right, but shorter than the spool.
    pub async fn catch_up(&mut self, store: &Store) -> Result<()> {
        let bytes = self.tail.progress.borrow().bytes;
        self.record.head = self.tail.read(0..bytes.min(ROW_BYTES))?;
        self.record.bytes = self.record.bytes.max(self.record.head.len() as i64);
        loop {
            let start = self.record.part_ends.last().map_or(0, |end| end.unsigned_abs());
            let Some(end) = self.unconfirmed_end.or((bytes - start > ROW_BYTES).then_some(bytes)) else {
                self.record.tail = if bytes > ROW_BYTES { self.tail.read(start..bytes)? } else { Vec::new() };
                self.record.bytes = bytes as i64;
                return Ok(());
            };
            self.unconfirmed_end = Some(end);
            self.upload(store, start..end).await?;
            self.unconfirmed_end = None;
            self.record.part_ends.push(end as i64);
            (self.record.bytes, self.record.tail) = (end as i64, Vec::new());
        }
    }

    async fn upload(&self, store: &Store, part: Range<u64>) -> Result<()> {
        let mut writer = store.writer(&self.kind.part(&self.sandbox, &self.run, part.start));
        for start in part.clone().step_by(PIECE_BYTES) {
            writer.write(self.tail.read(start..part.end.min(start + PIECE_BYTES as u64))?.into()).await?;
        }
        writer.finish().await
    }
}

pub async fn store_file(store: &Store, object: &Object, mut file: File) -> Result<()> {
    file.rewind()?;
    let (mut pieces, mut writer) = (content_of(file), store.writer(object));
    while let Some(piece) = pieces.try_next().await? {
        writer.write(piece).await?;
    }
    writer.finish().await
}
