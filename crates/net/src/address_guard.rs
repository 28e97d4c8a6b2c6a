//! Protection against server-side request forgery (SSRF). Decides how a worker may reach a host on behalf
//! of a sandbox, so that the sandbox's owner cannot reach the worker's own network.

use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::sync::LazyLock;

use ipnet::IpNet;
use url::Url;

/// The IANA special-purpose ranges that are not globally reachable, multicast, the IPv6 tunnels
/// that can wrap any of them, and the address of Azure's host.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let ranges = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
        192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
        ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";
    ranges.split_whitespace().filter_map(|range| range.parse().ok()).collect()
});

#[derive(Debug, Clone, Default)]
pub struct AddressGuard {
    /// The private ranges that sandboxes may reach. They are reached directly, never through the proxy.
    pub allowed_private: Vec<IpNet>,
    /// An HTTP proxy for all addresses outside `allowed_private`.
    pub proxy: Option<Url>,
}

#[derive(Debug, PartialEq)]
pub enum Route {
    /// The addresses that passed the check. Connect to these, and do not resolve the name again.
    Direct(Vec<IpAddr>),
    Proxy(Url),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoRoute {
    #[error("its name does not resolve")]
    Unknown,
    #[error("its address is not public, and not in BERM_EGRESS_ALLOW_PRIVATE")]
    Private,
}

fn in_ranges(ranges: &[IpNet], address: IpAddr) -> bool {
    let address = match address.to_canonical() {
        // A NAT64 address leads to the IPv4 address in its last four bytes.
        IpAddr::V6(ipv6) if ipv6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from(ipv6.to_bits() as u32).into()
        }
        other => other,
    };
    ranges.iter().any(|range| range.contains(&address))
}

/// The addresses of a name or an IP address. Blocks while it resolves a name.
pub fn resolve(host: &str) -> Vec<IpAddr> {
    let found = (host.trim_matches(['[', ']']), 0).to_socket_addrs().into_iter().flatten();
    found.map(|address| address.ip()).collect()
}

impl AddressGuard {
    /// Takes a name or an IP address. Blocks while it resolves a name.
    pub fn route(&self, host: &str) -> Result<Route, NoRoute> {
        self.choose(resolve(host))
    }

    /// Chooses the route to a host that resolved to the addresses `found`. A proxy resolves the name again,
    /// and is trusted with the names that only the proxy can resolve.
    pub fn choose(&self, found: Vec<IpAddr>) -> Result<Route, NoRoute> {
        let is_direct = |address: &IpAddr| {
            self.allows(*address) && (self.proxy.is_none() || in_ranges(&self.allowed_private, *address))
        };
        let mut direct: Vec<_> = found.iter().copied().filter(is_direct).collect();
        direct.sort_by_key(IpAddr::is_ipv6);
        if !direct.is_empty() {
            return Ok(Route::Direct(direct));
        }
        match &self.proxy {
            Some(proxy) if found.iter().all(|address| self.allows(*address)) => {
                Ok(Route::Proxy(proxy.clone()))
            }
            _ if found.is_empty() => Err(NoRoute::Unknown),
            _ => Err(NoRoute::Private),
        }
    }

    fn allows(&self, address: IpAddr) -> bool {
        !in_ranges(&NOT_PUBLIC, address) || in_ranges(&self.allowed_private, address)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_public_and_listed_addresses_pass() {
        let guard = AddressGuard { proxy: None, allowed_private: vec!["10.1.0.0/16".parse().unwrap()] };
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
    fn a_private_address_is_neither_dialled_nor_left_to_the_proxy() {
        let proxy: Url = "http://proxy.example".parse().unwrap();
        let direct = AddressGuard { allowed_private: vec!["10.1.0.0/16".parse().unwrap()], proxy: None };
        let proxied = AddressGuard { proxy: Some(proxy.clone()), ..direct.clone() };
        let [public, listed, private] =
            ["1.1.1.1", "10.1.0.1", "10.2.0.1"].map(|address| address.parse().unwrap());
        for (found, without, with) in [
            (vec![], Err(NoRoute::Unknown), Ok(Route::Proxy(proxy.clone()))),
            (vec![public], Ok(Route::Direct(vec![public])), Ok(Route::Proxy(proxy))),
            (vec![private, public], Ok(Route::Direct(vec![public])), Err(NoRoute::Private)),
            (vec![private, listed], Ok(Route::Direct(vec![listed])), Ok(Route::Direct(vec![listed]))),
            (vec![private], Err(NoRoute::Private), Err(NoRoute::Private)),
        ] {
            assert_eq!((direct.choose(found.clone()), proxied.choose(found)), (without, with));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_the_standard_library_calls_local_is_refused_in_both_spellings(first in prop::sample::select(&[10u8, 127, 169, 172, 192][..]), rest: [u8; 3]) {
            let ipv4 = Ipv4Addr::new(first, rest[0], rest[1], rest[2]);
            let allowed = AddressGuard::default().allows(ipv4.into());
            prop_assert!(!(allowed && (ipv4.is_private() || ipv4.is_loopback() || ipv4.is_link_local())));
            prop_assert_eq!(AddressGuard::default().allows(ipv4.to_ipv6_mapped().into()), allowed);
        }
    }
}
