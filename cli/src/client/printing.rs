//! Tables for people and JSON for scripts on standard output, and progress on standard error.

use std::io::{Write, stderr, stdout};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::Value;
use tabwriter::TabWriter;

const MAX_CELL_CHARS: usize = 100;
/// The length of an RFC 3339 timestamp up to its whole seconds.
const TIMESTAMP_CHARS: usize = 19;

/// Each column's heading, and the JSON pointer to its value in a row. If there are several pointers,
/// separated by spaces, the first value that is not null is shown.
pub type Columns = &'static [(&'static str, &'static str)];

/// The cells of one line of output.
type Line = Vec<String>;

/// With `--json`, every method prints its value as JSON in place of the text that it describes.
pub struct Printer {
    pub json: bool,
}

impl Printer {
    pub fn json_or(&self, value: &impl Serialize, print_text: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.json {
            writeln!(stdout(), "{}", serde_json::to_string_pretty(value)?)?;
            Ok(())
        } else {
            print_text()
        }
    }

    /// Prints only `summary`: the part of `value` that the user needs next, such as an id or a URL.
    pub fn summary(&self, value: &impl Serialize, summary: &str) -> Result<()> {
        self.json_or(value, || Ok(writeln!(stdout(), "{}", escape_controls(summary))?))
    }

    /// Prints only `message`, on standard error.
    pub fn confirm(&self, value: &impl Serialize, message: &str) -> Result<()> {
        self.json_or(value, || {
            note(message);
            Ok(())
        })
    }

    /// Prints each field that is not null on its own line.
    pub fn record(&self, value: &impl Serialize) -> Result<()> {
        self.json_or(value, || {
            let mut lines = Vec::new();
            flatten("", &serde_json::to_value(value)?, &mut lines);
            print_aligned(&lines)
        })
    }

    pub fn table(&self, rows: &[impl Serialize], columns: Columns) -> Result<()> {
        self.json_or(&rows, || {
            let headings: Line = columns.iter().map(|(heading, _)| heading.to_string()).collect();
            let mut lines = vec![headings];
            for row in rows {
                let row = serde_json::to_value(row)?;
                lines.push(columns.iter().map(|(_, pointers)| table_cell(&row, pointers)).collect());
            }
            print_aligned(&lines)
        })
    }
}

/// Escapes control characters and bidirectional overrides. Names and paths are untrusted, and must not be
/// able to send commands to the terminal.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Formats a value on one line. `name` is the name of its field, which tells whether it is a timestamp.
fn format_value(name: &str, value: &Value) -> String {
    let is_timestamp = name.ends_with("At") || name.ends_with("_at");
    match value {
        Value::Null => String::new(),
        Value::String(text) => match text.get(..TIMESTAMP_CHARS) {
            Some(whole_seconds) if is_timestamp => escape_controls(&format!("{whole_seconds}Z")),
            _ => escape_controls(text),
        },
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| format_value("", item)).collect();
            items.join(", ")
        }
        Value::Object(fields) => {
            let pairs: Vec<_> = fields
                .iter()
                .map(|(name, value)| format!("{}={}", escape_controls(name), format_value(name, value)))
                .collect();
            pairs.join(" ")
        }
        other => other.to_string(),
    }
}

fn table_cell(row: &Value, pointers: &str) -> String {
    let value = pointers.split(' ').filter_map(|pointer| row.pointer(pointer)).find(|value| !value.is_null());
    let text = format_value(pointers, value.unwrap_or_default());
    match text.char_indices().nth(MAX_CELL_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// Adds a line for each value in `value` that is not null. Nested fields get names like `runtime.state`.
fn flatten(name: &str, value: &Value, lines: &mut Vec<Line>) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            let separator = if name.is_empty() { "" } else { "." };
            for (field, value) in fields {
                flatten(&format!("{name}{separator}{field}"), value, lines);
            }
        }
        _ => lines.push(vec![escape_controls(name), format_value(name, value)]),
    }
}

fn print_aligned(lines: &[Line]) -> Result<()> {
    let mut table = TabWriter::new(Vec::new()).padding(2);
    for cells in lines {
        writeln!(table, "{}", cells.join("\t"))?;
    }
    for line in String::from_utf8(table.into_inner()?)?.lines() {
        writeln!(stdout(), "{}", line.trim_end())?;
    }
    Ok(())
}

/// Prints a message for the user on standard error, and ignores a failure to write.
pub fn note(message: &str) {
    for line in message.lines() {
        writeln!(stderr(), "{}", escape_controls(line)).ok();
    }
}

/// The bar is shown only on a terminal, and is cleared when it is dropped.
pub fn progress_bar(template: &str, message: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner());
    let bar = ProgressBar::new(length)
        .with_style(style)
        .with_message(escape_controls(message))
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}

pub fn spinner(message: &str) -> ProgressBar {
    progress_bar("{spinner} {msg} ({elapsed})", message, 0)
}

pub async fn with_spinner<T>(message: &str, work: impl Future<Output = T>) -> T {
    let _spinner = spinner(message);
    work.await
}
