//! Prepares ahead of time what the start of a default App or Environment needs: the image, a boot snapshot
//! and spare guests.

use std::time::Duration;

use anyhow::Result;
use berm_core::engine::images;
use berm_core::engine::sandboxes::Profile;
use tokio::time::sleep;

use crate::agent::{Agent, profile};
use crate::drivers::spares::Spare;
use crate::drivers::{GuestSpec, LaunchConfig};
use crate::host::Host;

/// The delay before a spare is replaced, so that the new guest does not compete with the start that took the
/// spare.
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
    let digest = images::default_digest(&mut *host.pool.acquire().await?).await?;
    let Some(digest) = digest else { return Ok(()) };
    let image = host.settings.cache.image(&host.store, &digest).await?;
    host.spares.end_with_other_image(&image);

    for profile in [Profile::App, Profile::Environment] {
        let guest_spec = GuestSpec { image: image.clone(), resources: profile.default_resources() };
        host.driver.warm_up(&guest_spec).await?;
        while host.spares.count(&guest_spec) < spares_wanted(host) {
            host.spares.add(start_spare(host, profile, &guest_spec).await?);
            tracing::info!(%profile, "a spare guest is ready");
        }
    }
    Ok(())
}

async fn start_spare(host: &Host, profile: Profile, guest_spec: &GuestSpec) -> Result<Spare> {
    let volume = host.volumes.placeholder_volume(guest_spec.resources).await?;
    let sandbox = profile::prepare(profile, guest_spec.resources, "spare");
    let config = LaunchConfig { guest_spec, volume: volume.path(), sandbox: &sandbox };
    let (machine, stream) = host.driver.launch(&config).await?;
    let agent = Agent::new(stream, host.lease.clone());
    let template = berm_repositories::template::BUILT_IN[0].pack()?;
    agent.warm_up(sandbox, template).await?;
    Ok(Spare { guest_spec: guest_spec.clone(), machine, agent, volume })
}
