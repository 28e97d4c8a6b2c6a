//! The rules of a `.dockerignore` file. They differ from Git's: each pattern starts at the context's root, and
//! an exception also applies inside an excluded folder.

use std::path::Path;

use anyhow::{Context, Result};
use berm_protocol::builds::packing::{clean_path, wildcard};
use globset::GlobMatcher;

#[derive(Default)]
pub struct IgnoreRules(Vec<Rule>);

struct Rule {
    matcher: GlobMatcher,
    is_exception: bool,
}

impl IgnoreRules {
    pub fn parse(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.starts_with('#')) {
            let line = line.trim();
            let is_exception = line.starts_with('!');
            let pattern = clean_path(line.strip_prefix('!').unwrap_or(line).trim().as_ref());
            let pattern = pattern.to_string_lossy();
            let pattern = pattern.trim_start_matches('/');
            // In Docker `**.log` matches at any depth. In a glob, `**` must be a whole segment for that.
            let pattern = match pattern.strip_prefix("**") {
                Some(rest) if !rest.is_empty() && !rest.starts_with('/') => format!("**/*{rest}"),
                _ => pattern.into(),
            };
            if !pattern.is_empty() {
                rules.push(Rule {
                    matcher: wildcard(&pattern).with_context(|| format!("line {number}"))?,
                    is_exception,
                });
            }
        }
        Ok(Self(rules))
    }

    /// The last rule that matches the path, or a folder above it, decides. `path` is relative to the context.
    pub fn excludes(&self, path: &Path) -> bool {
        let folders = || path.ancestors().filter(|path| !path.as_os_str().is_empty());
        let last_match = self.0.iter().rfind(|rule| folders().any(|path| rule.matcher.is_match(path)));
        last_match.is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an excluded folder may still hold a path that is included.
    pub fn may_include_below(&self, folder: &Path) -> bool {
        self.0.iter().filter(|rule| rule.is_exception).any(|rule| {
            let pattern = rule.matcher.glob().glob();
            let is_literal = |name: &&str| !name.contains(['*', '?', '[', '\\']);
            let literal_start = pattern.split('/').take_while(is_literal);
            literal_start.zip(folder).all(|(wanted, name)| name == wanted)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn patterns_start_at_the_root_and_the_last_match_decides() {
        let text = "# note\r\n*.md\r\n!README.md\r\n /build/ \r\n**/*.tmp\r\n**.log\r\n! build/keep\r\n./a/../secret\r\n";
        let rules = IgnoreRules::parse(text).unwrap();
        for path in ["a.md", "build", "build/x/y", "x.tmp", "a/b/x.tmp", "a/x.log", "secret"] {
            assert!(rules.excludes(path.as_ref()), "{path}");
        }
        for path in ["README.md", "docs/a.md", "a/build", "build/keep/file", "# note"] {
            assert!(!rules.excludes(path.as_ref()), "{path}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_skipped_folder_holds_nothing_that_is_included(
            text in r"(!?(a|b|\*|\*\*)(/(a|b|\*|\*\*)){0,2}\n){0,4}", folder in "[ab](/[ab])?", below in "[ab](/[ab])?"
        ) {
            let rules = IgnoreRules::parse(&text).unwrap();
            let folder = Path::new(&folder);
            if rules.excludes(folder) && !rules.may_include_below(folder) {
                prop_assert!(rules.excludes(&folder.join(below)));
            }
        }
    }
}
