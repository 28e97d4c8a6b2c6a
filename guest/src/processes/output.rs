//! A bounded buffer for one output stream of a process.
//!
//! No byte is dropped that an attached reader has yet to read: when the buffer is full of such bytes, the
//! process has to wait. Without a reader, the oldest bytes make way for new ones.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use berm_protocol::agent::Reply;
use berm_protocol::agent::processes::Stream;
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use tokio::sync::watch;

/// How much of a stream is kept for later readers.
const HISTORY_BYTES: usize = 1 << 20;
/// Once all buffers together hold this much, each keeps only [`SHORT_HISTORY_BYTES`].
const TOTAL_BYTES_LIMIT: usize = 32 << 20;
const SHORT_HISTORY_BYTES: usize = 64 << 10;

static TOTAL_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Which bytes a buffer keeps.
#[derive(Clone, Copy)]
pub enum Retention {
    /// The newest bytes, for readers that attach later.
    History,
    /// Only what an attached reader has yet to read, up to this many bytes.
    Unread(usize),
}

#[derive(Clone)]
pub struct OutputBuffer(Arc<watch::Sender<State>>);

struct State {
    retention: Retention,
    /// The offset in the stream of the first of `bytes`.
    start: u64,
    bytes: VecDeque<u8>,
    /// The next offset of each attached reader, by the reader's number.
    readers: BTreeMap<u64, u64>,
    /// The length of the stream when the process exited. Its background processes may print more.
    length_at_exit: Option<u64>,
    /// Whether the stream has no writer left.
    is_closed: bool,
}

impl State {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn capacity(&self) -> usize {
        match self.retention {
            Retention::Unread(bytes) => bytes,
            Retention::History if TOTAL_BYTES.load(Relaxed) < TOTAL_BYTES_LIMIT => HISTORY_BYTES,
            Retention::History => SHORT_HISTORY_BYTES,
        }
    }

    /// How many bytes the slowest reader has yet to read.
    fn unread(&self) -> usize {
        let slowest = self.readers.values().min();
        slowest.map_or(0, |offset| self.end().saturating_sub(*offset) as usize)
    }

    fn is_full(&self) -> bool {
        self.unread() >= self.capacity()
    }

    fn drop_unneeded(&mut self) {
        let kept = match self.retention {
            Retention::History => self.unread().max(self.capacity()),
            Retention::Unread(_) => self.unread(),
        };
        let dropped = self.bytes.len().saturating_sub(kept);
        self.bytes.drain(..dropped);
        self.bytes.shrink_to(2 * (kept + MAX_PAYLOAD_BYTES));
        self.start += dropped as u64;
        TOTAL_BYTES.fetch_sub(dropped, Relaxed);
    }

    /// Copies up to `limit` bytes from `offset` on.
    fn copy(&self, offset: u64, limit: usize) -> Vec<u8> {
        let skipped = ((offset - self.start) as usize).min(self.bytes.len());
        let length = limit.min(self.bytes.len() - skipped);
        let mut copied = Vec::with_capacity(length);
        let (front, back) = self.bytes.as_slices();
        let front_rest = front.get(skipped..).unwrap_or_default();
        let back_rest = &back[skipped.saturating_sub(front.len())..];
        for part in [front_rest, back_rest] {
            copied.extend_from_slice(&part[..part.len().min(length - copied.len())]);
        }
        copied
    }
}

impl Drop for State {
    fn drop(&mut self) {
        TOTAL_BYTES.fetch_sub(self.bytes.len(), Relaxed);
    }
}

impl OutputBuffer {
    pub fn new(retention: Retention) -> Self {
        let state = State {
            retention,
            start: 0,
            bytes: VecDeque::new(),
            readers: BTreeMap::new(),
            length_at_exit: None,
            is_closed: false,
        };
        Self(Arc::new(watch::Sender::new(state)))
    }

    pub async fn until_there_is_room(&self) {
        self.until(|state| !state.is_full()).await;
    }

    /// Takes the bytes even if the buffer is full.
    pub fn push(&self, bytes: &[u8]) {
        TOTAL_BYTES.fetch_add(bytes.len(), Relaxed);
        self.0.send_modify(|state| {
            state.bytes.extend(bytes);
            state.drop_unneeded();
        });
    }

    /// Call once all that the process printed before its exit has been pushed.
    pub fn mark_exit(&self) {
        self.0.send_modify(|state| state.length_at_exit = Some(state.end()));
    }

    pub fn mark_closed(&self) {
        self.0.send_modify(|state| state.is_closed = true);
    }

    /// Attaches a reader at `offset`, or at the oldest byte that is left.
    pub fn reader(&self, offset: u64) -> OutputReader {
        let state = self.0.borrow();
        let reader = OutputReader {
            buffer: self.clone(),
            number: state.readers.keys().next_back().map_or(0, |highest| highest + 1),
            offset: offset.max(state.start),
            length_when_attached: state.end(),
        };
        drop(state);
        reader.publish_offset();
        reader
    }

    /// Attaches a reader that gets only what is pushed from now on.
    pub fn reader_at_end(&self) -> OutputReader {
        let end = self.0.borrow().end();
        self.reader(end)
    }

    async fn until(&self, holds: impl FnMut(&State) -> bool) {
        self.0.subscribe().wait_for(holds).await.ok();
    }
}

pub struct OutputReader {
    buffer: OutputBuffer,
    number: u64,
    offset: u64,
    length_when_attached: u64,
}

impl OutputReader {
    /// The offset in the stream of the next byte to be read.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Takes up to `limit` of the bytes that are in the buffer now.
    pub fn take(&mut self, limit: usize) -> Vec<u8> {
        let bytes = self.buffer.0.borrow().copy(self.offset, limit);
        self.offset += bytes.len() as u64;
        self.publish_offset();
        bytes
    }

    /// The next piece of what had been printed when this reader was attached.
    pub fn next_without_waiting(&mut self) -> Option<Vec<u8>> {
        self.next_before(self.length_when_attached)
    }

    /// Waits for the next piece. Returns `None` once the process has exited and its output has been read.
    /// Safe to cancel: no output is lost.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        let offset = self.offset;
        self.buffer.until(|state| state.end() > offset || state.length_at_exit.is_some()).await;
        let length_at_exit = self.buffer.0.borrow().length_at_exit;
        self.next_before(length_at_exit.unwrap_or(u64::MAX).max(self.length_when_attached))
    }

    /// Like [`Self::next`], but goes on past the exit, for as long as a background process holds the stream.
    pub async fn next_until_closed(&mut self) -> Option<Vec<u8>> {
        let offset = self.offset;
        self.buffer.until(|state| state.end() > offset || state.is_closed).await;
        Some(self.take(MAX_PAYLOAD_BYTES)).filter(|piece| !piece.is_empty())
    }

    /// Resolves once nothing more can arrive until this reader has taken some.
    pub async fn until_closed_or_full(&self) {
        self.buffer.until(|state| state.is_closed || state.is_full()).await;
    }

    fn next_before(&mut self, end: u64) -> Option<Vec<u8>> {
        let length = end.saturating_sub(self.offset).min(MAX_PAYLOAD_BYTES as u64);
        (length > 0).then(|| self.take(length as usize))
    }

    fn publish_offset(&self) {
        self.buffer.0.send_modify(|state| {
            state.readers.insert(self.number, self.offset);
            state.drop_unneeded();
        });
    }
}

/// Reads a process's standard output and standard error side by side. Its methods are safe to cancel.
pub struct BothStreams {
    pub stdout: OutputReader,
    pub stderr: OutputReader,
}

pub struct Piece {
    pub stream: Stream,
    pub bytes: Vec<u8>,
}

impl BothStreams {
    /// See [`OutputReader::next`].
    pub async fn next(&mut self) -> Option<Piece> {
        first_piece(self.stdout.next(), self.stderr.next()).await
    }

    /// See [`OutputReader::next_until_closed`].
    pub async fn next_until_closed(&mut self) -> Option<Piece> {
        first_piece(self.stdout.next_until_closed(), self.stderr.next_until_closed()).await
    }
}

async fn first_piece(
    stdout: impl Future<Output = Option<Vec<u8>>>,
    stderr: impl Future<Output = Option<Vec<u8>>>,
) -> Option<Piece> {
    tokio::select! {
        Some(bytes) = stdout => Some(Piece { stream: Stream::Stdout, bytes }),
        Some(bytes) = stderr => Some(Piece { stream: Stream::Stderr, bytes }),
        else => None,
    }
}

impl From<Piece> for Reply {
    fn from(piece: Piece) -> Self {
        match piece.stream {
            Stream::Stdout => Self::Output(piece.bytes.into()),
            Stream::Stderr => Self::ErrorOutput(piece.bytes.into()),
        }
    }
}

impl Drop for OutputReader {
    fn drop(&mut self) {
        self.buffer.0.send_modify(|state| {
            state.readers.remove(&self.number);
            state.drop_unneeded();
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn without_a_reader_only_the_newest_bytes_are_kept() {
        let buffer = OutputBuffer::new(Retention::History);
        for byte in 0..5 {
            buffer.push(&vec![byte; HISTORY_BYTES / 2]);
        }
        let mut reader = buffer.reader(0);
        assert_eq!(reader.offset(), 3 * HISTORY_BYTES as u64 / 2);
        assert_eq!(reader.take(1), [3]);
        assert_eq!(buffer.reader(u64::MAX).next_without_waiting(), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_attached_reader_gets_every_byte_in_order(steps in prop::collection::vec((any::<Vec<u8>>(), 0..2usize, 0..200usize), 0..30)) {
            let buffer = OutputBuffer::new(Retention::Unread(16));
            let mut readers = [buffer.reader(0), buffer.reader(0)];
            let mut received = [Vec::new(), Vec::new()];
            let mut printed = Vec::new();
            for (piece, which, limit) in steps {
                buffer.push(&piece);
                printed.extend(piece);
                received[which].extend(readers[which].take(limit));
            }
            for (reader, received) in readers.iter_mut().zip(&mut received) {
                received.extend(reader.take(usize::MAX));
                prop_assert_eq!(&*received, &printed);
            }
            prop_assert!(buffer.0.borrow().bytes.is_empty());
        }
    }
}
