//! Prepares ahead of time what the start of a default App or Environment needs: the image, a boot snapshot
//! and spare guests.

use std::time::Duration;

use anyhow::Result;
use berm_core::engine::images;
use berm_core::engine::sandboxes::Profile;
use berm_types::images::ImageName;
use tokio::time::sleep;

use crate::agent::{Agent, profile};
use crate::drivers::spares::Spare;
use crate::drivers::{Plan, Shape};
use crate::host::Host;

/// Keeps the making of a new spare from competing with the start that took the last spare.
const REFILL_AFTER: Duration = Duration::from_millis(500);

/// Runs for as long as the worker does, unless it keeps no spare guests.
pub async fn keep_warm(host: &Host) {
    if let Err(error) = warm_up(host).await {
        tracing::warn!("the default image is not ready: {error:#}");
    }
    tracing::info!("warmed up");
    while spares_wanted(host) > 0 {
        host.spares.requested().await;
        sleep(REFILL_AFTER).await;
        if let Err(error) = warm_up(host).await {
            tracing::info!("no spare guest is ready: {error:#}");
        }
    }
}

fn spares_wanted(host: &Host) -> usize {
    let restores_guests = host.driver.platform().is_some() && host.settings.warm_start;
    if restores_guests { host.settings.spare_guests.into() } else { 0 }
}

async fn warm_up(host: &Host) -> Result<()> {
    let digest = images::resolve(&mut *host.pool.acquire().await?, ImageName::DEFAULT).await?;
    let Some(digest) = digest else { return Ok(()) };
    let image = host.settings.cache.image(&host.store, &digest).await?;
    host.spares.end_those_without_image(&image);

    for profile in [Profile::App, Profile::Environment] {
        let shape = Shape { image: image.clone(), resources: profile.default_resources() };
        host.driver.warm_up(&shape).await?;
        while host.spares.count(&shape) < spares_wanted(host) {
            host.spares.add(start_spare(host, profile, &shape).await?);
            tracing::info!(%profile, "a spare guest is ready");
        }
    }
    Ok(())
}

async fn start_spare(host: &Host, profile: Profile, shape: &Shape) -> Result<Spare> {
    let volume = host.volumes.stand_in(shape.resources).await?;
    let sandbox = profile::prepare(profile, shape.resources, "spare");
    let plan = Plan { shape, volume: volume.path(), sandbox: &sandbox };
    let (machine, stream) = host.driver.launch(&plan).await?;
    let agent = Agent::new(stream, host.lease.clone());
    agent.rehearse(sandbox, berm_repositories::template::BUILT_IN[0].pack()?).await?;
    Ok(Spare { shape: shape.clone(), machine, agent, volume })
}
