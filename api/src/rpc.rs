//! Calls a sandbox's worker directly, without a job. Starts the sandbox first if necessary.

use std::num::NonZeroU16;
use std::time::Duration;

use anyhow::anyhow;
use axum::body::{Body, Bytes};
use berm_core::accounts::credit;
use berm_core::engine::jobs;
use berm_core::engine::sandboxes::{self, Profile, RequestedState, Sandbox, State};
use berm_core::engine::scope::Scope;
use berm_core::environments::e2b::E2bSandbox;
use berm_core::workflows::account_checks::{self, Demand};
use berm_core::workflows::work::Work;
use berm_net::rpc::Connection;
use berm_protocol::agent::Reply;
use berm_protocol::agent::processes::Control;
use berm_protocol::rpc::{Call, Operation};
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::id::{JobId, SandboxId};
use berm_types::jobs::JobKind;
use sqlx::PgConnection;
use tokio::time::{Instant, sleep, timeout};

use crate::backoff::Backoff;
use crate::fairness;
use crate::http::auth::Caller;
use crate::http::reply::Result;
use crate::jobs::{admission, waiting};
use crate::state::Api;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest wait for one reply. It exceeds the worker's own timeout for its guest.
const REPLY_TIMEOUT: Duration = Duration::from_secs(330);

/// A guest's replies to one call. They are untrusted input.
pub struct ReplyStream {
    pub connection: Connection,
    /// A reply that was read ahead, which [`Self::next`] returns first.
    peeked: Option<Reply>,
}

impl ReplyStream {
    /// Sends the call. Returns `None` if the worker is unreachable, or cannot serve the call right now.
    pub async fn open(api: &Api, address: &str, call: &Call) -> Option<Self> {
        fairness::release_slot();
        let connected = timeout(CONNECT_TIMEOUT, api.workers.call(address, call))
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()));
        match connected {
            Ok(connection) => Some(Self { connection, peeked: None }),
            Err(error) => {
                tracing::debug!(address, "a call was not made: {error:#}");
                None
            }
        }
    }

    /// Like [`Self::open`], but also waits for the first reply.
    pub async fn open_and_wait(api: &Api, address: &str, call: &Call) -> Result<Option<Self>> {
        let Some(mut replies) = Self::open(api, address, call).await else { return Ok(None) };
        let first = timeout(REPLY_TIMEOUT, replies.receive())
            .await
            .map_err(|_| anyhow!("the worker at {address} did not answer"))?;
        Ok(first.ok().map(|first| Self { peeked: Some(first), ..replies }))
    }

    /// Reads a reply from the connection, with no timeout.
    pub async fn receive(&mut self) -> anyhow::Result<Reply> {
        self.connection.receive().await
    }

    /// Returns the next reply. A refusal, a guest failure, a timeout or a closed connection becomes an error.
    pub async fn next(&mut self) -> Result<Reply, Failure> {
        self.next_or(Code::Interrupted, "The read failed").await
    }

    /// Like [`Self::next`]. A failure in the guest gets `code`, and a message that begins with `summary`.
    pub async fn next_or(&mut self, code: Code, summary: &str) -> Result<Reply, Failure> {
        let reply = match self.peeked.take() {
            Some(first) => Some(first),
            None => timeout(REPLY_TIMEOUT, self.receive()).await.ok().and_then(Result::ok),
        };
        match reply {
            Some(Reply::Refused(refused)) => Err(refused.into()),
            Some(Reply::Failed(cause)) => Err(Failure::new(code, format!("{summary}: {cause}."))),
            Some(reply) => Ok(reply),
            None => Err(Failure::new(Code::Interrupted, "The sandbox ended during the read. Try again.")),
        }
    }

    /// Like [`Self::next`], but skips the worker's heartbeats.
    pub async fn next_from_guest(&mut self) -> Result<Reply, Failure> {
        loop {
            match self.next().await? {
                Reply::Output(heartbeat) if heartbeat.is_empty() => {}
                reply => return Ok(reply),
            }
        }
    }

    /// Completes a call of [`Operation::ControlProcess`]. The control is delivered at most once.
    pub async fn deliver(mut self, control: &Control) -> Result<(), Failure> {
        if self.next().await? != Reply::Ready {
            return Err(protocol_violation());
        }
        let unknown =
            || Failure::new(Code::Interrupted, "The sandbox stopped answering. The outcome is unknown.");
        self.connection.send_control(control).await.map_err(|_| unknown())?;
        match self.next_or(Code::InputRefused, "The process cannot take this").await {
            Err(failure) if failure.code == Code::Interrupted => Err(unknown()),
            answered => answered.map(drop),
        }
    }

    /// Concatenates `Output` replies, and returns the bytes with the reply that follows them. Fails if there
    /// are more than `limit` bytes.
    pub async fn collect(&mut self, limit: usize) -> Result<(Vec<u8>, Reply), Failure> {
        let mut bytes = Vec::new();
        loop {
            match self.next().await? {
                Reply::Output(chunk) if bytes.len() + chunk.len() <= limit => bytes.extend(chunk),
                Reply::Output(_) => return Err(protocol_violation()),
                last => return Ok((bytes, last)),
            }
        }
    }

    /// Streams the output. A failure midway aborts the response, so that a client cannot mistake it for
    /// complete.
    pub async fn into_body(mut self) -> Result<Body, Failure> {
        self.peeked = Some(self.next().await?);
        Ok(self.into_body_at_once())
    }

    /// Like [`Self::into_body`], for output that may be long in coming.
    pub fn into_body_at_once(self) -> Body {
        Body::from_stream(futures::stream::try_unfold(self, async |mut replies| {
            match replies.next().await? {
                Reply::Output(chunk) => Ok(Some::<(Bytes, _)>((chunk, replies))),
                Reply::Done => Ok(None),
                _ => Err(protocol_violation()),
            }
        }))
    }
}

pub fn protocol_violation() -> Failure {
    Failure::new(Code::Interrupted, "The guest broke the protocol.")
}

/// The sandbox that a call goes to. Whoever makes this value must have checked the client's access.
pub struct Callee {
    pub scope: Scope,
    /// The id of the App, deployment or Environment.
    pub owner: String,
    sandbox: SandboxId,
    /// Whether the call fails, instead of waking a sandbox that its client has paused.
    leaves_paused: bool,
}

impl Callee {
    pub fn of(sandbox: &Sandbox) -> Self {
        let scope = Scope::of(&sandbox.account_id);
        Self { scope, owner: sandbox.owner_id.clone(), sandbox: sandbox.id.clone(), leaves_paused: false }
    }

    pub fn of_e2b(sandbox: &E2bSandbox) -> Self {
        Self {
            scope: Scope::of(&sandbox.account_id),
            owner: sandbox.environment_id.to_string(),
            sandbox: sandbox.sandbox_id.clone(),
            leaves_paused: true,
        }
    }

    /// Locks the sandbox's row, in order to give the sandbox work.
    pub async fn lock(&self, db: &mut PgConnection) -> Result<Sandbox> {
        let sandbox = sandboxes::find_and_lock(db, &self.scope, &self.owner).await?;
        if self.leaves_paused && sandbox.requested_state == Some(RequestedState::Paused) {
            return Err(not_running().into());
        }
        Ok(sandbox)
    }
}

/// E2B's SDKs search the message for `was not found`. It does not say whether the sandbox exists.
pub fn not_running() -> Failure {
    Failure::new(Code::SandboxNotRunning, "The sandbox was not found. It may have been killed or paused.")
}

/// Like [`call`], for an App or Environment in the caller's scope.
pub async fn call_sandbox(caller: &Caller, owner: &str, operation: Operation) -> Result<ReplyStream> {
    call_in_scope(&caller.api, caller.scope(), owner, operation).await
}

/// Like [`call_sandbox`], for a request that has no [`Caller`].
pub async fn call_in_scope(
    api: &Api,
    scope: &Scope,
    owner: &str,
    operation: Operation,
) -> Result<ReplyStream> {
    let sandbox = sandboxes::find(&mut *api.pool.acquire().await?, scope, owner).await?;
    call(api, &Callee::of(&sandbox), operation).await
}

/// Sends `operation` to a sandbox, and returns once the first reply has arrived.
pub async fn call(api: &Api, callee: &Callee, operation: Operation) -> Result<ReplyStream> {
    let call = Call { sandbox: callee.sandbox.clone(), operation };
    let deadline = Instant::now() + api.settings.wait();
    let mut start_job = None;
    let mut backoff = Backoff::default();
    while Instant::now() < deadline && !api.shutdown.is_cancelled() {
        let address = sandboxes::touch_and_locate(&mut *api.pool.acquire().await?, &call.sandbox).await?;
        if let Some(address) = &address
            && let Some(replies) = ReplyStream::open_and_wait(api, address, &call).await?
        {
            return Ok(replies);
        }
        if start_job.is_none() && address.is_none() {
            start_job = find_or_submit_start(api, callee, &call.operation).await?;
        }
        let Some(job_id) = &start_job else {
            sleep(backoff.next()).await;
            continue;
        };
        // Wait only briefly: the sandbox may be running long before this job reaches the front of the queue.
        let job = waiting::until_ended_in_scope(api, &callee.scope, job_id, backoff.next()).await?;
        if let Some(failure) = job.error
            && failure.code != Code::Cancelled
        {
            return Err(failure.into());
        }
        if job.finished_at.is_some() {
            start_job = None;
        }
    }
    Err(Failure::new(Code::RequestTimeout, "The sandbox did not become ready in time. Try again.").into())
}

/// Opens a TCP connection to a port of an Environment.
pub async fn connect_to_port(api: &Api, callee: &Callee, port: NonZeroU16) -> Result<Connection> {
    let mut replies = call(api, callee, Operation::ConnectToPort(port.get())).await?;
    match replies.next().await? {
        Reply::Ready => Ok(replies.connection),
        _ => {
            Err(Failure::new(Code::PortClosed, format!("Nothing listens on port {port} of the Environment."))
                .into())
        }
    }
}

/// Finds or submits a job that starts the sandbox. Returns `None` if the sandbox is already running.
async fn find_or_submit_start(api: &Api, callee: &Callee, operation: &Operation) -> Result<Option<JobId>> {
    let mut db = api.pool.begin().await?;
    let sandbox = callee.lock(&mut db).await?;
    let queue = jobs::queue(&mut db, &sandbox.id).await?;
    let pending_start =
        queue.into_iter().find(|job| matches!(job.kind, JobKind::Start | JobKind::Initialize));
    if pending_start.is_some() || sandbox.state == State::Running {
        return Ok(pending_start.map(|job| job.id));
    }
    let id = JobId::random();
    admission::require_retry_due(&sandbox)?;
    // Any other operation reads or ends something, which an account may always do.
    if matches!(operation, Operation::ConnectToPort(_)) {
        account_checks::require(&mut db, &sandbox, Demand::Run).await?;
    }
    if sandbox.spec.profile == Profile::Environment {
        let has_credit = credit::can_pay_for(&mut db, &sandbox.account_id, Profile::Environment).await?;
        credit::set_woken_without_credit(&mut db, &sandbox, !has_credit).await?;
    }
    admission::submit_regardless_of_account(
        &mut db,
        &sandbox,
        &id,
        &Work::Start { reason: Reason::Request },
        admission::Client::Waits,
    )
    .await?;
    db.commit().await?;
    Ok(Some(id))
}
