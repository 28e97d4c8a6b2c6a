//! Finds the lines of a file that match. A pattern runs in linear time, unless it needs
//! look-around or back-references; then its steps are bounded.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use berm_protocol::files::{MATCH_CHARS, MATCHES_PER_FILE, Refusal, Search};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{Searcher, SearcherBuilder, sinks};

use super::perl;
use super::read::Survey;

/// A file is searched up to its first line that is longer than this.
const LINE_LIMIT: usize = 16 << 20;
const PROGRAM_LIMIT: usize = 8 << 20;
const STEPS_PER_LINE: usize = 1_000_000;
const BACKTRACKING_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Finder {
    searcher: Searcher,
    matcher: RegexMatcher,
    /// Of the lines that `matcher` takes, this decides, because it sees them without their endings.
    pattern: Option<fancy_regex::Regex>,
    /// Set if the pattern may backtrack. `matcher` then takes every line.
    deadline: Option<Instant>,
}

impl Finder {
    pub fn new(search: &Search) -> Result<Self> {
        let invalid = |field, error: String| {
            Refusal::InvalidPattern.because(format!("`{field}` is not valid: {error}."))
        };
        let mut builder = RegexMatcherBuilder::new();
        builder
            .multi_line(true)
            .crlf(true)
            .line_terminator(Some(b'\n'))
            .size_limit(PROGRAM_LIMIT)
            .dfa_size_limit(PROGRAM_LIMIT);
        let (matcher, pattern, deadline) = match search {
            Search::Content(text) => {
                let matcher = builder.fixed_strings(true).case_insensitive(true).build(text);
                (matcher.map_err(|error| invalid("content", error.to_string()))?, None, None)
            }
            Search::Pattern(pattern) => {
                let pattern = perl::respell(pattern);
                let (linear, mut fancy) = (builder.build(&pattern), fancy_regex::RegexBuilder::new(&pattern));
                let fancy = fancy.backtrack_limit(STEPS_PER_LINE).delegate_size_limit(PROGRAM_LIMIT).build();
                // Of a fault that it has only passed on, the backtracking engine gives no cause.
                let fancy = fancy.map_err(|error| match (&error, &linear) {
                    (fancy_regex::Error::CompileError(_), Err(cause))
                        if error.to_string().contains("Regex error") =>
                    {
                        invalid(
                            "pattern",
                            cause
                                .to_string()
                                .lines()
                                .last()
                                .unwrap_or_default()
                                .trim_start_matches("error: ")
                                .into(),
                        )
                    }
                    _ => invalid("pattern", error.to_string()),
                })?;
                // Only that engine takes `a++` as possessive, and `\z` as the end of a line.
                let is_special =
                    ["++", "*+", "?+", "}+", r"\A", r"\z"].iter().any(|sign| pattern.contains(sign));
                match linear {
                    Ok(matcher) if !is_special => (matcher, Some(fancy), None),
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

    /// How many lines match, and the first of them. None do in a file that is not UTF-8.
    pub fn search(&mut self, file: &File) -> Result<(u64, Vec<(u64, String)>)> {
        let (mut count, mut matches, mut endless) = (0, Vec::new(), false);
        let sink = sinks::UTF8(|number, line| {
            let line = line.strip_suffix('\n').map_or(line, |line| line.strip_suffix('\r').unwrap_or(line));
            let verdict = self.pattern.as_ref().map_or(Some(true), |pattern| pattern.is_match(line).ok());
            let verdict = verdict.filter(|_| self.deadline.is_none_or(|deadline| Instant::now() < deadline));
            endless = verdict.is_none();
            if verdict == Some(true) {
                count += 1;
                matches.extend(
                    (matches.len() < MATCHES_PER_FILE)
                        .then(|| (number, line.chars().take(MATCH_CHARS).collect())),
                );
            }
            Ok::<_, io::Error>(!endless)
        });
        self.searcher.search_file(&self.matcher, file, sink).ok();
        if endless {
            bail!(Refusal::InvalidPattern.because("`pattern` backtracks too much. Make it more specific."));
        }
        Ok(if count > 0 && Survey::info_of(file)?.line_count.is_some() {
            (count, matches)
        } else {
            (0, Vec::new())
        })
    }
}
