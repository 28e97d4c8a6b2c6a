//! The address ranges that an Environment may and may not reach. Only E2B's network rules set them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// An allowed range wins over a denied range. This is stored as JSON, so a new field needs a default.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AddressRules {
    pub allowed: Vec<IpNet>,
    pub denied: Vec<IpNet>,
}

impl AddressRules {
    pub fn allows_explicitly(&self, address: IpAddr) -> bool {
        is_in(&self.allowed, address)
    }

    pub fn denies(&self, address: IpAddr) -> bool {
        is_in(&self.denied, address) && !is_in(&self.allowed, address)
    }

    /// Whether a host that resolved to `addresses` may be reached. A host that only a proxy can resolve has no
    /// addresses here, and could have a denied one.
    pub fn admit(&self, addresses: &[IpAddr]) -> bool {
        self.denied.is_empty()
            || !(addresses.is_empty() || addresses.iter().any(|address| self.denies(*address)))
    }
}

fn is_in(ranges: &[IpNet], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&address.to_canonical()))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn one_denied_address_refuses_a_host_unless_it_is_also_allowed(address: Ipv4Addr, other: IpAddr, prefix in 0..=32u8) {
            let denying = AddressRules { allowed: Vec::new(), denied: vec![IpNet::new(address.into(), prefix)?] };
            prop_assert!(!denying.admit(&[other, address.into()]));
            prop_assert!(!denying.admit(&[address.to_ipv6_mapped().into()]));
            prop_assert!(!denying.admit(&[]));

            let excepting = AddressRules { allowed: vec![IpAddr::from(address).into()], ..denying };
            prop_assert!(excepting.admit(&[address.into()]));
            prop_assert!(AddressRules::default().admit(&[]));
        }
    }
}
