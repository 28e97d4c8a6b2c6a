//! Validates request fields. Each error names its field. Lengths count characters, not bytes.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::ops::RangeInclusive;

use anyhow::Result;
use axum::http::{HeaderName, HeaderValue};
use berm_net::domains::normalize_domain;
use berm_types::envelopes::OptionalName;
use berm_types::environments::Labels;
use berm_types::failure::Failure;
use url::Url;

/// The most labels of an Environment.
pub const LABEL_LIMIT: usize = 32;

pub type Checked = Result<(), Failure>;

/// The validation that a body or query gets after it is parsed.
pub trait Check {
    /// Whether strings may contain NUL. Postgres and Linux reject it in text, so only raw content, such as a
    /// file's, may.
    const ALLOWS_NUL: bool = false;

    fn check(&self) -> Checked {
        Ok(())
    }
}

/// Fails with the message "`field` rule." unless `holds`.
pub fn require(holds: bool, field: &str, rule: impl Display) -> Checked {
    if holds { Ok(()) } else { Err(Failure::invalid(format!("`{field}` {rule}."))) }
}

pub fn length(field: &str, text: &str, range: RangeInclusive<usize>) -> Checked {
    let count = text.chars().count();
    require(
        range.contains(&count),
        field,
        format!("must have {} to {} characters, not {count}", range.start(), range.end()),
    )
}

pub fn within<T: PartialOrd + Display>(field: &str, value: Option<T>, range: RangeInclusive<T>) -> Checked {
    let holds = value.is_none_or(|value| range.contains(&value));
    require(holds, field, format!("must be from {} to {}", range.start(), range.end()))
}

pub fn line_or_blank(field: &str, text: &str, max_length: usize) -> Checked {
    length(field, text, 1..=max_length)?;
    require(!text.contains(['\n', '\r']), field, "must be a single line")
}

pub fn line(field: &str, text: &str, max_length: usize) -> Checked {
    line_or_blank(field, text, max_length)?;
    require(!text.trim().is_empty(), field, "must not be blank")
}

pub fn domains(field: &str, domains: &[String]) -> Checked {
    require(domains.len() <= 500, field, "must have at most 500 entries")?;
    domains.iter().enumerate().try_for_each(|(index, domain)| {
        let rule =
            "must be a domain or a wildcard such as `*.example.com`, with no scheme, port, path or address";
        require(
            domain.chars().count() <= 255 && normalize_domain(domain).is_some(),
            &format!("{field}[{index}]"),
            rule,
        )
    })
}

pub fn url(field: &str, text: &str, schemes: &[&str]) -> Checked {
    length(field, text, 1..=2000)?;
    let url = Url::parse(text).ok().filter(|url| schemes.contains(&url.scheme()));
    require(url.is_some(), field, format!("must be an {} URL", schemes.join(" or ")))?;
    require(
        url.is_some_and(|url| url.username().is_empty() && url.password().is_none()),
        field,
        "must not hold a user or password",
    )
}

/// Whether `name` is a valid name for an environment variable.
pub fn is_variable(name: &str) -> bool {
    name.len() <= 128
        && name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn name(text: &str) -> Checked {
    length("name", text, 1..=100)?;
    require(!text.trim().is_empty(), "name", "must not be blank")
}

/// The name or id of a user in the sandbox. Only the guest knows whether the user exists.
pub fn user(text: &str) -> Checked {
    line("user", text, 256)?;
    require(!text.contains(':'), "user", "must be one user's name or id, without a group")
}

pub fn labels(labels: &Labels) -> Checked {
    require(labels.len() <= LABEL_LIMIT, "labels", format!("must have at most {LABEL_LIMIT} entries"))?;
    labels.iter().try_for_each(|(key, value)| {
        let field = format!("labels.{key}");
        let well_formed = key.len() <= 64
            && key.starts_with(|c: char| c.is_ascii_alphanumeric())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || "._/-".contains(c));
        require(
            well_formed,
            &field,
            "must be 1 to 64 of `A-Z a-z 0-9 . _ / -`, and begin with a letter or digit",
        )?;
        require(!matches!(&**key, "constructor" | "prototype"), &field, "is a reserved key")?;
        length(&field, value, 0..=256)
    })
}

/// Validates environment variables. The limits keep a process's arguments and environment within what Linux
/// accepts.
pub fn variables(field: &str, env: &BTreeMap<String, String>) -> Checked {
    require(env.len() <= 128, field, "must have at most 128 variables")?;
    require(total_bytes(env) <= 128 << 10, field, "must take at most 128 KiB")?;
    env.iter().try_for_each(|(name, value)| {
        let field = format!("{field}.{name}");
        require(
            is_variable(name),
            &field,
            "must be named with 1 to 128 of `A-Z a-z 0-9 _`, and not begin with a digit",
        )?;
        length(&field, value, 0..=32_000)
    })
}

/// Validates header names and values. Only the proxy may set the headers that route or frame a request.
pub fn headers(field: &str, headers: &BTreeMap<String, String>) -> Checked {
    let reserved = [
        "host",
        "connection",
        "content-length",
        "transfer-encoding",
        "upgrade",
        "te",
        "trailer",
        "keep-alive",
    ];
    let mut seen = HashSet::new();
    for (name, value) in headers {
        let field = format!("{field}.{name}");
        let is_allowed = match HeaderName::try_from(name) {
            Ok(name) if !reserved.contains(&name.as_str()) => seen.insert(name),
            _ => false,
        };
        require(is_allowed, &field, "is no header's name, is given twice, or is one that cannot be set")?;
        require(
            HeaderValue::try_from(value).is_ok(),
            &field,
            "must not hold a line break or a control character",
        )?;
    }
    Ok(())
}

/// The bytes in all names and values together.
pub fn total_bytes(values: &BTreeMap<String, String>) -> usize {
    values.iter().map(|(name, value)| name.len() + value.len()).sum()
}

impl Check for OptionalName {
    fn check(&self) -> Checked {
        self.name.as_deref().map_or(Ok(()), name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_name_is_measured_in_characters(text in "[aé😀]{95,105}") {
            prop_assert_eq!(name(&text).is_ok(), text.chars().count() <= 100);
        }

        #[test]
        fn label_keys_of_the_documented_form_pass(key in "[a-zA-Z0-9][a-zA-Z0-9._/-]{0,63}", value in "\\PC{0,256}") {
            prop_assert_eq!(labels(&Labels::from([(key, value)])), Ok(()));
        }

        #[test]
        fn other_label_keys_are_refused_by_name(key in "|[._/-]a|a[ é=:]b|a{65}|constructor|prototype") {
            let refusal = labels(&Labels::from([(key.clone(), String::new())])).unwrap_err();
            let field = format!("`labels.{key}`");
            prop_assert!(refusal.message.starts_with(&field));
        }

        #[test]
        fn an_accepted_variable_cannot_pose_as_another(name in "[A-Z_0-9= ]{0,4}") {
            let accepted = variables("env", &BTreeMap::from([(name.clone(), String::new())])).is_ok();
            prop_assert!(!accepted || !(name.is_empty() || name.contains(['=', ' '])));
        }
    }
}
