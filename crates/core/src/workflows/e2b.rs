//! The jobs behind an E2B sandbox's start command, pause, resume and deadline.

use anyhow::Result;
use berm_types::environments::Variables;
use berm_types::events::Reason;
use berm_types::id::{JobId, ProcessId, SandboxId};
use berm_types::images::ImageConfig;
use berm_types::sandboxes::Isolation;
use sqlx::PgConnection;

use super::account_checks::{self, Demand};
use super::submit;
use super::work::Work;
use crate::db::root_key::RootKey;
use crate::engine::sandboxes::{self, RequestedState, Sandbox};
use crate::environments::e2b::OnTimeout;
use crate::environments::e2b::deadlines::{self, Timeout};
use crate::environments::processes::{self, NewProcess, Spec, StartCommand};

/// Whether a pause or a resume keeps the sandbox's processes.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Keep,
    Discard,
}

/// Queues the service that runs the image's `ENTRYPOINT` and `CMD`, if it has any. Returns the job, which ends once
/// the service is ready.
pub async fn queue_start_command(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &SandboxId,
    config: &ImageConfig,
) -> Result<Option<JobId>> {
    let argv: Vec<_> = config.entrypoint.iter().chain(&config.cmd).map(String::as_str).collect();
    if argv.is_empty() {
        return Ok(None);
    }
    let spec = Spec {
        command: format!("exec {}", shlex::try_join(argv)?),
        env: Variables::new(),
        cwd: Some(config.workdir.clone().unwrap_or("/".into())),
        user: None,
        stdin: false,
        pty: false,
        timeout_seconds: None,
        start_command: Some(StartCommand { ready_command: config.ready_command.clone() }),
    };
    let id = ProcessId::random();
    let service = NewProcess {
        id: &id,
        name: Some("start"),
        spec,
        program: None,
        secret_env: None,
        keep_awake: false,
        restart: true,
    };
    let sandbox = sandboxes::reread(db, sandbox).await?;
    processes::create(db, key, &sandbox, service).await?;
    let job = JobId::random();
    submit::submit(db, &sandbox, &job, &Work::Spawn { id }).await?;
    Ok(Some(job))
}

/// The sandbox counts as paused at once. It is saved when `job` has succeeded.
pub async fn pause(db: &mut PgConnection, sandbox: &Sandbox, job: &JobId, memory: Memory) -> Result<()> {
    deadlines::mark_paused(db, sandbox).await?;
    let work = match memory {
        Memory::Keep => {
            Work::Pause { reason: Reason::Request, to_disk: sandbox.spec.isolation == Isolation::Microvm }
        }
        Memory::Discard => Work::Stop { reason: Reason::Request },
    };
    submit::submit(db, sandbox, job, &work).await?;
    Ok(())
}

/// Resumes a paused sandbox, and returns the job that starts it. A running sandbox only has its deadline
/// extended.
pub async fn resume(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    timeout: Timeout,
    memory: Memory,
) -> Result<Option<JobId>> {
    account_checks::require(db, sandbox, Demand::Run).await?;
    if sandbox.requested_state != Some(RequestedState::Paused) {
        deadlines::extend(db, sandbox, timeout.seconds).await?;
        return Ok(None);
    }
    deadlines::mark_resumed(db, sandbox, timeout).await?;
    if memory == Memory::Discard {
        submit::submit_internal(db, sandbox, &Work::Stop { reason: Reason::Request }).await?;
    }
    let job = JobId::random();
    submit::submit(db, sandbox, &job, &Work::Start { reason: Reason::Request }).await?;
    Ok(Some(job))
}

/// Ends the timeout or the retention of an overdue sandbox.
pub async fn act_on_deadline(db: &mut PgConnection, sandbox: &Sandbox, action: OnTimeout) -> Result<()> {
    match action {
        OnTimeout::Kill => submit::submit_internal(db, sandbox, &Work::Delete).await,
        OnTimeout::Pause => pause(db, sandbox, &JobId::random(), Memory::Keep).await,
        OnTimeout::Stop => pause(db, sandbox, &JobId::random(), Memory::Discard).await,
    }
}
