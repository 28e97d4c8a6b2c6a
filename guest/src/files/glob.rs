//! Compiles globs to regular expressions. `?` and `[…]` match one character, however many bytes it has.

use anyhow::{Result, ensure};
use berm_protocol::files::RefusalKind;
use fancy_regex::Regex;

fn literal(character: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(character))
}

pub fn compile(glob: &str) -> Result<Regex> {
    let invalid = |cause: &str| RefusalKind::InvalidPattern.because(format!("`glob` is not valid: {cause}."));
    ensure!(
        !glob.starts_with('/'),
        invalid("it begins with `/`, and paths are relative to the working folder")
    );
    let mut rest = glob.trim_start_matches("./").chars();
    let mut regex = String::from(r"(?s)\A");
    let mut open_braces = 0;
    let mut at_component_start = true;
    while let Some(character) = rest.next() {
        // What follows a `**` that begins a path component.
        let after_stars = rest.as_str().strip_prefix('*').filter(|_| character == '*' && at_component_start);
        regex += &match (character, after_stars) {
            (_, Some(after)) if let Some(after) = after.strip_prefix('/') => {
                rest = after.chars();
                regex += "(?:.*/)?";
                continue;
            }
            (_, Some(after)) if after.is_empty() || (open_braces > 0 && after.starts_with([',', '}'])) => {
                rest.next();
                ".*".into()
            }
            ('*', _) => "[^/]*".into(),
            ('?', _) => "[^/]".into(),
            ('[', _) => {
                let (character_class, after) =
                    character_class(rest.as_str()).ok_or(invalid("a `[` is not closed"))?;
                rest = after.chars();
                character_class
            }
            ('{', _) => {
                open_braces += 1;
                "(?:".into()
            }
            (',', _) if open_braces > 0 => "|".into(),
            ('}', _) if open_braces > 0 => {
                open_braces -= 1;
                ")".into()
            }
            ('\\', _) => literal(rest.next().ok_or(invalid("it ends with a backslash"))?),
            (other, _) => literal(other),
        };
        at_component_start = character == '/' || (open_braces > 0 && matches!(character, '{' | ','));
    }
    ensure!(open_braces == 0, invalid("a `{` is not closed"));
    Ok(Regex::new(&(regex + r"\z"))
        .map_err(|_| invalid("a range runs backwards, or braces are nested too deep"))?)
}

/// Parses the text after a `[`. Returns the class as a regular expression, and the text after its `]`.
fn character_class(text: &str) -> Option<(String, &str)> {
    let (negation, text) = text.strip_prefix(['!', '^']).map_or(("", text), |text| ("^", text));
    let (end, _) = text.char_indices().skip(1).find(|(_, character)| *character == ']')?;
    let member = |(at, character)| match character {
        '-' if at > 0 && at + 1 < end => "-".into(),
        other => literal(other),
    };
    let members: String = text[..end].char_indices().map(member).collect();
    Some((format!("[[{negation}{members}]&&[^/]]"), &text[end + 1..]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 512, rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_glob_matches_as_globset_has_it_also_with_a_longer_character(
            glob in r"(\*\*/)?((a|b|\?|\*a|\[a-b\]|\{a,b\*\}){1,2}/(\*\*/)?){0,2}(a|\*|\?\?|\*\*)",
            paths in prop::collection::vec("([ab]{1,2}/){0,3}[ab]{1,2}", 8),
        ) {
            let theirs = globset::GlobBuilder::new(&glob).literal_separator(true).build().unwrap().compile_matcher();
            let ours = compile(&glob.replace('b', "é")).unwrap();
            for path in paths {
                prop_assert_eq!(ours.is_match(&path.replace('b', "é")).unwrap(), theirs.is_match(&path), "{}", path);
            }
        }

        #[test]
        fn any_glob_compiles_or_is_refused(glob in r"[aé*?\[\]{},!/\\(|$-]{0,10}") {
            prop_assert!(compile(&glob).err().is_none_or(|error| error.is::<berm_protocol::files::Refused>()));
        }
    }
}
