//! Takes a Run's output or patch: masks it, keeps its head for the row, and spools the whole.

use std::fs::File;
use std::io::{self, Seek, Write};

use anyhow::Result;
use berm_core::commands::Output;
use berm_core::runs::{RECORD_LIMIT, Record};
use berm_core::store::{Object, Store};
use berm_guest::masking::Masker;
use futures::TryStreamExt;
use tokio::sync::watch;

use crate::agent::content_of;

pub struct Recorder {
    masker: Masker,
    taken: usize,
    head: Output,
    spool: File,
    spooled: watch::Sender<u64>,
    fault: Option<io::Error>,
}

/// The spool, for those who follow it. Its length stops changing once the recorder is gone.
pub struct Tail {
    pub spool: File,
    pub length: watch::Receiver<u64>,
}

impl Recorder {
    /// Masking may shorten what it is given, so a little more is taken than is kept.
    pub const INPUT_LIMIT: usize = RECORD_LIMIT + (1 << 20);

    pub fn new(masker: Masker, spool: File) -> Self {
        Self { masker, taken: 0, head: Output::default(), spool, spooled: watch::Sender::new(0), fault: None }
    }

    pub fn tail(&self) -> Result<Tail> {
        Ok(Tail { spool: self.spool.try_clone()?, length: self.spooled.subscribe() })
    }

    pub fn bytes(&self) -> u64 {
        *self.spooled.borrow()
    }

    pub fn push(&mut self, piece: &[u8]) {
        self.taken += piece.len();
        if self.bytes() < RECORD_LIMIT as u64 {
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
        let kept = &masked[..masked.len().min(RECORD_LIMIT - self.bytes() as usize)];
        if self.fault.is_none() && !kept.is_empty() {
            self.fault = self.spool.write_all(kept).err();
            self.spooled
                .send_modify(|length| *length += if self.fault.is_none() { kept.len() as u64 } else { 0 });
        }
    }

    /// Stores the whole, if the head is not that.
    pub async fn keep(mut self, store: &Store, object: &Object) -> Result<Record> {
        if !self.head.truncated {
            return Ok(Record { bytes: self.head.bytes.len() as i64, head: self.head.bytes });
        }
        self.fault.take().map_or(Ok(()), Err)?;
        let bytes = self.bytes() as i64;
        store_file(store, object, self.spool).await.map(|()| Record { head: self.head.bytes, bytes })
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
