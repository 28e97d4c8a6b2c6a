//! Finds the lines of a file that match a search. A pattern runs in linear time, unless it needs look-around
//! or back-references, in which case its backtracking is bounded in steps and in time.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use berm_protocol::files::{MATCH_CHARS, MATCHES_PER_FILE, RefusalKind, Search};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{Searcher, SearcherBuilder, sinks};

use super::perl_syntax;
use super::summary::FileSummary;

/// A file is searched up to its first line that is longer than this.
const LINE_LIMIT: usize = 16 << 20;
const COMPILED_SIZE_LIMIT: usize = 8 << 20;
const STEPS_PER_LINE: usize = 1_000_000;
const BACKTRACKING_LIMIT: Duration = Duration::from_secs(10);

/// The lines of one file that match.
#[derive(Default)]
pub struct Matches {
    pub count: u64,
    /// The first [`MATCHES_PER_FILE`] matching lines, each with its line number.
    pub lines: Vec<(u64, String)>,
}

#[derive(Clone)]
pub struct LineSearcher {
    searcher: Searcher,
    /// The linear-time engine, which selects candidate lines.
    matcher: RegexMatcher,
    /// The backtracking engine. It makes the final decision on each candidate, because it sees the line
    /// without the line ending. `None` in a search for fixed text.
    pattern: Option<fancy_regex::Regex>,
    /// Set if the pattern may backtrack. `matcher` then selects every line.
    deadline: Option<Instant>,
}

impl LineSearcher {
    pub fn new(search: &Search) -> Result<Self> {
        let invalid = |field, error: String| {
            RefusalKind::InvalidPattern.because(format!("`{field}` is not valid: {error}."))
        };
        let mut builder = RegexMatcherBuilder::new();
        builder
            .multi_line(true)
            .crlf(true)
            .line_terminator(Some(b'\n'))
            .size_limit(COMPILED_SIZE_LIMIT)
            .dfa_size_limit(COMPILED_SIZE_LIMIT);
        let (matcher, pattern, deadline) = match search {
            Search::Content(text) => {
                let matcher = builder.fixed_strings(true).case_insensitive(true).build(text);
                (matcher.map_err(|error| invalid("content", error.to_string()))?, None, None)
            }
            Search::Pattern(pattern) => {
                let pattern = perl_syntax::translate(pattern);
                let linear = builder.build(&pattern);
                let fancy = fancy_regex::RegexBuilder::new(&pattern)
                    .backtrack_limit(STEPS_PER_LINE)
                    .delegate_size_limit(COMPILED_SIZE_LIMIT)
                    .build()
                    .map_err(|error| invalid("pattern", describe_error(&error, linear.as_ref().err())))?;
                // Only the backtracking engine reads `a++` as possessive, and `\z` as the end of a line.
                let needs_backtracking =
                    ["++", "*+", "?+", "}+", r"\A", r"\z"].iter().any(|syntax| pattern.contains(syntax));
                match linear {
                    Ok(matcher) if !needs_backtracking => (matcher, Some(fancy), None),
                    _ => (builder.build("")?, Some(fancy), Some(Instant::now() + BACKTRACKING_LIMIT)),
                }
            }
        };
        Ok(Self {
            searcher: SearcherBuilder::new().heap_limit(Some(LINE_LIMIT)).build(),
            matcher,
            pattern,
            deadline,
        })
    }

    /// A file that is not UTF-8 has no matches.
    pub fn search(&mut self, file: &File) -> Result<Matches> {
        let mut matches = Matches::default();
        let mut gave_up = false;
        let sink = sinks::UTF8(|number, line| {
            let line = line.strip_suffix('\n').map_or(line, |line| line.strip_suffix('\r').unwrap_or(line));
            // `None` if the line took too many steps or the deadline has passed.
            let verdict = self.pattern.as_ref().map_or(Some(true), |pattern| pattern.is_match(line).ok());
            let verdict = verdict.filter(|_| self.deadline.is_none_or(|deadline| Instant::now() < deadline));
            gave_up = verdict.is_none();
            if verdict == Some(true) {
                matches.count += 1;
                if matches.lines.len() < MATCHES_PER_FILE {
                    matches.lines.push((number, line.chars().take(MATCH_CHARS).collect()));
                }
            }
            Ok::<_, io::Error>(!gave_up)
        });
        self.searcher.search_file(&self.matcher, file, sink).ok();
        if gave_up {
            bail!(
                RefusalKind::InvalidPattern.because("`pattern` backtracks too much. Make it more specific.")
            );
        }
        if matches.count > 0 && FileSummary::file_info(file)?.line_count.is_some() {
            Ok(matches)
        } else {
            Ok(Matches::default())
        }
    }
}

/// The backtracking engine gives no cause for an error that it passes on from its inner engine. In that case
/// the last line of the linear engine's error has the cause.
fn describe_error(error: &fancy_regex::Error, linear_error: Option<&grep_regex::Error>) -> String {
    match (error, linear_error) {
        (fancy_regex::Error::CompileError(_), Some(cause)) if error.to_string().contains("Regex error") => {
            let cause = cause.to_string();
            let last_line = cause.lines().last().unwrap_or_default();
            last_line.trim_start_matches("error: ").into()
        }
        _ => error.to_string(),
    }
}
