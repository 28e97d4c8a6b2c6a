//! A worker's flags and variables.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use berm_net::egress_settings::EgressSettings;
use clap::{ArgAction, Args, value_parser};

use crate::disk::cache::Cache;

#[derive(Debug, Clone, Args)]
#[group(id = "worker")]
pub struct Settings {
    /// The driver that runs sandboxes. `auto` chooses the best MicroVM driver that boots on this host, and
    /// never chooses `container`
    #[arg(long, env = "BERM_DRIVER", value_enum, default_value_t = DriverName::Auto)]
    pub driver: DriverName,

    /// The cloud-hypervisor binary, v52 or later [default: from PATH]
    #[arg(long, env = "BERM_CLOUD_HYPERVISOR")]
    pub cloud_hypervisor: Option<PathBuf>,

    #[command(flatten)]
    pub cache: Cache,

    /// The maximum total memory of the sandboxes on a worker. A guest takes host memory only as the guest
    /// uses it [default: twice the host's memory]
    #[arg(long, env = "BERM_CAPACITY_MIB", value_parser = value_parser!(i32).range(128..))]
    pub capacity_mib: Option<i32>,

    /// A worker that sends no heartbeat for this long loses its sandboxes. A shorter lease recovers from a
    /// failed worker sooner, but also suspends guests sooner during a database outage
    #[arg(long, env = "BERM_LEASE_SECONDS", default_value_t = 15, value_parser = value_parser!(u64).range(1..=3600))]
    pub lease_seconds: u64,

    /// The time between automatic checkpoints of a sandbox whose files have changed. The default leaves 15 s
    /// to store the checkpoint, so that a write is saved within a minute
    #[arg(long, env = "BERM_CHECKPOINT_SECONDS", default_value_t = 45, value_parser = value_parser!(u64).range(1..=86_400))]
    pub checkpoint_seconds: u64,

    /// How long a guest may take to boot
    #[arg(long, env = "BERM_BOOT_SECONDS", default_value_t = 90, value_parser = value_parser!(u64).range(1..=3600))]
    pub boot_seconds: u64,

    /// How long running commands may continue after their worker is asked to shut down. A Run in a MicroVM then
    /// moves to another worker, and other commands are interrupted [default: 600, or 10 in `berm dev`]
    #[arg(long, env = "BERM_DRAIN_SECONDS", value_parser = value_parser!(u64).range(..=86_400))]
    pub drain_seconds: Option<u64>,

    /// The maximum disk space for cached checkpoints. The same limit applies separately to cached images. A
    /// smaller cache means more downloads from the store
    #[arg(long, env = "BERM_CACHE_MIB", default_value_t = 20_480, value_parser = value_parser!(u64).range(..=1 << 40))]
    pub cache_mib: u64,

    /// A worker with less free disk space than this accepts no new sandbox, so that its current sandboxes can
    /// still be saved
    #[arg(long, env = "BERM_DISK_RESERVE_MIB", default_value_t = 1024, value_parser = value_parser!(u64).range(..=1 << 40))]
    pub disk_reserve_mib: u64,

    /// The address and port on which the worker listens for calls from the API. Port 0 picks a free port
    #[arg(long, env = "BERM_WORKER_LISTEN", default_value = "127.0.0.1:0")]
    pub worker_listen: SocketAddr,

    /// The host and port at which the API reaches this worker [default: the address that the worker listens
    /// on]
    #[arg(long, env = "BERM_ADVERTISE_ADDR")]
    pub advertise_addr: Option<String>,

    #[command(flatten)]
    pub egress: EgressSettings,

    /// How long an App's server may take to become ready
    #[arg(long, env = "BERM_SERVER_SECONDS", default_value_t = 60, value_parser = value_parser!(u64).range(1..=3600))]
    pub server_seconds: u64,

    /// The maximum size of a cloned repository. Applies separately to the history and to the files
    #[arg(long, env = "BERM_CLONE_LIMIT_MIB", default_value_t = 1024, value_parser = value_parser!(u64).range(1..=1 << 20))]
    pub clone_limit_mib: u64,

    /// Whether MicroVMs start from a boot snapshot. With `false`, every MicroVM boots from scratch, which is
    /// much slower
    #[arg(long, env = "BERM_WARM_START", default_value_t = true, action = ArgAction::Set)]
    pub warm_start: bool,

    /// How many spare MicroVMs a worker keeps ready for Apps, and how many for Environments, with the default
    /// image and size. Each spare speeds up one start, and uses the memory of an idle guest
    #[arg(long, env = "BERM_SPARE_GUESTS", default_value_t = 1, value_parser = value_parser!(u8).range(..=64))]
    pub spare_guests: u8,

    /// The most further spare MicroVMs that a worker keeps, for the images and sizes that were started in the
    /// last ten minutes
    #[arg(long, env = "BERM_DEMAND_SPARE_GUESTS", default_value_t = 8, value_parser = value_parser!(u8).range(..=64))]
    pub demand_spare_guests: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum, strum::IntoStaticStr, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum DriverName {
    Auto,
    CloudHypervisor,
    Qemu,
    Container,
}

impl Settings {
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
