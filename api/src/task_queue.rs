//! Runs the tasks of an apalis queue. All API processes share each queue, and another process takes a task over
//! if this process exits.

use std::time::Duration;

use anyhow::Result;
use apalis::prelude::{BackendExt, BoxDynError, WorkerBuilder};
use apalis_postgres::{Config, PostgresStorage};
use berm_types::id::random_text;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::state::Api;

const POLL_EVERY: Duration = Duration::from_secs(1);
/// A process that misses this many heartbeats has its tasks given to others.
const MISSED_HEARTBEATS: usize = 5;
const HEARTBEAT_EVERY: Duration = Duration::from_secs(2);
/// How many tasks one poll takes.
const BATCH_SIZE: usize = 100;

#[derive(Clone, Copy)]
pub struct Queue {
    pub name: &'static str,
    /// apalis retries the task on `Err`. The handler decodes the payload, because a payload that apalis cannot
    /// decode would end its worker.
    pub handler: fn(Api, Value) -> BoxFuture<'static, Result<()>>,
    /// Wakes this process's worker before its next poll.
    pub wakeup: fn(&Api) -> &Notify,
}

/// Runs for as long as the API does.
pub async fn run_all(api: &Api, queues: &[Queue]) {
    // An apalis worker queries Postgres whenever its future is polled. `FuturesUnordered` polls only the futures
    // that were woken. In a `select!` or a `join!`, one worker's reply would make the others query, without end.
    let mut workers: FuturesUnordered<_> = queues.iter().map(|queue| queue.run(api)).collect();
    workers.next().await;
}

impl Queue {
    async fn run(self, api: &Api) {
        loop {
            if let Err(error) = self.run_worker(api.clone()).await {
                tracing::debug!(%error, queue = self.name, "the queue is restarted shortly");
            }
            sleep(POLL_EVERY).await;
        }
    }

    /// Runs an apalis worker until Postgres becomes unreachable. apalis's limit on concurrent tasks is not used,
    /// because a process at that limit stops sending heartbeats.
    async fn run_worker(self, api: Api) -> Result<(), BoxDynError> {
        let config = Config::default()
            .queue(self.name)
            .batch_size(BATCH_SIZE)
            .heartbeat_interval(HEARTBEAT_EVERY)
            .missed_heartbeats(MISSED_HEARTBEATS);
        let wakeups = futures::stream::unfold(api.clone(), move |api| async move {
            timeout(POLL_EVERY, (self.wakeup)(&api).notified()).await.ok();
            Some(((), api))
        });
        let backend =
            PostgresStorage::<Value>::new(&api.pool).with_config(config).poll_with_stream(Box::pin(wakeups));
        let handler = move |payload: Value| {
            // Spawned, so that the task's blocking steps cannot delay the heartbeat.
            let handling = AbortOnDropHandle::new(tokio::spawn((self.handler)(api.clone(), payload)));
            async move { Ok::<_, BoxDynError>(handling.await??) }
        };
        // The name must be new. If it were reused, apalis would never release the earlier worker's tasks.
        let name = format!("api-{}", random_text(16));
        Ok(WorkerBuilder::new(name.as_str()).backend(backend).build(handler).run().await?)
    }
}
