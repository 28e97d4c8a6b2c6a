//! Runs image pulls and imports as apalis tasks. All API processes share one queue, so a job outlives its
//! request, and another process retries the job if this process exits.

use std::fs::File;
use std::io::{Seek, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use apalis::prelude::{BackendExt, BoxDynError, WorkerBuilder};
use apalis_postgres::{Config, PostgresStorage};
use berm_core::accounts::tokens;
use berm_core::db;
use berm_core::engine::{images, jobs};
use berm_core::workflows::finish;
use berm_core::workflows::image_jobs::{self, Attempt, ImageSource, ImageTask, ImageWork};
use berm_images::{Source, TooLarge};
use berm_storage::Object;
use berm_types::failure::{Code, Failure};
use berm_types::id::{JobId, random_text};
use futures::TryStreamExt;
use tempfile::NamedTempFile;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::state::Api;

/// Concurrent image jobs per process. apalis's own limit is not used, because a process at that limit stops
/// sending heartbeats.
const MAX_CONCURRENT_JOBS: usize = 4;
const MAX_ATTEMPTS: i32 = 5;
/// Multiplied by the attempts so far to give the pause before a retry. apalis has no backoff.
const RETRY_AFTER: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_secs(1);
/// A process that misses this many heartbeats has its jobs given to others.
const MISSED_HEARTBEATS: usize = 5;
const HEARTBEAT_EVERY: Duration = Duration::from_secs(2);

/// Runs for as long as the API does.
pub async fn run(api: &Api) {
    let slots = Arc::new(Semaphore::new(MAX_CONCURRENT_JOBS));
    loop {
        if let Err(error) = run_worker(api.clone(), slots.clone()).await {
            tracing::debug!(%error, "the queue of images is restarted shortly");
        }
        sleep(POLL_EVERY).await;
    }
}

/// Runs an apalis worker until Postgres becomes unreachable.
async fn run_worker(api: Api, slots: Arc<Semaphore>) -> Result<(), BoxDynError> {
    let config = Config::default()
        .queue(image_jobs::QUEUE)
        .heartbeat_interval(HEARTBEAT_EVERY)
        .missed_heartbeats(MISSED_HEARTBEATS);
    let wakeups = futures::stream::unfold(api.clone(), |api| async move {
        timeout(POLL_EVERY, api.image_job_submitted.notified()).await.ok();
        Some(((), api))
    });
    let backend =
        PostgresStorage::<ImageTask>::new(&api.pool).with_config(config).poll_with_stream(Box::pin(wakeups));
    let handler = move |task: ImageTask| {
        let span = tracing::info_span!("job", id = %task.job);
        // Spawned, so that the job's blocking steps cannot delay the heartbeat.
        let handling = AbortOnDropHandle::new(tokio::spawn(
            attempt_job(api.clone(), slots.clone(), task.job).instrument(span),
        ));
        async move { Ok::<_, BoxDynError>(handling.await??) }
    };
    // The name must be new. If it were reused, apalis would never release the earlier worker's tasks.
    let name = format!("api-{}", random_text(16));
    Ok(WorkerBuilder::new(name.as_str()).backend(backend).build(handler).run().await?)
}

/// Makes one attempt at a job. apalis retries on `Err`, so a permanent failure returns `Ok`.
async fn attempt_job(api: Api, slots: Arc<Semaphore>, id: JobId) -> Result<()> {
    let _slot = slots.acquire().await?;
    let Some(Attempt { work, number }) = image_jobs::begin(&api.pool, &id).await? else { return Ok(()) };
    let began = Instant::now();
    let result = if number > MAX_ATTEMPTS {
        Err(Failure::new(Code::Interrupted, format!("The job was given up after {MAX_ATTEMPTS} attempts."))
            .into())
    } else {
        tokio::select! {
            result = make_and_record(&api, &id, &work) => result,
            failure = until_cancelled(&api, &id, &work) => Err(failure.into()),
        }
    };
    metrics::histogram!("berm_job_seconds", "kind" => work.kind().as_str()).record(began.elapsed());

    let Err(error) = result else { return Ok(()) };
    let failure = match error.downcast::<Failure>() {
        Ok(failure) => failure,
        // Any other error comes from Postgres, the store or this host, and may be temporary.
        Err(error) if number < MAX_ATTEMPTS || db::is_transient(&error) => {
            tracing::warn!("an image's job is tried again: {error:#}");
            sleep(RETRY_AFTER * number.unsigned_abs()).await;
            return Err(error);
        }
        Err(error) => {
            tracing::error!("{error:#}");
            Failure::new(Code::InternalError, "The job failed. The API's log has the cause.")
        }
    };
    finish::abandon_without_sandbox(&mut *api.pool.acquire().await?, &id, work.kind(), &failure).await
}

async fn make_and_record(api: &Api, id: &JobId, work: &ImageWork) -> Result<()> {
    let file = make_image(api, id, &work.source).await?;
    let digest = images::upload(&api.pool, &api.store, file.path()).await?;
    image_jobs::succeed(&api.pool, id, work, &digest).await
}

async fn make_image(api: &Api, id: &JobId, source: &ImageSource) -> Result<NamedTempFile> {
    let limit = api.settings.images;
    let made = match source {
        ImageSource::Registry { reference, plain_http, sealed_login } => {
            let login =
                sealed_login.as_ref().map(|sealed| api.key.unseal(id.as_str(), sealed)).transpose()?;
            berm_images::pull(Source { reference: reference.clone(), login, plain_http: *plain_http }, limit)
                .await
        }
        ImageSource::Upload => {
            let archive = download_upload(api, id).await?;
            tokio::task::spawn_blocking(move || berm_images::import(archive, limit)).await?
        }
    };
    made.map_err(|error| {
        let code = if error.is::<TooLarge>() { Code::PayloadTooLarge } else { Code::ImageRefused };
        Failure::new(code, format!("No image was made: {error:#}.")).into()
    })
}

async fn download_upload(api: &Api, id: &JobId) -> Result<File> {
    let mut file = tempfile::tempfile()?;
    let mut chunks = api.store.read(&Object::upload(id), 0).await?;
    while let Some(chunk) = chunks.try_next().await? {
        file.write_all(&chunk)?;
    }
    file.rewind()?;
    Ok(file)
}

/// Resolves once a client has cancelled the job, or the token that asked for it is revoked.
async fn until_cancelled(api: &Api, id: &JobId, work: &ImageWork) -> Failure {
    loop {
        sleep(POLL_EVERY).await;
        let is_wanted = async {
            let is_unfinished = jobs::is_unfinished(&mut *api.pool.acquire().await?, id).await?;
            anyhow::Ok(is_unfinished && tokens::exists(&api.pool, &work.token).await?)
        };
        // Errors are ignored: nothing can be cancelled while Postgres is unreachable.
        if let Ok(false) = is_wanted.await {
            return Failure::new(Code::Cancelled, "The token that asked for the image was revoked.");
        }
    }
}
