//! The binary hunks of a patch: a whole file (`literal`), or the steps that build the new file from the old
//! file (`delta`, as in gitformat-pack(5)). Both are deflated, and then written in base 85.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::chunks::{self, Chunk, Step};

const HEADING: &str = "GIT binary patch";
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const BYTES_PER_LINE: usize = 52;
/// A delta's copy: this code, four bytes of offset and three of length.
const COPY_CODE: u8 = 0xff;
const COPY_BYTES: u64 = 8;
/// A delta's insert: its length in one byte, and its content.
const LONGEST_INSERT: usize = 127;

/// Writes the new content and then the old content. The second hunk lets `git apply --reverse` undo the
/// first.
pub fn write_literals(out: &mut impl Write, before: &[u8], after: &[u8]) -> io::Result<()> {
    writeln!(out, "{HEADING}")?;
    for content in [after, before] {
        write_hunk(out, "literal", content.len() as u64, |hunk| hunk.write_all(content))?;
    }
    Ok(())
}

/// Writes only the chunks that the old file lacks. `content` is the new file, whose chunks are `new`.
pub fn write_changes(
    out: &mut impl Write,
    old: &[Chunk],
    new: &[Chunk],
    mut content: impl Read,
) -> io::Result<()> {
    writeln!(out, "{HEADING}")?;
    let steps = chunks::steps(old, new);
    if steps.iter().all(|step| matches!(step, Step::Insert(_))) {
        return write_hunk(out, "literal", chunks::total_length(new), |hunk| {
            new.iter().try_for_each(|chunk| hunk.write_all(&read_chunk(&mut content, *chunk)?))
        });
    }
    let sizes = [old, new].map(|file| varint(chunks::total_length(file))).concat();
    let delta_bytes = sizes.len() as u64 + steps.iter().map(encoded_length).sum::<u64>();
    write_hunk(out, "delta", delta_bytes, |hunk| {
        hunk.write_all(&sizes)?;
        steps.iter().try_for_each(|step| write_step(hunk, *step, &mut content))
    })
}

fn encoded_length(step: &Step) -> u64 {
    match step {
        Step::Copy { .. } => COPY_BYTES,
        Step::Insert(chunk) => u64::from(chunk.length + chunk.length.div_ceil(LONGEST_INSERT as u32)),
    }
}

fn write_step(hunk: &mut dyn Write, step: Step, content: &mut impl Read) -> io::Result<()> {
    let mut encoded = Vec::new();
    match step {
        Step::Copy { offset, length } => {
            io::copy(&mut content.take(length.into()), &mut io::sink())?;
            encoded.push(COPY_CODE);
            encoded.extend(offset.to_le_bytes());
            encoded.extend(&length.to_le_bytes()[..3]);
        }
        Step::Insert(chunk) => {
            for piece in read_chunk(content, chunk)?.chunks(LONGEST_INSERT) {
                encoded.push(piece.len() as u8);
                encoded.extend(piece);
            }
        }
    }
    hunk.write_all(&encoded)
}

/// Fails if the bytes no longer match `expected`.
fn read_chunk(content: &mut impl Read, expected: Chunk) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(expected.length as usize);
    content.take(expected.length.into()).read_to_end(&mut bytes)?;
    if Chunk::of(&bytes) != expected {
        return Err(io::Error::other("a process changed it while the patch was written"));
    }
    Ok(bytes)
}

/// Seven bits to a byte, the lowest first. The top bit says that more follow.
fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

/// `fill` must write exactly `bytes` bytes.
fn write_hunk(
    out: &mut impl Write,
    kind: &str,
    bytes: u64,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    writeln!(out, "{kind} {bytes}")?;
    let mut deflater = ZlibEncoder::new(Base85Lines { out, pending: Vec::new() }, Compression::fast());
    fill(&mut deflater)?;
    let mut lines = deflater.finish()?;
    lines.end_line()?;
    writeln!(lines.out)
}

struct Base85Lines<W> {
    out: W,
    /// The bytes of the next line.
    pending: Vec<u8>,
}

impl<W: Write> Base85Lines<W> {
    /// A line begins with a letter for its length: `A` is 1, and `z` is 52.
    fn end_line(&mut self) -> io::Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let mut line = vec![BASE85[9 + self.pending.len()]];
        for group in self.pending.chunks(4) {
            let number = (0..4).fold(0, |number, at| number << 8 | u32::from(*group.get(at).unwrap_or(&0)));
            line.extend((0..5).rev().map(|digit| BASE85[(number / 85u32.pow(digit) % 85) as usize]));
        }
        line.push(b'\n');
        self.pending.clear();
        self.out.write_all(&line)
    }
}

impl<W: Write> Write for Base85Lines<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(BYTES_PER_LINE - self.pending.len());
        self.pending.extend(&bytes[..taken]);
        if self.pending.len() == BYTES_PER_LINE {
            self.end_line()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
