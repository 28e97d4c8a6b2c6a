//! The text of a Dockerfile, made ready for the parser.
//!
//! The parser knows only one form of here-document in `RUN`, and takes the lines of any other for instructions.
//! So each `RUN` with here-documents is read here, and then blanked in the text. Line numbers never change.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use parse_dockerfile::{Command, Instruction, RunInstruction};

use super::instructions::CommandLine;
use crate::recipe::check_step_count;

pub struct Source {
    pub text: String,
    pub escape: char,
    /// The commands that were blanked, by line.
    pub blanked: HashMap<usize, BlankedRun>,
}

pub struct BlankedRun {
    /// The command without its here-documents.
    pub first_line: String,
    pub command: CommandLine,
}

/// A `<<NAME` in a command.
struct Marker {
    delimiter: String,
    strips_tabs: bool,
}

impl Source {
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n") + "\n";
        let text: String = text.split_inclusive('\n').map(spell_out_empty_entrypoint).collect();
        let mut source = Self { text, escape: '\\', blanked: HashMap::new() };
        source.escape = source.escape_directive().unwrap_or('\\');
        while source.blank_next_run_with_heredocs()? {}
        Ok(source)
    }

    fn escape_directive(&self) -> Option<char> {
        let directives: String =
            self.text.split_inclusive('\n').take_while(|line| line.trim_start().starts_with('#')).collect();
        let only_directives = directives + "FROM scratch";
        Some(parse_dockerfile::parse(&only_directives).ok()?.parser_directives.escape?.value.value)
    }

    /// Counts from 1.
    pub fn line_at(&self, offset: usize) -> usize {
        self.text[..offset].matches('\n').count() + 1
    }

    /// The instruction that begins at `offset`, as one line.
    pub fn joined_line(&self, offset: usize) -> String {
        let mut joined = String::new();
        for (index, line) in self.text[offset..].lines().enumerate() {
            let is_blank_or_comment = line.trim().is_empty() || line.trim_start().starts_with('#');
            if index > 0 && is_blank_or_comment {
                continue;
            }
            match line.trim_end_matches([' ', '\t']).strip_suffix(self.escape) {
                Some(continued) => joined += continued,
                None => return (joined + line).trim().into(),
            }
        }
        joined.trim().into()
    }

    /// Returns false if there is no such `RUN` left before the end, or before a syntax error.
    fn blank_next_run_with_heredocs(&mut self) -> Result<bool> {
        let instructions =
            parse_dockerfile::parse_iter(&self.text).into_iter().flatten().map_while(Result::ok);
        let mut found = None;
        for (index, instruction) in instructions.enumerate() {
            check_step_count(index + 1)?;
            if let Instruction::Run(RunInstruction {
                run, options, arguments: Command::Shell(command), ..
            }) = instruction
            {
                let start = options.last().map_or(run.span.end, |flag| flag.span().end);
                if !markers(&self.joined_line(start)).is_empty() {
                    found = Some((self.line_at(run.span.start), start, command.span.end));
                    break;
                }
            }
        }
        let Some((line, start, command_end)) = found else { return Ok(false) };

        let first_line = self.joined_line(start);
        let bodies_start =
            self.text[command_end..].find('\n').map_or(self.text.len(), |at| command_end + at + 1);
        let (command, length) = read_heredocs(&first_line, &self.text[bodies_start..])
            .map_err(|error| anyhow!("Line {line}: {error}"))?;
        let blanked = start..bodies_start + length;
        let line_ends = "\n".repeat(self.text[blanked.clone()].matches('\n').count());
        // The parser needs some command after `RUN`, so the shell's empty command takes the place.
        self.text.replace_range(blanked, &format!(" :{line_ends}"));
        self.blanked.insert(line, BlankedRun { first_line, command });
        Ok(true)
    }
}

/// The parser refuses `ENTRYPOINT []`, which Docker takes to mean the same as `ENTRYPOINT [""]`.
fn spell_out_empty_entrypoint(line: &str) -> &str {
    let compact: String = line.split_whitespace().take(4).collect();
    if compact.eq_ignore_ascii_case("ENTRYPOINT[]") { "ENTRYPOINT [\"\"]\n" } else { line }
}

/// Returns the whole command, and how many bytes of `rest` its here-documents take.
fn read_heredocs(first_line: &str, rest: &str) -> Result<(CommandLine, usize)> {
    let markers = markers(first_line);
    let mut lines = rest.split_inclusive('\n');
    let mut length = 0;
    let mut body = String::new();
    for Marker { delimiter, strips_tabs } in &markers {
        loop {
            let line =
                lines.next().with_context(|| format!("no line `{delimiter}` ends its here-document"))?;
            length += line.len();
            let line = if *strips_tabs { line.trim_start_matches('\t') } else { line };
            if line.trim_end_matches('\n') == delimiter {
                break;
            }
            body += line;
        }
    }
    ensure!(!markers.is_empty(), "it has no here-document");
    let is_only_a_marker = first_line
        .strip_prefix("<<")
        .is_some_and(|rest| rest.trim_start_matches('-').split_whitespace().count() == 1);
    let command = match (is_only_a_marker, body.starts_with("#!")) {
        (true, true) => CommandLine::Script(body),
        (true, false) => CommandLine::Shell(body),
        (false, _) => CommandLine::Shell(format!("{first_line}\n{}", &rest[..length])),
    };
    Ok((command, length))
}

/// Finds the here-documents of a shell command. Quoted text, a comment and a shift in `$((…))` do not count.
fn markers(command: &str) -> Vec<Marker> {
    let mut markers = Vec::new();
    let mut quote = None;
    let mut arithmetic_depth = 0usize;
    let mut rest = command;
    while let Some(next) = rest.chars().next() {
        let mut length = next.len_utf8();
        match (next, quote) {
            ('\\', None | Some('"')) => length += rest[1..].chars().next().map_or(0, char::len_utf8),
            (_, Some(open)) if next == open => quote = None,
            (_, Some(_)) => {}
            ('"' | '\'', None) => quote = Some(next),
            (' ' | '\t', None) if rest[1..].starts_with('#') => break,
            _ if rest.starts_with("((") => (arithmetic_depth, length) = (arithmetic_depth + 1, 2),
            _ if rest.starts_with("))") => {
                (arithmetic_depth, length) = (arithmetic_depth.saturating_sub(1), 2)
            }
            _ if rest.starts_with("<<<") => length = 3,
            _ if rest.starts_with("<<") && arithmetic_depth == 0 => {
                length = 2;
                markers.extend(marker(&rest[2..]));
            }
            _ => {}
        }
        rest = &rest[length..];
    }
    markers
}

/// Reads what follows a `<<`.
fn marker(text: &str) -> Option<Marker> {
    let strips_tabs = text.starts_with('-');
    let word = text.strip_prefix('-').unwrap_or(text).trim_start();
    let word = word.split(|c: char| c.is_whitespace() || "<>|&;()".contains(c)).next()?;
    let delimiter = word.replace(['"', '\'', '\\'], "");
    (!delimiter.is_empty()).then_some(Marker { delimiter, strips_tabs })
}
