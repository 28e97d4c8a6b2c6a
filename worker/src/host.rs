//! What all sandboxes of one worker share.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berm_core::db;
use berm_core::db::master_key::MasterKey;
use berm_core::engine::workers::{self, Registration};
use berm_storage::Store;
use berm_types::id::WorkerId;
use berm_types::workers::WorkerStatus;
use sqlx::{PgConnection, PgPool};
use tokio_util::sync::CancellationToken;

use crate::disk::Volumes;
use crate::drivers::spares::Spares;
use crate::drivers::{Choice, Driver};
use crate::lease::Lease;
use crate::rpc::Endpoints;
use crate::settings::Settings;
use crate::sys::files;

const TEND_EVERY: Duration = Duration::from_secs(2);

pub struct Host {
    pub id: WorkerId,
    /// Tells this process from one on a copy of its folder.
    pub home: String,
    pub pool: PgPool,
    pub store: Store,
    pub key: MasterKey,
    pub rpc: Arc<Endpoints>,
    pub settings: Settings,
    pub choice: Choice,
    pub driver: Box<dyn Driver>,
    pub volumes: Volumes,
    pub spares: Spares,
    pub lease: Lease,
    pub shutdown: CancellationToken,
    _folder_lock: File,
}

impl Host {
    pub async fn open(
        pool: PgPool,
        store: Store,
        key: MasterKey,
        folder: &Path,
        settings: Settings,
        shutdown: CancellationToken,
    ) -> Result<Self> {
        let _folder_lock = files::claim_folder(folder, "worker")?;
        let folder = &folder.canonicalize()?;
        let id = identity(folder)?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let home = format!("{} {} {}", hostname(), boot.trim(), folder.display());
        let choice = Choice::make(&settings).await?;
        let volumes = Volumes::open(folder, settings.disk_reserve_mib)
            .await
            .context("prepare the folder for volumes")?;
        let driver = choice.driver(folder, &volumes.live_folder()).await?;
        Ok(Self {
            id,
            home,
            pool,
            store,
            key,
            rpc: Arc::default(),
            settings,
            choice,
            driver,
            volumes,
            spares: Spares::default(),
            lease: Lease::default(),
            shutdown,
            _folder_lock,
        })
    }

    pub async fn register(&self, listening: SocketAddr) -> Result<()> {
        let own = (!listening.ip().is_unspecified()).then(|| listening.to_string());
        let address = self
            .settings
            .advertise_addr
            .clone()
            .or(own)
            .context("a worker that listens on all addresses needs --advertise-addr")?;
        let machine = rustix::system::sysinfo();
        let host_mib = (machine.totalram * u64::from(machine.mem_unit)) >> 20;
        let registration = Registration {
            id: self.id.clone(),
            home: self.home.clone(),
            hostname: hostname(),
            address,
            driver: self.choice.name.into(),
            isolation: self.choice.isolation(),
            cpus: std::thread::available_parallelism()?.get().try_into()?,
            memory_mib: self.settings.capacity_mib.unwrap_or((2 * host_mib).try_into()?),
            spare_disk_mib: self.volumes.spare_mib(),
            lease: self.settings.lease(),
        };
        // After a reboot, the lease that is in the way is this worker's own.
        let deadline = Instant::now() + self.settings.lease() + TEND_EVERY;
        while !workers::register(&self.pool, &registration).await? {
            ensure!(
                Instant::now() < deadline,
                "another worker is running as {}; if this folder is a copy of that one's, empty it",
                self.id
            );
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        tracing::info!(worker = %self.id, driver = registration.driver, why = self.choice.why, "ready");
        Ok(())
    }

    /// A worker that was deleted or replaced ends.
    pub async fn heartbeat(&self, db: &mut PgConnection, status: WorkerStatus) -> Result<()> {
        if !workers::heartbeat(db, &self.id, &self.home, status, self.volumes.spare_mib()).await?
            && !self.shutdown.is_cancelled()
        {
            tracing::info!("this worker was deleted, or another has taken its id");
            self.shutdown.cancel();
        }
        Ok(())
    }

    /// Tells the fleet at once, and not with the next heartbeat.
    pub async fn announce(&self, status: WorkerStatus) -> Result<()> {
        self.heartbeat(&mut db::connect_once(&self.pool.connect_options()).await?, status).await
    }

    /// Keeps the caches within their limit, for as long as the volumes can be used.
    pub async fn tend_disk(&self) -> anyhow::Error {
        let limit = self.settings.cache_mib << 20;
        loop {
            tokio::time::sleep(TEND_EVERY).await;
            let tending = || {
                self.settings.cache.trim_images(limit).ok();
                self.volumes.tend(limit)
            };
            if let Err(error) = tokio::task::block_in_place(tending) {
                return error;
            }
        }
    }
}

fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The id stays with the folder, so that a restarted worker finds its volumes again.
fn identity(folder: &Path) -> Result<WorkerId> {
    let path = folder.join("id");
    if !path.exists() {
        files::write_private(&path, &format!("{}\n", WorkerId::random()))?;
    }
    fs::read_to_string(&path)?.trim().parse().with_context(|| format!("{} is damaged", path.display()))
}
