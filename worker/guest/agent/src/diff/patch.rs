//! Writes one file's change as `git diff --binary` would.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use gix_imara_diff::{Algorithm, Diff, Hunk, InternedInput, sources};

const CONTEXT: u32 = 3;
/// Git calls a file binary if it has NUL this early.
const SNIFFED_BYTES: usize = 8000;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub mode: u32,
    pub id: [u8; 20],
    pub content: &'a [u8],
}

pub fn write(out: &mut impl Write, path: &[u8], old: Option<Side>, new: Option<Side>) -> io::Result<()> {
    let (a, b) = (quoted("a/", path), quoted("b/", path));
    let modes = match (old.map(|side| side.mode), new.map(|side| side.mode)) {
        // A file that becomes a link is deleted and added.
        (Some(before), Some(after)) if before >> 12 != after >> 12 => {
            return write(out, path, old, None).and_then(|()| write(out, path, None, new));
        }
        (Some(before), Some(after)) if before != after => {
            format!("old mode {before:o}\nnew mode {after:o}\n")
        }
        (None, Some(mode)) => format!("new file mode {mode:o}\n"),
        (Some(mode), None) => format!("deleted file mode {mode:o}\n"),
        _ => String::new(),
    };
    write!(out, "diff --git {a} {b}\n{modes}")?;
    let [(old_id, before), (new_id, after)] =
        [old, new].map(|side| side.map_or(([0; 20], &[][..]), |it| (it.id, it.content)));
    if old_id == new_id {
        return Ok(());
    }
    let same_mode =
        old.filter(|_| modes.is_empty()).map(|side| format!(" {:o}", side.mode)).unwrap_or_default();
    writeln!(out, "index {}..{}{same_mode}", hex::encode(old_id), hex::encode(new_id))?;
    if [before, after].iter().any(|content| content.iter().take(SNIFFED_BYTES).any(|byte| *byte == 0)) {
        writeln!(out, "GIT binary patch")?;
        return [after, before].iter().try_for_each(|content| literal(out, content));
    }
    if before != after {
        // The tab ends a name that has a space.
        let tab = if path.contains(&b' ') { "\t" } else { "" };
        let name = |side: Option<Side>, name| side.map_or("/dev/null".into(), |_| format!("{name}{tab}"));
        write!(out, "--- {}\n+++ {}\n", name(old, a), name(new, b))?;
        hunks(out, before, after)?;
    }
    Ok(())
}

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

fn hunks(out: &mut impl Write, before: &[u8], after: &[u8]) -> io::Result<()> {
    let input = InternedInput::new(sources::byte_lines(before), sources::byte_lines(after));
    let mut diff = Diff::compute(Algorithm::Histogram, &input);
    diff.postprocess_lines(&input);
    let changes: Vec<Hunk> = diff.hunks().collect();
    for group in changes.chunk_by(|one, next| next.before.start - one.before.end <= 2 * CONTEXT) {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let (lead, trail) =
            (first.before.start.min(CONTEXT), (input.before.len() as u32 - last.before.end).min(CONTEXT));
        let span = |start: u32, end: u32| {
            let count = lead + (end - start) + trail;
            format!("{},{count}", start - lead + u32::from(count > 0))
        };
        writeln!(
            out,
            "@@ -{} +{} @@",
            span(first.before.start, last.before.end),
            span(first.after.start, last.after.end)
        )?;
        let mut lines = |sign: u8, range: std::ops::Range<u32>| {
            let side = if sign == b'+' { &input.after } else { &input.before };
            side[range.start as usize..range.end as usize]
                .iter()
                .map(|token| input.interner[*token])
                .try_for_each(|line| {
                    let ending = if line.ends_with(b"\n") { "" } else { "\n\\ No newline at end of file\n" };
                    out.write_all(&[&[sign], line, ending.as_bytes()].concat())
                })
        };
        let mut shown = first.before.start - lead;
        for change in group {
            lines(b' ', shown..change.before.start)?;
            lines(b'-', change.before.clone())?;
            lines(b'+', change.after.clone())?;
            shown = change.before.end;
        }
        lines(b' ', shown..shown + trail)?;
    }
    Ok(())
}

/// Deflated, then in base 85 on lines that each begin with a letter for their length.
fn literal(out: &mut impl Write, content: &[u8]) -> io::Result<()> {
    let mut deflater = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflater.write_all(content)?;
    writeln!(out, "literal {}", content.len())?;
    for chunk in deflater.finish()?.chunks(52) {
        let mut line = vec![BASE85[9 + chunk.len()]];
        for group in chunk.chunks(4) {
            let number = (0..4).fold(0, |number, at| number << 8 | u32::from(*group.get(at).unwrap_or(&0)));
            line.extend((0..5).rev().map(|digit| BASE85[(number / 85u32.pow(digit) % 85) as usize]));
        }
        line.push(b'\n');
        out.write_all(&line)?;
    }
    writeln!(out)
}
