//! Runs builds, pulls and imports as apalis tasks. So a job outlives its request, and its API process.

use std::time::{Duration, Instant};

use anyhow::Result;
use berm_core::accounts::tokens;
use berm_core::db;
use berm_core::engine::images::ResolvedImage;
use berm_core::engine::jobs;
use berm_core::workflows::image_jobs::{self, ImageJob, ImageSource, ImageTask};
use berm_net::interrupt::Interruptible;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use crate::state::Api;
use crate::task_queue::Queue;
use crate::{builds, image_files, scratch};

const MAX_ATTEMPTS: i32 = 5;
/// Multiplied by the attempts so far to give the pause before a retry. apalis has no backoff.
const RETRY_AFTER: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_secs(1);

pub const QUEUE: Queue = Queue {
    name: image_jobs::QUEUE,
    handler: |api, payload| Box::pin(handle(api, payload)),
    wakeup: |api| &api.image_job_submitted,
};

async fn handle(api: Api, payload: Value) -> Result<()> {
    let task: ImageTask = serde_json::from_value(payload)?;
    let span = tracing::info_span!("job", id = %task.job);
    attempt_job(api, task.job).instrument(span).await
}

/// Makes one attempt at a job. apalis retries on `Err`, so a permanent failure returns `Ok`.
async fn attempt_job(api: Api, id: JobId) -> Result<()> {
    // An error counts as a reason to wait, so that an outage of Postgres uses up no attempt.
    while image_jobs::must_wait(&api.pool, &id, api.settings.builds_per_account).await.unwrap_or(true) {
        sleep(POLL_EVERY).await;
    }
    let Some(job) = image_jobs::begin(&api.pool, &id).await? else { return Ok(()) };
    let number = job.attempt;
    let began = Instant::now();
    let result = if number > MAX_ATTEMPTS {
        Err(Failure::new(Code::Interrupted, format!("The job was given up after {MAX_ATTEMPTS} attempts."))
            .into())
    } else {
        tokio::select! {
            result = make_and_record(&api, &job) => result,
            failure = until_cancelled(&api, &job) => Err(failure.into()),
        }
    };
    metrics::histogram!("berm_job_seconds", "kind" => job.work.kind().as_str()).record(began.elapsed());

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
    image_jobs::fail(&api.pool, &job, &failure).await
}

async fn make_and_record(api: &Api, job: &ImageJob) -> Result<()> {
    let image = match &job.work.source {
        ImageSource::Build { id } => builds::run(api, job, id).await?,
        ImageSource::Registry { reference, plain_http } => {
            within_time_limit(api, pull(api, job, reference, *plain_http)).await?
        }
        ImageSource::Upload => within_time_limit(api, import(api, job)).await?,
    };
    image_jobs::succeed(&api.pool, job, &image).await
}

async fn within_time_limit(
    api: &Api,
    making: impl Future<Output = Result<ResolvedImage>>,
) -> Result<ResolvedImage> {
    let seconds = api.settings.build_seconds;
    let too_slow = |_| Failure::new(Code::TimedOut, format!("No image was made: it took over {seconds} s."));
    timeout(Duration::from_secs(seconds), making).await.map_err(too_slow)?
}

async fn pull(api: &Api, job: &ImageJob, reference: &str, plain_http: bool) -> Result<ResolvedImage> {
    let login = api.key.unseal(job.id.as_str(), &job.work.sealed)?;
    let reference = reference.parse().map_err(image_files::refusal)?;
    let remote = image_files::find_remote(api, job, reference, login, plain_http).await?;
    let limit = api.settings.images;
    image_files::make_and_store(api, move |interrupt| remote.download(limit, interrupt)?.require_shell())
        .await
}

async fn import(api: &Api, job: &ImageJob) -> Result<ResolvedImage> {
    let source = scratch::download(api, &job.account, job.id.as_str()).await?;
    let limit = api.settings.images;
    image_files::make_and_store(api, move |interrupt| {
        berm_images::import(Interruptible { source, interrupt }, limit)
    })
    .await
}

/// Resolves once a client has cancelled the job, or the token that asked for it is revoked.
async fn until_cancelled(api: &Api, job: &ImageJob) -> Failure {
    loop {
        sleep(POLL_EVERY).await;
        let is_wanted = async {
            let is_unfinished = jobs::is_unfinished(&mut *api.pool.acquire().await?, &job.id).await?;
            anyhow::Ok(is_unfinished && tokens::is_valid(&api.pool, &job.work.token).await?)
        };
        // Errors are ignored: nothing can be cancelled while Postgres is unreachable.
        if let Ok(false) = is_wanted.await {
            return Failure::new(
                Code::Cancelled,
                "The token that asked for the image was revoked, or has expired.",
            );
        }
    }
}
