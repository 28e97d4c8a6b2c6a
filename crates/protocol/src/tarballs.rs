//! Reading tar archives that came from outside.

use std::cell::Cell;
use std::io::{self, BufReader, Read};

use anyhow::{Context, Result, anyhow, ensure};

/// The tar crate reads an entry's long name and extended headers into memory, whatever their size.
const HEADER_LIMIT: u64 = 1 << 20;

/// pzstd begins with a skippable frame, which niffler does not recognize as zstd.
const PZSTD_MAGIC: &[u8] = b"\x50\x2a\x4d\x18\x04\0\0\0";
const PZSTD_FRAME_BYTES: u64 = 12;

pub type Entry<'a, 'b, R> = tar::Entry<'a, LimitedReader<'b, R>>;

/// Fails once more than `bytes_allowed` bytes are read, and records whether the source has ended.
pub struct LimitedReader<'a, R> {
    source: R,
    bytes_allowed: &'a Cell<u64>,
    reached_end: bool,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.reached_end |= length == 0 && !buffer.is_empty();
        let Some(left) = self.bytes_allowed.get().checked_sub(length as u64) else {
            return Err(io::Error::other("an entry's headers are over 1 MiB"));
        };
        self.bytes_allowed.set(left);
        Ok(length)
    }
}

/// Decompresses gzip, zstd or xz, detected from the first bytes. Any other source is passed through.
pub fn decompress<'a>(mut source: impl Read + 'a) -> Result<impl Read + 'a> {
    let mut start = Vec::new();
    source.by_ref().take(PZSTD_FRAME_BYTES).read_to_end(&mut start)?;
    if start.starts_with(PZSTD_MAGIC) {
        start.clear();
    }
    let (reader, _) =
        niffler::get_reader(Box::new(io::Cursor::new(start).chain(source))).map_err(|error| match error {
            niffler::Error::IOError(error) => error.into(),
            _ => anyhow!("it is not a tar archive, plain or in a compression that berm takes"),
        })?;
    Ok(BufReader::with_capacity(128 << 10, reader))
}

/// Calls `visit` with each entry's path, and then reads to the end, where checksums are.
/// Returns whether the archive had its end marker, without which it may be truncated.
pub fn each_entry<R: Read>(
    source: R,
    mut visit: impl FnMut(&[u8], &mut Entry<R>) -> Result<()>,
) -> Result<bool> {
    let bytes_allowed = Cell::new(HEADER_LIMIT);
    let mut archive =
        tar::Archive::new(LimitedReader { source, bytes_allowed: &bytes_allowed, reached_end: false });
    for (number, entry) in archive.entries()?.enumerate() {
        let mut entry = entry.map_err(|error| {
            let cause = error.to_string().escape_default().take(100).collect::<String>();
            match number {
                0 => anyhow!("it is not a tar archive, or cannot be read at its start ({cause})"),
                _ => anyhow!("the archive is damaged after {number} entries: {cause}"),
            }
        })?;
        // Only headers are limited, not an entry's content.
        bytes_allowed.set(u64::MAX);
        let path = entry.path_bytes().into_owned();
        if !entry.header().entry_type().is_pax_global_extensions() {
            let visited = reject_pax_sparse_file(&mut entry).and_then(|()| visit(&path, &mut entry));
            visited.with_context(|| {
                format!("the entry {:.300}", format!("{:?}", String::from_utf8_lossy(&path)))
            })?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        bytes_allowed.set(HEADER_LIMIT);
    }
    let LimitedReader { mut source, reached_end, .. } = archive.into_inner();
    io::copy(&mut source, &mut io::sink()).context("the archive is damaged at its end")?;
    Ok(!reached_end)
}

/// The tar crate would pass on a pax sparse file's map of holes as part of its content.
fn reject_pax_sparse_file(entry: &mut Entry<impl Read>) -> Result<()> {
    let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let sparse = records.any(|record| record.key_bytes().starts_with(b"GNU.sparse."));
    ensure!(
        !sparse,
        "it is a sparse file in the pax format; pack it with `--format=gnu` or without `--sparse`"
    );
    Ok(())
}
