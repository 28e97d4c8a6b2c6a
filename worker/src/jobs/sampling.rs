//! Measures what a running Environment uses, for its metrics.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use berm_core::engine::sandboxes::Profile;
use berm_core::engine::usage_samples;
use berm_core::environments::e2b;
use tokio::time::sleep;

use super::context::JobContext;

const FIRST_SAMPLE_AFTER: Duration = Duration::from_secs(1);
const SAMPLE_EVERY: Duration = Duration::from_secs(5);

/// Never returns. A sample that fails is left out.
pub async fn sample_periodically(cx: &JobContext<'_>) -> Infallible {
    if cx.sandbox.spec.profile != Profile::Environment {
        return std::future::pending().await;
    }
    // A short Run pays for no measurement. E2B's programs expect one soon after the start.
    if !e2b::is_e2b_sandbox(cx.sandbox) {
        sleep(FIRST_SAMPLE_AFTER).await;
    }
    let mut period = FIRST_SAMPLE_AFTER;
    loop {
        if let Err(error) = sample_over(cx, period).await {
            tracing::debug!("the sandbox's usage was not sampled: {error:#}");
        }
        period = SAMPLE_EVERY;
    }
}

/// Takes at least `period`, even if it fails.
async fn sample_over(cx: &JobContext<'_>, period: Duration) -> Result<()> {
    let began = Instant::now();
    let before = cx.guest.agent.measure_usage().await;
    sleep(period).await;
    let after = cx.guest.agent.measure_usage().await?;

    let busy = after.cpu_time.saturating_sub(before?.cpu_time).as_secs_f64();
    let available = began.elapsed().as_secs_f64() * f64::from(cx.sandbox.spec.resources.cpus);
    let cpu_percent = (100.0 * busy / available).min(100.0);
    usage_samples::record(&cx.host.pool, &cx.sandbox.id, cpu_percent, after).await
}
