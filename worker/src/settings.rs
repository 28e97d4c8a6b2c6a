//! A worker's flags and variables.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use berm_net::address_guard::AddressGuard;
use clap::{ArgAction, Args, value_parser};
use ipnet::IpNet;
use url::Url;

use crate::disk::cache::Cache;

#[derive(Debug, Clone, Args)]
#[group(id = "worker")]
pub struct Settings {
    /// What runs sandboxes. `auto` takes the best MicroVM that boots here, never the container
    #[arg(long, env = "BERM_DRIVER", value_enum, default_value_t = DriverName::Auto)]
    pub driver: DriverName,

    /// The cloud-hypervisor binary, v52 or later [default: from PATH]
    #[arg(long, env = "BERM_CLOUD_HYPERVISOR")]
    pub cloud_hypervisor: Option<PathBuf>,

    #[command(flatten)]
    pub cache: Cache,

    /// Total memory of the sandboxes that a worker holds at once. Guests take memory only as they
    /// use it [default: twice the host's]
    #[arg(long, env = "BERM_CAPACITY_MIB", value_parser = value_parser!(i32).range(128..))]
    pub capacity_mib: Option<i32>,

    /// A worker silent for this long loses its sandboxes. Shorter recovers sooner, and suspends
    /// guests after shorter database outages
    #[arg(long, env = "BERM_LEASE_SECONDS", default_value_t = 15, value_parser = value_parser!(u64).range(1..=3600))]
    pub lease_seconds: u64,

    /// Time between automatic checkpoints of a sandbox that has written. The default leaves 15 s
    /// to store one within a minute of the write
    #[arg(long, env = "BERM_CHECKPOINT_SECONDS", default_value_t = 45, value_parser = value_parser!(u64).range(1..=86_400))]
    pub checkpoint_seconds: u64,

    /// How long a guest may take to boot
    #[arg(long, env = "BERM_BOOT_SECONDS", default_value_t = 90, value_parser = value_parser!(u64).range(1..=3600))]
    pub boot_seconds: u64,

    /// How long a worker that is asked to end lets running commands finish before it interrupts them
    /// [default: 600, and 10 in `berm dev`]
    #[arg(long, env = "BERM_DRAIN_SECONDS", value_parser = value_parser!(u64).range(..=86_400))]
    pub drain_seconds: Option<u64>,

    /// The most disk that cached checkpoints take, and the most that cached images do. Less means
    /// more fetching from the store
    #[arg(long, env = "BERM_CACHE_MIB", default_value_t = 20_480, value_parser = value_parser!(u64).range(..=1 << 40))]
    pub cache_mib: u64,

    /// With less free disk than this, a worker takes no sandbox, so that those it has can still be saved
    #[arg(long, env = "BERM_DISK_RESERVE_MIB", default_value_t = 1024, value_parser = value_parser!(u64).range(..=1 << 40))]
    pub disk_reserve_mib: u64,

    /// Where the worker takes the API's calls. Port 0 is any that is free
    #[arg(long, env = "BERM_WORKER_LISTEN", default_value = "127.0.0.1:0")]
    pub worker_listen: SocketAddr,

    /// The host and port at which the API reaches this worker [default: where it listens]
    #[arg(long, env = "BERM_ADVERTISE_ADDR")]
    pub advertise_addr: Option<String>,

    /// Private address ranges that sandboxes and clones may reach, such as `10.0.0.0/8,127.0.0.1`
    #[arg(long, env = "BERM_EGRESS_ALLOW_PRIVATE", default_value = "", value_parser = parse_ranges, hide_default_value = true)]
    pub egress_allow_private: IpRanges,

    /// An HTTP proxy for all their other traffic, such as `http://user:password@proxy:3128`
    #[arg(long, env = "BERM_EGRESS_PROXY", value_parser = parse_proxy, hide_env_values = true)]
    pub egress_proxy: Option<Url>,

    /// How long an App's server may take to become ready
    #[arg(long, env = "BERM_SERVER_SECONDS", default_value_t = 60, value_parser = value_parser!(u64).range(1..=3600))]
    pub server_seconds: u64,

    /// The most that a repository's history, or its files, may take
    #[arg(long, env = "BERM_CLONE_LIMIT_MIB", default_value_t = 1024, value_parser = value_parser!(u64).range(1..=1 << 20))]
    pub clone_limit_mib: u64,

    /// Whether MicroVMs start from a boot snapshot. `false` boots each one, which is much slower
    #[arg(long, env = "BERM_WARM_START", default_value_t = true, action = ArgAction::Set)]
    pub warm_start: bool,

    /// How many MicroVMs wait for a default App, and as many for a default Environment. Each makes one
    /// start faster, and takes the memory of an idle guest
    #[arg(long, env = "BERM_SPARE_GUESTS", default_value_t = 1, value_parser = value_parser!(u8).range(..=64))]
    pub spare_guests: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum, strum::IntoStaticStr, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum DriverName {
    Auto,
    CloudHypervisor,
    Qemu,
    Container,
}

#[derive(Debug, Clone)]
pub struct IpRanges(pub Vec<IpNet>);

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

impl Settings {
    pub fn address_guard(&self) -> AddressGuard {
        AddressGuard {
            allowed_private: self.egress_allow_private.0.clone(),
            proxy: self.egress_proxy.clone(),
        }
    }

    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_seconds)
    }

    pub fn boot(&self) -> Duration {
        Duration::from_secs(self.boot_seconds)
    }

    pub fn drain(&self) -> Duration {
        Duration::from_secs(self.drain_seconds.unwrap_or(600))
    }
}
