//! Tables for people and JSON for scripts on standard output, and progress on standard error.

use std::io::{Write, stderr, stdout};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use tabwriter::TabWriter;

const CELL_CHARS: usize = 100;

/// Each column's heading, and the JSON pointer to its cells. Of several pointers with spaces between
/// them, the first that finds a value counts.
pub type Columns = &'static [(&'static str, &'static str)];

pub struct Printer {
    pub json: bool,
}

/// A name or a path can come from anyone, and must not steer the terminal.
pub fn harmless(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

fn cell(name: &str, value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(time) if name.ends_with("At") || name.ends_with("_at") => {
            harmless(&time.get(..19).map_or(time.clone(), |to_seconds| format!("{to_seconds}Z")))
        }
        Value::String(text) => harmless(text),
        Value::Array(items) => items.iter().map(|item| cell("", item)).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            let field = |(name, value): (&String, _)| format!("{}={}", harmless(name), cell(name, value));
            fields.iter().map(field).collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    }
}

fn aligned(lines: impl Iterator<Item = Vec<String>>) -> Result<()> {
    let mut table = TabWriter::new(Vec::new()).padding(2);
    lines.into_iter().try_for_each(|cells| writeln!(table, "{}", cells.join("\t")))?;
    Ok(String::from_utf8(table.into_inner()?)?
        .lines()
        .try_for_each(|line| writeln!(stdout(), "{}", line.trim_end()))?)
}

fn flatten(name: String, value: &Value, lines: &mut Vec<Vec<String>>) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            let joint = if name.is_empty() { "" } else { "." };
            fields.iter().for_each(|(field, value)| flatten(format!("{name}{joint}{field}"), value, lines));
        }
        _ => lines.push(vec![harmless(&name), cell(&name, value)]),
    }
}

impl Printer {
    /// `value` for a script, or else what `plain` prints.
    pub fn either(&self, value: &Value, plain: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.json { Ok(writeln!(stdout(), "{value:#}")?) } else { plain() }
    }

    /// For people, only the field that they will want next.
    pub fn field(&self, value: &Value, pointer: &str) -> Result<()> {
        self.either(value, || {
            Ok(writeln!(stdout(), "{}", cell("", value.pointer(pointer).unwrap_or_default()))?)
        })
    }

    /// For people, a remark.
    pub fn done(&self, value: &Value, remark: &str) -> Result<()> {
        self.either(value, || {
            note(remark);
            Ok(())
        })
    }

    pub fn record(&self, value: &Value) -> Result<()> {
        let mut lines = Vec::new();
        flatten(String::new(), value, &mut lines);
        self.either(value, || aligned(lines.into_iter()))
    }

    pub fn table(&self, rows: Vec<Value>, columns: Columns) -> Result<()> {
        let cut = |cell: String| match cell.char_indices().nth(CELL_CHARS) {
            Some((at, _)) => format!("{}…", &cell[..at]),
            None => cell,
        };
        let line = |row: &Value| {
            let first_given = |pointers: &str| {
                pointers.split(' ').filter_map(|at| row.pointer(at)).find(|value| !value.is_null())
            };
            columns.iter().map(|(_, at)| cut(cell(at, first_given(at).unwrap_or_default()))).collect()
        };
        let lines: Vec<_> = [columns.iter().map(|(heading, _)| heading.to_string()).collect()]
            .into_iter()
            .chain(rows.iter().map(line))
            .collect();
        self.either(&rows.into(), || aligned(lines.into_iter()))
    }
}

pub fn note(remark: &str) {
    remark.lines().for_each(|line| drop(writeln!(stderr(), "{}", harmless(line))));
}

/// Shown only on a terminal, and only until it is dropped.
pub fn progress(template: &str, message: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner());
    let bar = ProgressBar::new(length)
        .with_style(style)
        .with_message(harmless(message))
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}

pub fn spinner(message: &str) -> ProgressBar {
    progress("{spinner} {msg} ({elapsed})", message, 0)
}

/// Shows a spinner meanwhile.
pub async fn working<T>(message: &str, work: impl Future<Output = T>) -> T {
    let _spinner = spinner(message);
    work.await
}
