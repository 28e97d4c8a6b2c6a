//! Translates the parts of Perl's regex syntax that the Rust regex engines read differently.

/// Rewrites `\h`, `\H`, `\Q…\E`, and a hyphen that follows a shorthand class inside brackets.
pub fn translate(pattern: &str) -> String {
    let mut rest = pattern.chars();
    let mut translated = String::new();
    let mut in_class = false;
    while let Some(character) = rest.next() {
        if character != '\\' {
            in_class = character == '[' || (in_class && character != ']');
            translated.push(character);
            continue;
        }
        match rest.next() {
            Some('h') => translated += r"[\t\p{Zs}]",
            Some('H') => translated += r"[^\t\p{Zs}]",
            Some('Q') => {
                let (quoted, after) = rest.as_str().split_once(r"\E").unwrap_or((rest.as_str(), ""));
                translated += &fancy_regex::escape(quoted);
                rest = after.chars();
            }
            escaped => {
                translated.push('\\');
                translated.extend(escaped);
                // A range cannot begin with a shorthand class, so the hyphen in `[\w-.]` is a literal.
                if in_class
                    && escaped.is_some_and(|class| "dswDSW".contains(class))
                    && rest.as_str().starts_with('-')
                {
                    translated.push('\\');
                }
            }
        }
    }
    translated
}
