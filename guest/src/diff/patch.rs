//! The parts of a patch, as `git diff --binary` writes them.

use std::io::{self, Write};

use gix_imara_diff::{Algorithm, Diff, Hunk, InternedInput, sources};

use super::binary;
use super::chunks::BlobId;

const CONTEXT_LINES: u32 = 3;
/// Git treats a file as binary if this many leading bytes contain a NUL.
const SNIFFED_BYTES: usize = 8000;
/// Comparing takes about 100 bytes of memory for each line, so a longer text is written as binary.
const LINE_LIMIT: usize = 500_000;

/// A file before or after its change.
#[derive(Clone, Copy, PartialEq)]
pub struct FileVersion {
    pub mode: u32,
    pub id: BlobId,
}

/// The change of one path. A side is `None` if the file is not there.
pub struct FileChange<'a> {
    pub path: &'a [u8],
    pub old: Option<FileVersion>,
    pub new: Option<FileVersion>,
}

pub fn is_binary(content: &[u8]) -> bool {
    content.iter().take(SNIFFED_BYTES).any(|byte| *byte == 0)
}

fn has_too_many_lines(text: &[u8]) -> bool {
    text.len() > LINE_LIMIT && text.iter().filter(|byte| **byte == b'\n').count() > LINE_LIMIT
}

impl FileChange<'_> {
    /// Returns whether the content differs, in which case hunks must follow. Writes nothing if the versions
    /// are equal.
    pub fn write_header(&self, out: &mut impl Write) -> io::Result<bool> {
        if self.old == self.new {
            return Ok(false);
        }
        let modes = match (self.old.map(|side| side.mode), self.new.map(|side| side.mode)) {
            (Some(before), Some(after)) if before != after => {
                format!("old mode {before:o}\nnew mode {after:o}\n")
            }
            (None, Some(mode)) => format!("new file mode {mode:o}\n"),
            (Some(mode), None) => format!("deleted file mode {mode:o}\n"),
            _ => String::new(),
        };
        write!(out, "diff --git {} {}\n{modes}", quoted("a/", self.path), quoted("b/", self.path))?;
        let [old_id, new_id] = [self.old, self.new].map(|side| side.map_or([0; 20], |side| side.id));
        if old_id == new_id {
            return Ok(false);
        }
        let same_mode =
            self.old.filter(|_| modes.is_empty()).map(|side| format!(" {:o}", side.mode)).unwrap_or_default();
        writeln!(out, "index {}..{}{same_mode}", hex::encode(old_id), hex::encode(new_id))?;
        Ok(true)
    }

    /// Writes the header and hunks of a file whose old and new contents are in memory.
    pub fn write(&self, out: &mut impl Write, before: &[u8], after: &[u8]) -> io::Result<()> {
        if !self.write_header(out)? || before == after {
            return Ok(());
        }
        if [before, after].into_iter().any(|content| is_binary(content) || has_too_many_lines(content)) {
            return binary::write_literals(out, before, after);
        }
        // The tab ends a name that has a space.
        let tab = if self.path.contains(&b' ') { "\t" } else { "" };
        let name = |side: Option<FileVersion>, prefix| {
            side.map_or("/dev/null".into(), |_| quoted(prefix, self.path) + tab)
        };
        write!(out, "--- {}\n+++ {}\n", name(self.old, "a/"), name(self.new, "b/"))?;
        write_hunks(out, before, after)
    }
}

/// The path after `prefix`, with Git's C-style quoting if the path needs it.
fn quoted(prefix: &str, path: &[u8]) -> String {
    let is_special = |byte: u8| byte.is_ascii_control() || matches!(byte, b'"' | b'\\');
    match str::from_utf8(path) {
        Ok(text) if !text.bytes().any(is_special) => format!("{prefix}{text}"),
        _ => {
            let escape = |byte: &u8| {
                if is_special(*byte) || !byte.is_ascii() {
                    format!("\\{byte:03o}")
                } else {
                    char::from(*byte).into()
                }
            };
            format!("\"{prefix}{}\"", path.iter().map(escape).collect::<String>())
        }
    }
}

fn write_hunks(out: &mut impl Write, before: &[u8], after: &[u8]) -> io::Result<()> {
    let input = InternedInput::new(sources::byte_lines(before), sources::byte_lines(after));
    let mut diff = Diff::compute(Algorithm::Histogram, &input);
    diff.postprocess_lines(&input);
    let changes: Vec<Hunk> = diff.hunks().collect();
    for group in changes.chunk_by(|one, next| next.before.start - one.before.end <= 2 * CONTEXT_LINES) {
        let first = &group[0];
        let last = &group[group.len() - 1];
        let context_before = first.before.start.min(CONTEXT_LINES);
        let context_after = (input.before.len() as u32 - last.before.end).min(CONTEXT_LINES);
        let span = |start: u32, end: u32| {
            let count = context_before + (end - start) + context_after;
            format!("{},{count}", start - context_before + u32::from(count > 0))
        };
        writeln!(
            out,
            "@@ -{} +{} @@",
            span(first.before.start, last.before.end),
            span(first.after.start, last.after.end)
        )?;
        let mut write_lines = |sign: u8, range: std::ops::Range<u32>| {
            let side = if sign == b'+' { &input.after } else { &input.before };
            for token in &side[range.start as usize..range.end as usize] {
                let line = input.interner[*token];
                let ending = if line.ends_with(b"\n") { "" } else { "\n\\ No newline at end of file\n" };
                out.write_all(&[&[sign], line, ending.as_bytes()].concat())?;
            }
            io::Result::Ok(())
        };
        let mut next_line = first.before.start - context_before;
        for change in group {
            write_lines(b' ', next_line..change.before.start)?;
            write_lines(b'-', change.before.clone())?;
            write_lines(b'+', change.after.clone())?;
            next_line = change.before.end;
        }
        write_lines(b' ', next_line..next_line + context_after)?;
    }
    Ok(())
}
