//! Replaces variables and removes quotes, as Docker does in the instructions that no shell reads.

use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};
use berm_types::environments::Variables;
use globset::GlobBuilder;

const RESULT_LIMIT: usize = 2 << 20;
const NESTING_LIMIT: usize = 32;
/// Trimming by a pattern takes quadratic time, so it is only for values up to this size.
const TRIMMED_VALUE_LIMIT: usize = 4096;

pub struct Expander<'a> {
    pub variables: &'a Variables,
    /// The character that takes away the meaning of the next one.
    pub escape: char,
}

/// One pass over a text.
struct Pass<'a> {
    expander: &'a Expander<'a>,
    rest: Peekable<Chars<'a>>,
    removes_quotes: bool,
    nesting: usize,
}

impl Expander<'_> {
    pub fn word(&self, text: &str) -> Result<String> {
        Pass { expander: self, rest: text.chars().peekable(), removes_quotes: true, nesting: 0 }.until(None)
    }

    /// Like [`Self::word`], but quotes are ordinary characters.
    pub fn document(&self, text: &str) -> Result<String> {
        Pass { expander: self, rest: text.chars().peekable(), removes_quotes: false, nesting: 0 }.until(None)
    }
}

impl Pass<'_> {
    /// Expands up to the character `end`, or else to the end of the text.
    fn until(&mut self, end: Option<char>) -> Result<String> {
        let escape = self.expander.escape;
        let is_quoted = end == Some('"');
        let mut result = String::new();
        while let Some(next) = self.rest.next() {
            match next {
                _ if Some(next) == end => return Ok(result),
                '$' => result += &self.variable()?,
                '\'' if self.removes_quotes && !is_quoted => result += &self.single_quoted()?,
                '"' if self.removes_quotes => result += &self.until(Some('"'))?,
                _ if next == escape && is_quoted => {
                    result.push(self.rest.next_if(|c| ['"', '$', escape].contains(c)).unwrap_or(escape))
                }
                _ if next == escape => result.extend(self.rest.next()),
                _ => result.push(next),
            }
            ensure!(result.len() <= RESULT_LIMIT, "it expands to over {} MiB", RESULT_LIMIT >> 20);
        }
        match end {
            Some(end) => bail!("a closing `{end}` is missing"),
            None => Ok(result),
        }
    }

    fn single_quoted(&mut self) -> Result<String> {
        let text = self.take_while(|c| c != '\'');
        self.rest.next().context("a closing `'` is missing")?;
        Ok(text)
    }

    fn take_while(&mut self, is_wanted: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.rest.next_if(|c| is_wanted(*c))).collect()
    }

    /// Expands what follows a `$`.
    fn variable(&mut self) -> Result<String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let name = self.take_while(|c| c.is_alphanumeric() || c == '_');
        let value = self.expander.variables.get(&name).map(String::as_str);
        if !has_braces {
            return Ok(if name.is_empty() { "$" } else { value.unwrap_or_default() }.into());
        }
        ensure!(!name.is_empty(), "`${{` must be followed by a variable's name");
        let mut operator = String::from(self.rest.next().context("a closing `}` is missing")?);
        match operator.as_str() {
            "}" => return Ok(value.unwrap_or_default().into()),
            ":" => operator.extend(self.rest.next()),
            _ => operator.extend(self.rest.next_if(|c| "#%/".contains(*c) && operator.starts_with(*c))),
        }
        self.nesting += 1;
        ensure!(self.nesting <= NESTING_LIMIT, "its variables are nested over {NESTING_LIMIT} deep");
        let word = self.until(Some('}'))?;
        self.nesting -= 1;
        apply_operator(&name, value, &operator, word)
    }
}

/// Evaluates `${name<operator><word>}`.
fn apply_operator(name: &str, value: Option<&str>, operator: &str, word: String) -> Result<String> {
    // With a colon, an empty value counts as no value.
    let set_value = value.filter(|value| !(operator.starts_with(':') && value.is_empty()));
    let value = value.unwrap_or_default();
    Ok(match operator {
        "-" | ":-" => set_value.map_or(word, String::from),
        "+" | ":+" => set_value.map_or(String::new(), |_| word),
        "?" | ":?" => set_value.with_context(|| format!("`{name}` has no value: {word}"))?.into(),
        "#" | "##" | "%" | "%%" => trim(value, operator, &word)?.into(),
        "/" | "//" => {
            let (old, new) = word.split_once('/').unwrap_or((&word, ""));
            ensure!(
                !old.is_empty() && !old.contains(['*', '?']),
                "`${{{name}{operator}…}}` must replace plain text"
            );
            let count = if operator == "/" { 1 } else { value.matches(old).count() };
            ensure!(count.saturating_mul(new.len()) <= RESULT_LIMIT, "`{name}` expands to too much");
            value.replacen(old, new, count)
        }
        _ => bail!("`${{{name}{operator}…}}` is not a substitution that a Dockerfile has"),
    })
}

/// Removes the shortest (`#`) or longest (`##`) start of `value` that matches, or likewise its end (`%`, `%%`).
fn trim<'a>(value: &'a str, operator: &str, pattern: &str) -> Result<&'a str> {
    let longest = value.len().max(pattern.len());
    ensure!(longest <= TRIMMED_VALUE_LIMIT, "`{operator}` takes at most {TRIMMED_VALUE_LIMIT} bytes");
    let glob = GlobBuilder::new(&pattern.replace('{', "\\{").replace('}', "\\}")).build();
    let matcher = glob.ok().with_context(|| format!("`{pattern}` is not a valid pattern"))?.compile_matcher();
    let mut splits = (0..=value.len()).filter_map(|at| value.split_at_checked(at));
    let trimmed = match operator {
        "#" => splits.find(|(start, _)| matcher.is_match(start)).map(|(_, end)| end),
        "##" => splits.rfind(|(start, _)| matcher.is_match(start)).map(|(_, end)| end),
        "%" => splits.rfind(|(_, end)| matcher.is_match(end)).map(|(start, _)| start),
        _ => splits.find(|(_, end)| matcher.is_match(end)).map(|(start, _)| start),
    };
    Ok(trimmed.unwrap_or(value))
}

/// Splits at the white space outside quotes. The words keep their quotes and escapes.
pub fn split_words(text: &str, escape: char) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut quote = None;
    let mut characters = text.chars();
    while let Some(next) = characters.next() {
        if next.is_whitespace() && quote.is_none() {
            words.push(String::new());
            continue;
        }
        let Some(word) = words.last_mut() else { break };
        word.push(next);
        match (next, quote) {
            ('"' | '\'', None) => quote = Some(next),
            _ if quote == Some(next) => quote = None,
            _ if next == escape && quote != Some('\'') => word.extend(characters.next()),
            _ => {}
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expand(text: &str) -> Result<String> {
        let variables =
            [("A", "a b"), ("EMPTY", ""), ("V", "1.22.3")].map(|(name, value)| (name.into(), value.into()));
        Expander { variables: &variables.into(), escape: '\\' }.word(text)
    }

    #[test]
    fn quotes_escapes_and_operators_work_as_in_docker() {
        let cases = [
            (r#"$A/${A}x/$Ax/'$A'/"$A"/\$A/$"#, "a b/a bx//$A/a b/$A/$"),
            (r#""\n\"\\" 'it"s' a\ b"#, r#"\n"\ it"s a b"#),
            ("${EMPTY:-d}|${EMPTY-d}|${NONE-${A}}|${A:+p}|${EMPTY:+p}|${EMPTY+p}", "d||a b|p||p"),
            ("${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V#x}", "1.22 1 22.3 3 1.22.3"),
            ("${V/./_} ${V//./}", "1_22.3 1223"),
        ];
        for (text, expected) in cases {
            assert_eq!(expand(text).unwrap(), expected, "{text}");
        }
        for text in ["\"a", "'a", "${A", "${}", "${A:1}", "${NONE:?needed}", &"${A:-".repeat(10_000)] {
            assert!(expand(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_text_panics(text in r#"[${}:#%/*?\-+'"\\ AVé\[]{0,24}"#) {
            expand(&text).ok();
        }

        #[test]
        fn quoted_words_come_back_unchanged(words in prop::collection::vec(r#"[a$"\\ é]{1,6}"#, 0..5)) {
            let line: String = words.iter().map(|word| format!("'{word}'  ")).collect();
            let found: Vec<_> = split_words(&line, '\\').iter().map(|word| expand(word).unwrap()).collect();
            prop_assert_eq!(found, words);
        }
    }
}
