//! Records a Run's output or patch: masks its Secrets, writes it to a spool file on the worker's disk, and
//! uploads the spool to the store.

use std::fs::File;
use std::io::{Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use berm_core::engine::executions::{OUTPUT_LIMIT, Output};
use berm_core::environments::runs::streams::{SWITCH_LIMIT, stream_after};
use berm_core::environments::runs::{RECORD_LIMIT, Record, RecordAddress, RecorderState};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_protocol::masking::Masker;
use berm_storage::{Object, Store};
use berm_types::processes::OutputStream;
use futures::TryStreamExt;
use tokio::sync::watch;

use crate::agent::{Content, content_of};

/// A Run's row holds this much of the start of a record, and at most this much of its end.
const ROW_BYTES: u64 = OUTPUT_LIMIT as u64;

pub struct Recorder {
    /// Each stream has its own masker, because the other stream can interrupt it in the middle of a secret.
    stdout_masker: Masker,
    stderr_masker: Masker,
    /// Bytes received, before masking.
    input_bytes: usize,
    /// The start of the record. Kept in memory, so that short output survives a full disk.
    head: Output,
    spool: File,
    progress: watch::Sender<Progress>,
}

#[derive(Default)]
pub struct Progress {
    /// The length of the spool.
    pub bytes: u64,
    /// Whether input was dropped, at the size limit or on a full disk. The spool then stops growing.
    pub is_truncated: bool,
    /// See [`berm_core::environments::runs::streams`].
    pub stream_switches: Vec<i32>,
}

/// Reads the spool while it grows. The spool stops changing once the recorder is dropped.
pub struct SpoolReader {
    spool: File,
    pub progress: watch::Receiver<Progress>,
}

impl Recorder {
    /// The most input to accept. Masking may shorten the input, so this is a little above the size limit.
    pub const INPUT_LIMIT: usize = RECORD_LIMIT + (1 << 20);

    /// `secrets` are the names and values to mask.
    pub fn new(secrets: &[(String, String)], spool: File) -> Self {
        let new_masker = || Masker::new(secrets.iter().map(|(name, value)| (name, value)));
        Self {
            stdout_masker: new_masker(),
            stderr_masker: new_masker(),
            input_bytes: 0,
            head: Output::default(),
            spool,
            progress: watch::Sender::default(),
        }
    }

    /// What another recorder needs besides the output so far, to go on in place of this one.
    pub fn state(&self) -> RecorderState {
        RecorderState {
            held_stdout: self.stdout_masker.held_output(),
            held_stderr: self.stderr_masker.held_output(),
            input_bytes: self.input_bytes,
            is_truncated: self.progress.borrow().is_truncated,
        }
    }

    /// Makes a new recorder go on in place of another, which had recorded `output`.
    pub async fn take_over(
        &mut self,
        state: &RecorderState,
        mut output: Content,
        stream_switches: Vec<i32>,
    ) -> Result<()> {
        let mut bytes = 0;
        while let Some(piece) = output.try_next().await? {
            self.spool.write_all(&piece)?;
            self.head.push(&piece);
            bytes += piece.len() as u64;
        }
        self.progress.send_replace(Progress { bytes, is_truncated: state.is_truncated, stream_switches });
        self.stdout_masker.take_over(&state.held_stdout);
        self.stderr_masker.take_over(&state.held_stderr);
        self.input_bytes = state.input_bytes;
        Ok(())
    }

    pub fn reader(&self) -> Result<SpoolReader> {
        Ok(SpoolReader { spool: self.spool.try_clone()?, progress: self.progress.subscribe() })
    }

    pub fn is_truncated(&self) -> bool {
        self.progress.borrow().is_truncated || self.input_bytes >= Self::INPUT_LIMIT
    }

    pub fn is_past_limit(&self) -> bool {
        let progress = self.progress.borrow();
        progress.bytes == RECORD_LIMIT as u64
            || progress.stream_switches.len() > SWITCH_LIMIT
            || self.input_bytes >= Self::INPUT_LIMIT
    }

    pub fn stream_switches(&self) -> Vec<i32> {
        self.progress.borrow().stream_switches.clone()
    }

    pub fn push(&mut self, stream: OutputStream, piece: &[u8]) {
        self.input_bytes += piece.len();
        let is_full = self.progress.borrow().is_truncated && self.head.truncated;
        if !is_full {
            let masked = self.masker_of(stream).push(piece);
            self.write(stream, &masked);
        }
    }

    /// Call when the input has ended. Returns the start of the record.
    pub fn finish(&mut self) -> Output {
        if self.input_bytes < Self::INPUT_LIMIT {
            for stream in [OutputStream::Stdout, OutputStream::Stderr] {
                let rest = self.masker_of(stream).finish();
                self.write(stream, &rest);
            }
        }
        self.head.clone()
    }

    fn masker_of(&mut self, stream: OutputStream) -> &mut Masker {
        match stream {
            OutputStream::Stdout => &mut self.stdout_masker,
            OutputStream::Stderr => &mut self.stderr_masker,
        }
    }

    fn write(&mut self, stream: OutputStream, masked: &[u8]) {
        if masked.is_empty() {
            return;
        }
        let bytes = self.progress.borrow().bytes;
        // On a full disk, the head goes on growing after the spool has stopped.
        let start = bytes.max(self.head.bytes.len() as u64);
        self.head.push(masked);
        self.progress.send_modify(|progress| {
            if stream_after(progress.stream_switches.len()) != stream {
                progress.stream_switches.push(start as i32);
                progress.is_truncated |= progress.stream_switches.len() > SWITCH_LIMIT;
            }
        });
        if self.progress.borrow().is_truncated {
            return;
        }
        let kept = &masked[..masked.len().min(RECORD_LIMIT - bytes as usize)];
        let written = if self.spool.write_all(kept).is_ok() { kept.len() } else { 0 };
        self.progress.send_modify(|progress| {
            progress.bytes += written as u64;
            progress.is_truncated = written < masked.len();
        });
    }
}

impl SpoolReader {
    /// `range` must lie within the bytes written so far.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.spool.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }
}

/// Copies a spool to the store, a part at a time.
pub struct Uploader {
    pub address: RecordAddress,
    reader: SpoolReader,
    /// Describes everything copied so far. The caller saves it in the Run's row.
    pub record: Record,
    /// The end of a part whose upload has not succeeded. The retry sends the same bytes, because the first
    /// attempt may still reach the store.
    unconfirmed_end: Option<u64>,
}

impl Uploader {
    pub fn new(address: RecordAddress, reader: SpoolReader) -> Self {
        Self { address, reader, record: Record::default(), unconfirmed_end: None }
    }

    /// Whether the record covers the whole spool.
    pub fn has_caught_up(&self) -> bool {
        self.record.bytes.unsigned_abs() == self.reader.progress.borrow().bytes
    }

    /// Whether the record covers all of the recorder's input.
    pub fn is_complete(&self) -> bool {
        self.has_caught_up() && !self.reader.progress.borrow().is_truncated
    }

    /// Brings the record up to date with the spool. After a failure, the record is still valid but shorter
    /// than the spool.
    pub async fn catch_up(&mut self, store: &Store) -> Result<()> {
        let bytes = self.reader.progress.borrow().bytes;
        self.record.stream_switches = self.reader.progress.borrow().stream_switches.clone();
        self.record.head = self.reader.read(0..bytes.min(ROW_BYTES))?;
        self.record.bytes = self.record.bytes.max(self.record.head.len() as i64);
        loop {
            let start = self.record.part_ends.last().map_or(0, |end| end.unsigned_abs());
            let rest_fits_in_row = bytes - start <= ROW_BYTES;
            let new_part_end = if rest_fits_in_row { None } else { Some(bytes) };
            let Some(end) = self.unconfirmed_end.or(new_part_end) else {
                self.record.tail =
                    if bytes > ROW_BYTES { self.reader.read(start..bytes)? } else { Vec::new() };
                self.record.bytes = bytes as i64;
                return Ok(());
            };
            self.unconfirmed_end = Some(end);
            self.record.stored_bytes += self.upload(store, start..end).await?.cast_signed();
            self.unconfirmed_end = None;
            self.record.part_ends.push(end as i64);
            self.record.bytes = end as i64;
            self.record.tail = Vec::new();
        }
    }

    /// Returns what the part takes in the store.
    async fn upload(&self, store: &Store, part: Range<u64>) -> Result<u64> {
        let mut writer = store.writer(&self.address.part(part.start)).await?;
        for start in part.clone().step_by(MAX_PAYLOAD_BYTES) {
            let end = part.end.min(start + MAX_PAYLOAD_BYTES as u64);
            writer.write(self.reader.read(start..end)?.into()).await?;
        }
        writer.finish().await
    }
}

pub async fn store_file(store: &Store, object: &Object, mut file: File) -> Result<()> {
    file.rewind()?;
    store.put_stream(object, content_of(file)).await
}
