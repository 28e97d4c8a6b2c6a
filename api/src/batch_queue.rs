//! Advances batches, as apalis tasks. So a batch outlives its client, and any API process.

use std::time::{Duration, Instant};

use anyhow::Result;
use berm_core::batches::{self, Round};
use berm_core::db;
use berm_core::engine::scope::Scope;
use berm_core::workflows::batches::{Next, continue_in_next_round, take_step};
use serde_json::Value;
use tokio::time::sleep;
use tracing::Instrument;

use crate::jobs::waiting;
use crate::state::Api;
use crate::task_queue::Queue;

/// Leaves most of the connections to requests.
pub const STEPS_AT_ONCE: usize = 3;
/// Each round is a new apalis task. apalis drops a task that too many processes have died with.
const ROUND_LENGTH: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub const QUEUE: Queue = Queue {
    name: batches::QUEUE,
    handler: |api, payload| Box::pin(handle(api, payload)),
    wakeup: |api| &api.batch_round_queued,
};

async fn handle(api: Api, payload: Value) -> Result<()> {
    let round: Round = serde_json::from_value(payload)?;
    let span = tracing::info_span!("batch", id = %round.batch);
    async {
        while let Err(error) = run_round(&api, &round).await {
            if !db::is_transient(&error) {
                tracing::error!("{error:#}");
            }
            sleep(RETRY_AFTER).await;
        }
        Ok(())
    }
    .instrument(span)
    .await
}

async fn run_round(api: &Api, round: &Round) -> Result<()> {
    let began = Instant::now();
    let mut waiter = api.waiters.subscribe(round.batch.as_str());
    while began.elapsed() < ROUND_LENGTH {
        let next = {
            let _slot = api.batch_steps.acquire().await?;
            take_step(&api.pool, &api.key, round).await?
        };
        match next {
            Next::Step => {}
            Next::WaitForTasks => waiter.wait(Duration::MAX).await,
            Next::WaitForJob(account, job) => {
                waiting::until_ended_in_scope(api, &Scope::of(&account), &job, RETRY_AFTER).await?;
            }
            Next::End => return Ok(()),
        }
    }
    continue_in_next_round(&api.pool, round).await?;
    api.batch_round_queued.notify_one();
    Ok(())
}
