//! Prepares ahead of time what the start of a default App or Environment needs: the image, a boot snapshot
//! and spare guests. Other images and sizes get spare guests while they are in demand.

use std::time::Duration;

use anyhow::Result;
use berm_core::engine::images;
use berm_core::engine::sandboxes::Profile;
use tokio::time::{sleep, timeout};

use crate::agent::{Agent, profile};
use crate::drivers::spares::{Spare, Wanted};
use crate::drivers::{GuestSpec, LaunchConfig};
use crate::host::Host;

/// The delay before a spare is replaced, so that the new guest does not compete with the start that took the
/// spare.
const REFILL_AFTER: Duration = Duration::from_millis(500);

/// How often spares that are no longer in demand are looked for.
const TRIM_EVERY: Duration = Duration::from_secs(30);

/// Runs for as long as the worker does, unless it keeps no spare guests.
pub async fn keep_warm(host: &Host) {
    if let Err(error) = warm_up(host).await {
        tracing::warn!("the default image is not ready: {error:#}");
    }
    tracing::info!("warmed up");
    while spares_of_each_default(host) > 0 {
        timeout(TRIM_EVERY, host.spares.requested()).await.ok();
        sleep(REFILL_AFTER).await;
        if let Err(error) = warm_up(host).await {
            tracing::info!("no spare guest is ready: {error:#}");
        }
    }
}

fn spares_of_each_default(host: &Host) -> usize {
    let restores_guests = host.driver.platform().is_some() && host.settings.warm_start;
    if restores_guests { host.settings.spare_guests.into() } else { 0 }
}

async fn warm_up(host: &Host) -> Result<()> {
    let digest = images::default_digest(&mut *host.pool.acquire().await?).await?;
    let Some(digest) = digest else { return Ok(()) };
    let image = host.settings.cache.image(&host.store, &digest).await?;
    let defaults = [Profile::App, Profile::Environment].map(|profile| Wanted {
        guest_spec: GuestSpec { image: image.clone(), resources: profile.default_resources() },
        profile,
        count: spares_of_each_default(host),
    });
    let on_demand = if spares_of_each_default(host) > 0 { host.settings.demand_spare_guests } else { 0 };
    let all_wanted = host.spares.wanted(defaults.into(), on_demand.into());
    host.spares.end_all_but(&all_wanted);

    for Wanted { guest_spec, profile, count } in all_wanted {
        host.driver.warm_up(&guest_spec).await?;
        while host.spares.count(&guest_spec) < count {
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
