//! Domain names in their normal form.

/// The domain in lowercase ASCII, without a final dot. `None` unless `text` is a domain or a `*.` wildcard.
pub fn normalize_domain(text: &str) -> Option<String> {
    let text = text.trim();
    let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
    // The URL parser would decode percent escapes.
    if name.contains('%') {
        return None;
    }
    let url::Host::Domain(name) = url::Host::parse(name).ok()? else { return None };
    let name = name.strip_suffix('.').unwrap_or(&name);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    (name.len() <= 253 && name.split('.').all(is_label)).then(|| format!("{wildcard}{name}"))
}

/// Normalizes a list and keeps its order. Duplicates and invalid domains are left out.
pub fn normalize_domains(domains: &[String]) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    domains
        .iter()
        .filter_map(|domain| normalize_domain(domain))
        .filter(|domain| seen.insert(domain.clone()))
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_domain_is_normalized_and_all_else_refused() {
        let given = [" Example.COM. ", "example.com", "*.Bücher.example"].map(String::from);
        assert_eq!(normalize_domains(&given), ["example.com", "*.xn--bcher-kva.example"]);
        for other in [
            "",
            "*",
            "a.*.com",
            "*example.com",
            "https://a.com",
            "a.com/x",
            "a.com:80",
            "1.2.3.4",
            "0x7f.1",
            "[::1]",
            "a..com",
        ] {
            assert_eq!(normalize_domain(other), None, "{other}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn normalizing_twice_changes_nothing(text in r"(\*\.)?[aA1é._ -]{0,10}") {
            prop_assert!(normalize_domain(&text).is_none_or(|once| normalize_domain(&once) == Some(once)));
        }
    }
}
