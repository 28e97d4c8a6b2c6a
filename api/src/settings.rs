//! The flags and environment variables of an API process.

use anyhow::Result;
use berm_net::domains::normalize_domain;
use berm_types::sandboxes::Isolation;
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, value_parser};
use url::Url;

#[derive(Debug, Clone, Args)]
#[group(id = "api")]
pub struct Settings {
    /// The URL at which clients reach the API. App URLs use the same scheme and port [default: the address
    /// that the API listens on]
    #[arg(long, env = "BERM_PUBLIC_URL")]
    pub public_url: Option<Url>,

    /// The domain for Apps. Production is served at `<slug>.<domain>`, and the preview at
    /// `<slug>.preview.<domain>`
    #[arg(long, env = "BERM_DOMAIN", default_value = "localhost", value_parser = parse_domain)]
    pub domain: String,

    /// The isolation of new sandboxes: `microvm` or `container` [default: `microvm`, unless all workers run
    /// containers]
    #[arg(long, env = "BERM_ISOLATION")]
    pub isolation: Option<Isolation>,

    /// How long a request waits for its job to start before the API responds with 504
    #[arg(long, env = "BERM_WAIT_SECONDS", default_value_t = 120, value_parser = value_parser!(u64).range(1..=3600))]
    pub wait_seconds: u64,

    /// Close a terminal that has had no input or output for this long. The Environment can then pause
    #[arg(long, env = "BERM_TERMINAL_IDLE_SECONDS", default_value_t = 900, value_parser = value_parser!(u64).range(1..=604_800))]
    pub terminal_idle_seconds: u64,

    /// Whether anyone who has the host name of an E2B sandbox's port may visit it. With `false`, every visitor
    /// needs the sandbox's traffic token
    #[arg(long, env = "BERM_E2B_PUBLIC_PORTS", default_value_t = true, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub e2b_public_ports: bool,
    /// How long a build, a pull or an import may run
    #[arg(long, env = "BERM_BUILD_SECONDS", default_value_t = 7200, value_parser = value_parser!(u64).range(1..=604_800))]
    pub build_seconds: u64,

    /// How many builds, pulls and imports of one account run at once. Others wait
    #[arg(long, env = "BERM_BUILDS_PER_ACCOUNT", default_value_t = 4, value_parser = value_parser!(u32).range(1..=200))]
    pub builds_per_account: u32,

    /// The maximum size of a build's context, packed and unpacked, and of each file that `ADD` downloads
    #[arg(long, env = "BERM_BUILD_CONTEXT_MIB", default_value_t = 4096, value_parser = value_parser!(u64).range(1..=1 << 22))]
    pub build_context_mib: u64,

    /// The maximum size of all uploads for one account's builds and imports together
    #[arg(long, env = "BERM_SCRATCH_MIB", default_value_t = 32_768, value_parser = value_parser!(u64).range(1..=1 << 30))]
    pub scratch_mib: u64,

    /// The pause before a failed delivery to a webhook is first tried again. Later pauses double
    #[arg(long, env = "BERM_WEBHOOK_RETRY_SECONDS", default_value_t = 5, value_parser = value_parser!(u64).range(1..=3600))]
    pub webhook_retry_seconds: u64,

    #[command(flatten)]
    pub images: berm_images::Limit,
}

impl Settings {
    pub(crate) fn wait(&self) -> std::time::Duration {
        std::time::Duration::from_secs(self.wait_seconds)
    }
}

fn parse_domain(text: &str) -> Result<String, &'static str> {
    normalize_domain(text)
        .filter(|domain| !domain.starts_with('*'))
        .ok_or("expected a domain, such as apps.example.com")
}
