//! Respells the parts of a Perl expression that the regex engines read another way.

pub fn respell(pattern: &str) -> String {
    let (mut rest, mut spelled, mut in_class) = (pattern.chars(), String::new(), false);
    while let Some(character) = rest.next() {
        if character != '\\' {
            in_class = character == '[' || (in_class && character != ']');
            spelled.push(character);
            continue;
        }
        match rest.next() {
            Some('h') => spelled += r"[\t\p{Zs}]",
            Some('H') => spelled += r"[^\t\p{Zs}]",
            Some('Q') => {
                let (quoted, after) = rest.as_str().split_once(r"\E").unwrap_or((rest.as_str(), ""));
                spelled += &fancy_regex::escape(quoted);
                rest = after.chars();
            }
            escaped => {
                spelled.extend(['\\'].into_iter().chain(escaped));
                // No range begins with a class, so the hyphen in `[\w-.]` is itself.
                if in_class
                    && escaped.is_some_and(|class| "dswDSW".contains(class))
                    && rest.as_str().starts_with('-')
                {
                    spelled.push('\\');
                }
            }
        }
    }
    spelled
}
