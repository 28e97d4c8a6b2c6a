//! MicroVMs of the default image and sizes that are restored already, and wait for a sandbox.
//!
//! A VMM can open no file once it runs, so each has one to which the sandbox's volume is cloned.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_core::engine::images;
use berm_core::engine::sandboxes::Profile;
use tempfile::NamedTempFile;
use tokio::sync::Notify;

use crate::agent::Agent;
use crate::drivers::{Machine, Plan, Shape};
use crate::host::Host;
use crate::supervisor::profile;

/// A new spare is not to compete with the start that took the last.
const REFILL_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Spares {
    ready: Mutex<Vec<Spare>>,
    asked: Notify,
}

/// A guest that awaits `Prepare`.
type Waiting = (Box<dyn Machine>, Agent);

struct Spare {
    shape: Shape,
    guest: Waiting,
    volume: NamedTempFile,
}

impl Spares {
    /// Also returns the file that it takes for its volume.
    pub fn take(&self, shape: &Shape) -> Option<(Waiting, NamedTempFile)> {
        self.asked.notify_one();
        self.ready()
            .extract_if(.., |spare| spare.shape == *shape)
            .next()
            .map(|spare| (spare.guest, spare.volume))
    }

    pub fn end_all(&self) {
        self.ready().clear();
    }

    fn ready(&self) -> MutexGuard<'_, Vec<Spare>> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Does ahead of time what the start of a default App or Environment would have to do.
pub async fn keep(host: &Host) {
    if let Err(error) = refill(host).await {
        tracing::warn!("the default image is not ready: {error:#}");
    }
    tracing::info!("warmed up");
    while count(host) > 0 {
        host.spares.asked.notified().await;
        tokio::time::sleep(REFILL_AFTER).await;
        if let Err(error) = refill(host).await {
            tracing::info!("no spare guest is ready: {error:#}");
        }
    }
}

fn count(host: &Host) -> usize {
    if host.driver.platform().is_some() && host.settings.warm_start {
        host.settings.spare_guests.into()
    } else {
        0
    }
}

async fn refill(host: &Host) -> Result<()> {
    let digest = images::resolve(&mut *host.pool.acquire().await?, images::DEFAULT).await?;
    let Some(digest) = digest else { return Ok(()) };
    let image = host.settings.cache.image(&host.store, &digest).await?;
    let outdated: Vec<_> = host.spares.ready().extract_if(.., |spare| spare.shape.image != image).collect();
    drop(outdated);
    for profile in [Profile::App, Profile::Environment] {
        let shape = Shape { image: image.clone(), resources: profile.default_resources() };
        host.driver.warm_up(&shape).await?;
        while host.spares.ready().iter().filter(|spare| spare.shape == shape).count() < count(host) {
            let (volume, sandbox) = (
                host.volumes.stand_in(shape.resources).await?,
                profile::prepare(profile, shape.resources, "spare"),
            );
            let plan = Plan { shape: &shape, volume: volume.path(), sandbox: &sandbox };
            let (machine, stream) = host.driver.launch(&plan).await?;
            let agent = Agent::new(stream, host.lease.clone());
            agent.rehearse(sandbox, berm_repositories::template::BUILT_IN[0].pack()?).await?;
            host.spares.ready().push(Spare { shape: shape.clone(), guest: (machine, agent), volume });
            tracing::info!(%profile, "a spare guest is ready");
        }
    }
    Ok(())
}
