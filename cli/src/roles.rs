//! `berm api`, `berm worker` and `berm scheduler`, which each run one server role in the current process.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::Result;
use berm_net::egress_settings::EgressSettings;
use clap::Args;
use tokio::net::TcpListener;

use crate::installation::Installation;
use crate::signals::on_signal;
use crate::telemetry::{self, Telemetry};

#[derive(Args)]
pub struct Listen {
    /// The address and port that the API listens on
    #[arg(long, env = "BERM_LISTEN", default_value = "127.0.0.1:7070", value_parser = parse_socket_address)]
    pub listen: SocketAddr,
}

fn parse_socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    let mut addresses = std::net::ToSocketAddrs::to_socket_addrs(text.trim()).into_iter().flatten();
    addresses.next().ok_or("expected a host and a port, such as 127.0.0.1:7070")
}

#[derive(Args)]
pub struct Api {
    #[command(flatten)]
    address: Listen,
    /// Serve on the listening socket that is passed as standard input
    #[arg(long, hide = true)]
    listen_on_stdin: bool,
    #[command(flatten)]
    installation: Installation,
    #[command(flatten)]
    settings: berm_api::Settings,
    #[command(flatten)]
    egress: EgressSettings,
    #[command(flatten)]
    telemetry: Telemetry,
}

impl Api {
    pub async fn run(self) -> Result<()> {
        self.telemetry.start().await?;
        let listener = if self.listen_on_stdin {
            std::io::stdin().as_fd().try_clone_to_owned()?.into()
        } else {
            telemetry::listen(self.address.listen, "--listen")?
        };
        let pool = self.installation.database().await?;
        let store = self.installation.store(&pool).await?;
        let key = self.installation.root_key(&pool).await?;
        let listener = TcpListener::from_std(listener)?;
        berm_api::run(pool, store, key, listener, self.settings, self.egress.address_guard(), on_signal()?)
            .await
    }
}

#[derive(Args)]
pub struct Worker {
    /// The folder where this worker keeps its id and its volumes [default: `worker` in the data folder]
    #[arg(long, env = "BERM_WORKER_DIR")]
    worker_dir: Option<PathBuf>,
    #[command(flatten)]
    installation: Installation,
    #[command(flatten)]
    settings: berm_worker::Settings,
    #[command(flatten)]
    telemetry: Telemetry,
}

impl Worker {
    pub async fn run(self) -> Result<()> {
        self.telemetry.start().await?;
        let pool = self.installation.database().await?;
        let store = self.installation.store(&pool).await?;
        let key = self.installation.root_key(&pool).await?;
        let folder = self.worker_dir.unwrap_or(self.installation.data_dir.join("worker"));
        berm_worker::run(pool, store, key, &folder, self.settings, on_signal()?).await
    }
}

#[derive(Args)]
pub struct Scheduler {
    #[command(flatten)]
    installation: Installation,
    #[command(flatten)]
    settings: berm_scheduler::Settings,
    #[command(flatten)]
    telemetry: Telemetry,
}

impl Scheduler {
    pub async fn run(self) -> Result<()> {
        self.telemetry.start().await?;
        let pool = self.installation.database().await?;
        let store = self.installation.store(&pool).await?;
        berm_scheduler::run(pool, store, self.settings, on_signal()?).await;
        Ok(())
    }
}
