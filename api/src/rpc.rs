//! Reads that go straight to a sandbox's worker, after starting the sandbox if need be.

use std::time::Duration;

use anyhow::anyhow;
use axum::body::{Body, Bytes};
use berm_core::engine::jobs;
use berm_core::engine::sandboxes::{self, State};
use berm_core::workflows::reports::JobReport;
use berm_core::workflows::work::Work;
use berm_net::rpc::Connection;
use berm_protocol::agent::Reply;
use berm_protocol::rpc::{Call, Operation};
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use berm_types::jobs::JobKind;
use tokio::time::{Instant, sleep, timeout};

use crate::backoff::Backoff;
use crate::http::auth::Caller;
use crate::http::reply::Result;
use crate::jobs::{admission, waiting};
use crate::state::Api;

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Longer than a worker waits for its guest.
const ANSWER_LIMIT: Duration = Duration::from_secs(330);

/// A guest's answers. None of them is to be trusted.
pub struct Answers {
    pub channel: Connection,
    first: Option<Reply>,
}

impl Answers {
    /// `None` if the worker is out of reach, or cannot serve the call just now.
    pub async fn from(api: &Api, address: &str, call: &Call) -> Option<Self> {
        let made = timeout(CONNECT_LIMIT, api.workers.call(address, call))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let channel =
            made.inspect_err(|error| tracing::debug!(address, "a call was not made: {error:#}")).ok()?;
        Some(Self { channel, first: None })
    }

    /// As [`Self::from`], once the guest has begun to answer.
    pub async fn begun(api: &Api, address: &str, call: &Call) -> Result<Option<Self>> {
        let Some(mut answers) = Self::from(api, address, call).await else { return Ok(None) };
        let first = timeout(ANSWER_LIMIT, answers.receive())
            .await
            .map_err(|_| anyhow!("the worker at {address} did not answer"))?;
        Ok(first.ok().map(|first| Self { first: Some(first), ..answers }))
    }

    /// Waits for as long as it takes.
    pub async fn receive(&mut self) -> anyhow::Result<Reply> {
        self.channel.receive().await
    }

    pub async fn next(&mut self) -> Result<Reply, Failure> {
        let reply = match self.first.take() {
            Some(first) => Some(first),
            None => timeout(ANSWER_LIMIT, self.receive()).await.ok().and_then(Result::ok),
        };
        match reply {
            Some(Reply::Refused(refused)) => Err(refused.into()),
            Some(Reply::Failed(cause)) => {
                Err(Failure::new(Code::Interrupted, format!("The read failed: {cause}.")))
            }
            Some(reply) => Ok(reply),
            None => Err(Failure::new(Code::Interrupted, "The sandbox ended during the read. Try again.")),
        }
    }

    /// The `Output` that comes next, up to `limit` bytes, and the reply that ends it.
    pub async fn collect(&mut self, limit: usize) -> Result<(Vec<u8>, Reply), Failure> {
        let mut bytes = Vec::new();
        loop {
            match self.next().await? {
                Reply::Output(piece) if bytes.len() + piece.len() <= limit => bytes.extend(piece),
                Reply::Output(_) => return Err(broken()),
                last => return Ok((bytes, last)),
            }
        }
    }

    /// A failure on the way breaks the response off, so that no client takes it for whole.
    pub async fn into_body(mut self) -> Result<Body, Failure> {
        self.first = Some(self.next().await?);
        Ok(Body::from_stream(futures::stream::try_unfold(self, async |mut answers| {
            match answers.next().await? {
                Reply::Output(piece) => Ok(Some::<(Bytes, _)>((piece, answers))),
                Reply::Done => Ok(None),
                _ => Err(broken()),
            }
        })))
    }
}

pub fn broken() -> Failure {
    Failure::new(Code::Interrupted, "The guest broke the protocol.")
}

/// Returns once the guest has begun to answer.
pub async fn visit(caller: &Caller, owner: &str, operation: Operation) -> Result<Answers> {
    let call = Call { sandbox: caller.sandbox(owner).await?.id, operation };
    let deadline = Instant::now() + caller.api.settings.wait();
    let (mut start, mut backoff) = (None, Backoff::default());
    while Instant::now() < deadline && !caller.api.shutdown.is_cancelled() {
        let address = sandboxes::touch_and_locate(&mut *caller.db().await?, &call.sandbox).await?;
        if let Some(address) = &address
            && let Some(answers) = Answers::begun(&caller.api, address, &call).await?
        {
            return Ok(answers);
        }
        if start.is_none() && address.is_none() {
            start = ask_to_start(caller, owner).await?;
        }
        // The sandbox may run long before the job's turn comes, so the wait for that is short.
        match &start {
            Some(job) => match waiting::until_ended(caller, job, backoff.next()).await? {
                JobReport { error: Some(failure), .. } if failure.code != Code::Cancelled => {
                    return Err(failure.into());
                }
                job => start = job.finished_at.is_none().then_some(job.id),
            },
            None => sleep(backoff.next()).await,
        }
    }
    Err(Failure::new(Code::RequestTimeout, "The sandbox did not become ready in time. Try again.").into())
}

/// The job that will leave the sandbox running, unless it runs by now.
async fn ask_to_start(caller: &Caller, owner: &str) -> Result<Option<JobId>> {
    let mut db = caller.api.pool.begin().await?;
    let sandbox = sandboxes::find_and_lock(&mut db, caller.scope(), owner).await?;
    let queue = jobs::queue(&mut db, &sandbox.id).await?;
    let underway = queue.into_iter().find(|job| matches!(job.kind, JobKind::Start | JobKind::Initialize));
    if underway.is_some() || sandbox.state == State::Running {
        return Ok(underway.map(|job| job.id));
    }
    let id = JobId::random();
    admission::require_retry_due(&sandbox)?;
    admission::submit(&mut db, &sandbox, &id, &Work::Start { reason: Reason::Request }, true).await?;
    db.commit().await?;
    Ok(Some(id))
}
