//! The name of an image in a registry, in the form that `docker pull` takes.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};

/// The registry of a reference that names none.
const DEFAULT_REGISTRY: &str = "docker.io";

#[derive(Debug, Clone, PartialEq)]
pub struct Reference {
    /// A host, with or without a port.
    pub registry: String,
    pub(crate) repository: String,
    /// A tag, or a digest.
    pub(crate) version: String,
}

impl Reference {
    /// Whether `host`, as a user has typed it, names this reference's registry.
    pub fn is_at(&self, host: &str) -> bool {
        normalize_registry(
            host.trim().rsplit("://").next().unwrap_or_default().split('/').next().unwrap_or_default(),
        ) == self.registry
    }

    pub(crate) fn api_host(&self) -> String {
        if self.registry == DEFAULT_REGISTRY {
            format!("registry-1.{DEFAULT_REGISTRY}")
        } else {
            self.registry.clone()
        }
    }

    pub(crate) fn is_on_loopback(&self) -> bool {
        let host = self.registry.rsplit_once(':').map_or(&*self.registry, |(host, _)| host);
        host == "localhost"
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }
}

/// The default registry has several names.
fn normalize_registry(host: &str) -> String {
    let host = host.to_lowercase();
    match host.strip_suffix(DEFAULT_REGISTRY) {
        Some("index." | "registry-1.") => DEFAULT_REGISTRY.into(),
        _ => host,
    }
}

/// Whether `text` is `sha256:` and 64 hex digits.
pub(crate) fn is_digest(text: &str) -> bool {
    text.strip_prefix("sha256:")
        .is_some_and(|digits| digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let (tagged, digest) =
            text.split_once('@').map_or((text, None), |(tagged, digest)| (tagged, Some(digest)));
        let (registry, path) = match tagged.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => {
                (normalize_registry(host), path)
            }
            _ => (DEFAULT_REGISTRY.into(), tagged),
        };
        let (repository, tag) = path.split_once(':').unwrap_or((path, "latest"));

        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let is_valid = registry.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
            && repository.split('/').all(is_word)
            && is_word(tag)
            && digest.is_none_or(is_digest);
        // What precedes an `@` may be a password that was put there by mistake.
        let quoted = if digest.is_some_and(|digest| !digest.starts_with("sha256")) {
            "it".into()
        } else {
            format!("`{text:.200}`")
        };
        ensure!(is_valid && text.len() <= 512, "{quoted} is no image reference, such as `python:3.13-slim`");
        ensure!(
            !repository.contains(char::is_uppercase),
            "{quoted} is no image reference: the name must be in lower case"
        );

        let is_official = registry == DEFAULT_REGISTRY && !repository.contains('/');
        let repository = if is_official { format!("library/{repository}") } else { repository.into() };
        Ok(Self { registry, repository, version: digest.unwrap_or(tag).into() })
    }
}

impl Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if is_digest(&self.version) { '@' } else { ':' };
        write!(formatter, "{}/{}{separator}{}", self.registry, self.repository, self.version)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn short_forms_are_completed_as_docker_does() {
        let digest = format!("sha256:{}", "a".repeat(64));
        let cases = [
            ("python".into(), format!("{DEFAULT_REGISTRY}/library/python:latest")),
            (format!("index.{DEFAULT_REGISTRY}/team/app:1.0"), format!("{DEFAULT_REGISTRY}/team/app:1.0")),
            (format!(" localhost:5000/a/b:V1@{digest}\n"), format!("localhost:5000/a/b@{digest}")),
        ];
        for (text, expected) in cases {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), expected);
        }
        for text in ["", "App", "a/../b", "a:b?c", "https://example.com/a", "me:secret@example.com/a"] {
            assert!(!text.parse::<Reference>().unwrap_err().to_string().contains("secret"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_reference_survives_being_printed(text in "[ab./:@é]{0,10}") {
            if let Ok(reference) = text.parse::<Reference>() {
                prop_assert_eq!(reference.to_string().parse::<Reference>().unwrap(), reference);
            }
        }
    }
}
