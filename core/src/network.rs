//! Which names and addresses may be reached.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NetworkPolicy {
    pub mode: PolicyMode,
    /// Allowed under `block-all`, and denied under `allow-all`. `*.example.com` is every subdomain.
    #[serde(default)]
    #[schema(max_items = 500, required = true)]
    pub domain_exceptions: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum PolicyMode {
    #[default]
    AllowAll,
    BlockAll,
}

impl NetworkPolicy {
    pub fn normalized(&self) -> Self {
        Self { mode: self.mode, domain_exceptions: normal_domains(&self.domain_exceptions) }
    }
}

/// In lowercase ASCII and without a final dot; `None` if it is no domain or wildcard.
pub fn normal_domain(text: &str) -> Option<String> {
    let text = text.trim();
    let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
    let url::Host::Domain(name) = url::Host::parse(name).ok().filter(|_| !name.contains('%'))? else {
        return None;
    };
    let name = name.strip_suffix('.').unwrap_or(&name);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    (name.len() <= 253 && name.split('.').all(is_label)).then(|| format!("{wildcard}{name}"))
}

/// Each once, in the order given. Those that are no domain are left out.
pub fn normal_domains(domains: &[String]) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    domains
        .iter()
        .filter_map(|domain| normal_domain(domain))
        .filter(|domain| seen.insert(domain.clone()))
        .collect()
}

/// The IANA special-purpose ranges that are not globally reachable, multicast, the IPv6 tunnels
/// that can wrap any of them, and the address of Azure's host.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let ranges = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
        192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
        ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";
    ranges.split_whitespace().filter_map(|range| range.parse().ok()).collect()
});

/// Judges the addresses that names resolve to, so that a sandbox's owner cannot reach the host's
/// own network.
#[derive(Debug, Clone, Default)]
pub struct AddressGuard {
    pub allowed_private: Vec<IpNet>,
}

impl AddressGuard {
    pub fn allows(&self, address: IpAddr) -> bool {
        let address = match address.to_canonical() {
            // NAT64 leads to the IPv4 address in its last bytes.
            IpAddr::V6(six) if six.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
                Ipv4Addr::from(six.to_bits() as u32).into()
            }
            other => other,
        };
        let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
        !within(&NOT_PUBLIC) || within(&self.allowed_private)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_public_and_listed_addresses_pass() {
        let guard = AddressGuard { allowed_private: vec!["10.1.0.0/16".parse().unwrap()] };
        let refused = "0.0.0.0 127.0.0.1 10.0.0.1 172.31.0.1 192.168.1.1 169.254.169.254 100.100.100.200 255.255.255.255 \
            :: ::1 ::ffff:127.0.0.1 64:ff9b::a00:1 2002:7f00:1:: fe80::1 fd00:ec2::254 ff02::1";
        refused
            .split_whitespace()
            .for_each(|address| assert!(!guard.allows(address.parse().unwrap()), "{address}"));
        let allowed = "1.1.1.1 172.32.0.1 10.1.2.3 ::ffff:10.1.2.3 2606:4700::1111 64:ff9b::101:101";
        allowed.split(' ').for_each(|address| assert!(guard.allows(address.parse().unwrap()), "{address}"));
        assert_eq!(NOT_PUBLIC.len(), 22);
    }

    #[test]
    fn a_domain_is_normalized_and_all_else_refused() {
        let given = [" Example.COM. ", "example.com", "*.Bücher.example"].map(String::from);
        assert_eq!(normal_domains(&given), ["example.com", "*.xn--bcher-kva.example"]);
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
            assert_eq!(normal_domain(other), None, "{other}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_the_standard_library_calls_local_is_refused_in_both_spellings(first in prop::sample::select(&[10u8, 127, 169, 172, 192][..]), rest: [u8; 3]) {
            let four = Ipv4Addr::new(first, rest[0], rest[1], rest[2]);
            let allowed = AddressGuard::default().allows(four.into());
            prop_assert!(!(allowed && (four.is_private() || four.is_loopback() || four.is_link_local())));
            prop_assert_eq!(AddressGuard::default().allows(four.to_ipv6_mapped().into()), allowed);
        }

        #[test]
        fn normalizing_twice_changes_nothing(text in r"(\*\.)?[aA1é._ -]{0,10}") {
            prop_assert!(normal_domain(&text).is_none_or(|once| normal_domain(&once) == Some(once)));
        }
    }
}
