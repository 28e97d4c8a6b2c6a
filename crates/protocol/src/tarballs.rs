//! Reading tar archives that came from outside.

use std::cell::Cell;
use std::io::{self, BufReader, Read};

use anyhow::{Context, Result, anyhow, ensure};

/// The tar crate reads an entry's long name and extended headers into memory, whatever their size.
const HEADER_LIMIT: u64 = 1 << 20;

/// pzstd begins with a skippable frame, which niffler does not take for zstd.
const PZSTD_MAGIC: &[u8] = b"\x50\x2a\x4d\x18\x04\0\0\0";
const PZSTD_FRAME_BYTES: u64 = 12;

pub type Entry<'a, 'b, R> = tar::Entry<'a, Metered<'b, R>>;

pub struct Metered<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
    ended: bool,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.ended |= length == 0 && !buffer.is_empty();
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or(io::Error::other("an entry's headers are over 1 MiB"))?);
        Ok(length)
    }
}

/// Undoes gzip, zstd or xz, if the source begins as one of them.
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
/// Returns whether the archive had its end marker, without which it may have been cut.
pub fn each_entry<R: Read>(
    source: R,
    mut visit: impl FnMut(&[u8], &mut Entry<R>) -> Result<()>,
) -> Result<bool> {
    let allowance = Cell::new(HEADER_LIMIT);
    let mut archive = tar::Archive::new(Metered { source, allowance: &allowance, ended: false });
    for (number, entry) in archive.entries()?.enumerate() {
        let mut entry = entry.map_err(|error| {
            let cause = error.to_string().escape_default().take(100).collect::<String>();
            match number {
                0 => anyhow!("it is not a tar archive, or cannot be read at its start ({cause})"),
                _ => anyhow!("the archive is damaged after {number} entries: {cause}"),
            }
        })?;
        allowance.set(u64::MAX);
        let path = entry.path_bytes().into_owned();
        if !entry.header().entry_type().is_pax_global_extensions() {
            let visited = require_plain(&mut entry).and_then(|()| visit(&path, &mut entry));
            visited.with_context(|| {
                format!("the entry {:.300}", format!("{:?}", String::from_utf8_lossy(&path)))
            })?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(HEADER_LIMIT);
    }
    let Metered { mut source, ended, .. } = archive.into_inner();
    io::copy(&mut source, &mut io::sink()).context("the archive is damaged at its end")?;
    Ok(!ended)
}

/// The tar crate would pass on such a file's map of holes as part of its content.
fn require_plain(entry: &mut Entry<impl Read>) -> Result<()> {
    let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let sparse = records.any(|record| record.key_bytes().starts_with(b"GNU.sparse."));
    ensure!(
        !sparse,
        "it is a sparse file in the pax format; pack it with `--format=gnu` or without `--sparse`"
    );
    Ok(())
}
