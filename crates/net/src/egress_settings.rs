//! The flags and variables of the address guard. Workers and the API take the same ones.

use std::net::IpAddr;

use clap::Args;
use ipnet::IpNet;
use url::Url;

use crate::address_guard::AddressGuard;

#[derive(Debug, Clone, Args)]
pub struct EgressSettings {
    /// Private address ranges that sandboxes, Git clones, builds and pulls may reach, such as
    /// `10.0.0.0/8,127.0.0.1`
    #[arg(long, env = "BERM_EGRESS_ALLOW_PRIVATE", default_value = "", value_parser = parse_ranges, hide_default_value = true)]
    egress_allow_private: IpRanges,

    /// An HTTP proxy for the outbound traffic of sandboxes, Git clones, builds and pulls, such as
    /// `http://user:password@proxy:3128`. Ranges in --egress-allow-private are reached directly
    #[arg(long, env = "BERM_EGRESS_PROXY", value_parser = parse_proxy, hide_env_values = true)]
    egress_proxy: Option<Url>,
}

impl EgressSettings {
    pub fn address_guard(&self) -> AddressGuard {
        AddressGuard {
            allowed_private: self.egress_allow_private.0.clone(),
            proxy: self.egress_proxy.clone(),
        }
    }
}

#[derive(Debug, Clone)]
struct IpRanges(Vec<IpNet>);

fn parse_ranges(list: &str) -> Result<IpRanges, String> {
    let items = list.split([',', ' ']).filter(|text| !text.is_empty());
    let ranges = items.map(parse_range).collect::<Result<_, _>>()?;
    Ok(IpRanges(ranges))
}

/// A bare address is a range of one.
fn parse_range(text: &str) -> Result<IpNet, String> {
    let single_address = text.parse::<IpAddr>().map(IpNet::from);
    text.parse().or(single_address).map_err(|_| format!("`{text}` is no address or range"))
}

fn parse_proxy(text: &str) -> Result<Url, &'static str> {
    let with_scheme = if text.contains("://") { text.into() } else { format!("http://{}", text.trim()) };
    Url::parse(&with_scheme)
        .ok()
        .filter(|url| url.scheme() == "http")
        .ok_or("expected http://host:port, with user:password@ if need be")
}
