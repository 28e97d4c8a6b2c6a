//! What all sandboxes of one worker share.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berm_core::db;
use berm_core::db::root_key::RootKey;
use berm_core::engine::workers::{self, Registration};
use berm_storage::Store;
use berm_types::failure::{Code, Failure};
use berm_types::id::WorkerId;
use berm_types::workers::WorkerStatus;
use sqlx::{PgConnection, PgPool};
use tokio_util::sync::CancellationToken;

use crate::disk::Volumes;
use crate::drivers::spares::Spares;
use crate::drivers::{Driver, DriverChoice};
use crate::lease::Lease;
use crate::rpc::Endpoints;
use crate::settings::Settings;
use crate::sys::files;

const DISK_MAINTENANCE_EVERY: Duration = Duration::from_secs(2);

pub struct Host {
    pub id: WorkerId,
    /// The hostname, boot id and folder. Distinguishes this worker from a worker that runs on a copy of its
    /// folder, and so has the same id.
    pub home: String,
    pub pool: PgPool,
    pub store: Store,
    pub key: RootKey,
    pub rpc: Arc<Endpoints>,
    pub settings: Settings,
    pub driver_choice: DriverChoice,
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
        key: RootKey,
        folder: &Path,
        settings: Settings,
        shutdown: CancellationToken,
    ) -> Result<Self> {
        let _folder_lock = files::lock_folder(folder, "worker")?;
        let folder = &folder.canonicalize()?;
        let id = read_or_create_id(folder)?;
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let home = format!("{} {} {}", hostname(), boot_id.trim(), folder.display());
        let driver_choice = DriverChoice::select(&settings).await?;
        let volumes = Volumes::open(folder, settings.disk_reserve_mib)
            .await
            .context("prepare the folder for volumes")?;
        let driver = driver_choice.start_driver(folder, &volumes.live_folder()).await?;
        Ok(Self {
            id,
            home,
            pool,
            store,
            key,
            rpc: Arc::default(),
            settings,
            driver_choice,
            driver,
            volumes,
            spares: Spares::default(),
            lease: Lease::default(),
            shutdown,
            _folder_lock,
        })
    }

    pub async fn register(&self, listening: SocketAddr) -> Result<()> {
        let listen_address = (!listening.ip().is_unspecified()).then(|| listening.to_string());
        let address = self
            .settings
            .advertise_addr
            .clone()
            .or(listen_address)
            .context("a worker that listens on all addresses needs --advertise-addr")?;
        let system = rustix::system::sysinfo();
        let host_mib = (system.totalram * u64::from(system.mem_unit)) >> 20;
        let registration = Registration {
            id: self.id.clone(),
            home: self.home.clone(),
            hostname: hostname(),
            address,
            driver: self.driver_choice.name.into(),
            isolation: self.driver_choice.isolation(),
            platform: self.driver.platform().map(String::from),
            cpus: std::thread::available_parallelism()?.get().try_into()?,
            memory_mib: self.settings.capacity_mib.unwrap_or((2 * host_mib).try_into()?),
            spare_disk_mib: self.volumes.spare_mib(),
            lease: self.settings.lease(),
        };
        // After a reboot, this worker's own earlier lease blocks the registration until it expires.
        let deadline = Instant::now() + self.settings.lease() + DISK_MAINTENANCE_EVERY;
        while !workers::register(&self.pool, &registration).await? {
            ensure!(
                Instant::now() < deadline,
                "another worker is running as {}; if this folder is a copy of that one's, empty it",
                self.id
            );
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        tracing::info!(worker = %self.id, driver = registration.driver, why = self.driver_choice.why, "ready");
        Ok(())
    }

    /// Fails if this worker cannot save a guest's memory.
    pub fn require_platform(&self) -> Result<&str, Failure> {
        let message =
            "The VMM of the sandbox's worker cannot save memory. `berm doctor` on its host says why.";
        self.driver.platform().ok_or(Failure::new(Code::CheckpointFailed, message))
    }

    /// Renews the lease. Starts a shutdown if this worker was deleted or replaced.
    pub async fn heartbeat(&self, db: &mut PgConnection, status: WorkerStatus) -> Result<()> {
        let is_registered =
            workers::heartbeat(db, &self.id, &self.home, status, self.volumes.spare_mib()).await?;
        if !is_registered && !self.shutdown.is_cancelled() {
            tracing::info!("this worker was deleted, or another has taken its id");
            self.shutdown.cancel();
        }
        Ok(())
    }

    /// Records the status at once, without waiting for the next heartbeat.
    pub async fn announce(&self, status: WorkerStatus) -> Result<()> {
        self.heartbeat(&mut db::connect_once(&self.pool.connect_options()).await?, status).await
    }

    /// Keeps the caches within their limit. Returns only when the volumes' filesystem has failed.
    pub async fn maintain_disk(&self) -> anyhow::Error {
        let limit = self.settings.cache_mib << 20;
        loop {
            tokio::time::sleep(DISK_MAINTENANCE_EVERY).await;
            let maintain = || {
                self.settings.cache.trim_images(limit).ok();
                self.volumes.maintain(limit)
            };
            if let Err(error) = tokio::task::block_in_place(maintain) {
                return error;
            }
        }
    }
}

fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The id is kept in the folder, so that a restarted worker finds its volumes again.
fn read_or_create_id(folder: &Path) -> Result<WorkerId> {
    let path = folder.join("id");
    if !path.exists() {
        files::write_private(&path, &format!("{}\n", WorkerId::random()))?;
    }
    fs::read_to_string(&path)?.trim().parse().with_context(|| format!("{} is damaged", path.display()))
}
