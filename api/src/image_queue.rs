//! Runs builds, pulls and imports as apalis tasks. All API processes share one queue, so a job outlives its
//! request, and another process retries the job if this process exits.

use std::time::{Duration, Instant};

use anyhow::Result;
use apalis::prelude::{BackendExt, BoxDynError, WorkerBuilder};
use apalis_postgres::{Config, PostgresStorage};
use berm_core::accounts::tokens;
use berm_core::db;
use berm_core::engine::images::ResolvedImage;
use berm_core::engine::jobs;
use berm_core::workflows::image_jobs::{self, ImageJob, ImageSource, ImageTask};
use berm_net::interrupt::Interruptible;
use berm_types::failure::{Code, Failure};
use berm_types::id::{JobId, random_text};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::state::Api;
use crate::{builds, image_files, scratch};

const MAX_ATTEMPTS: i32 = 5;
/// Multiplied by the attempts so far to give the pause before a retry. apalis has no backoff.
const RETRY_AFTER: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_secs(1);
/// A process that misses this many heartbeats has its jobs given to others.
const MISSED_HEARTBEATS: usize = 5;
const HEARTBEAT_EVERY: Duration = Duration::from_secs(2);

/// Runs for as long as the API does.
pub async fn run(api: &Api) {
    loop {
        if let Err(error) = run_worker(api.clone()).await {
            tracing::debug!(%error, "the queue of images is restarted shortly");
        }
        sleep(POLL_EVERY).await;
    }
}

/// Runs an apalis worker until Postgres becomes unreachable. apalis's limit on concurrent tasks is not used,
/// because a process at that limit stops sending heartbeats.
async fn run_worker(api: Api) -> Result<(), BoxDynError> {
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
        let handling =
            AbortOnDropHandle::new(tokio::spawn(attempt_job(api.clone(), task.job).instrument(span)));
        async move { Ok::<_, BoxDynError>(handling.await??) }
    };
    // The name must be new. If it were reused, apalis would never release the earlier worker's tasks.
    let name = format!("api-{}", random_text(16));
    Ok(WorkerBuilder::new(name.as_str()).backend(backend).build(handler).run().await?)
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
            anyhow::Ok(is_unfinished && tokens::exists(&api.pool, &job.work.token).await?)
        };
        // Errors are ignored: nothing can be cancelled while Postgres is unreachable.
        if let Ok(false) = is_wanted.await {
            return Failure::new(Code::Cancelled, "The token that asked for the image was revoked.");
        }
    }
}
