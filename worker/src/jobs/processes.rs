//! An Environment's processes: starts them, starts its services again, and records how each ends.

use std::convert::Infallible;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use berm_core::engine::jobs::{self, Job};
use berm_core::engine::sandboxes::{self, Profile};
use berm_core::environments::processes::{self, Inputs, Launch, StartCommand, services};
use berm_core::environments::{self, e2b};
use berm_core::workflows::finish;
use berm_core::workflows::outcome::Outcome;
use berm_protocol::agent::processes::Spawn;
use berm_protocol::agent::{Exec, Exit, TerminalSize};
use berm_types::failure::{Code, Failure};
use berm_types::id::ProcessId;

use super::context::JobContext;
use super::exec::explain_limit;
use crate::agent::lost;
use crate::errors::catch_failure;

const TERMINAL_SIZE: TerminalSize = TerminalSize { columns: 80, rows: 24 };

pub(super) async fn spawn(cx: &JobContext<'_>, job: &Job, id: &ProcessId) -> Result<()> {
    let pid = catch_failure(Code::ExecFailed, start(cx, id).await)??;
    fenced!(cx.db, |db, _sandbox| {
        if jobs::is_unfinished(db, &job.id).await? {
            processes::record_start(db, id, pid).await?;
            finish::succeed(db, job, Outcome::Process(id.clone())).await?;
        }
    })
}

/// Call before a guest takes jobs or connections. A guest from stored memory has running processes to
/// learn of. A new guest has services to start.
pub async fn load(cx: &JobContext<'_>) -> Result<()> {
    if cx.sandbox.spec.profile == Profile::Environment && !cx.guest.processes.is_loaded() {
        load_and_start_services(cx).await?;
        cx.guest.processes.mark_loaded();
    }
    Ok(())
}

pub async fn load_and_start_services(cx: &JobContext<'_>) -> Result<()> {
    for process in fenced!(cx.db, |db, sandbox| processes::active(db, sandbox).await?)? {
        if process.is_lost {
            restart_service(cx, &process.id).await?;
        } else {
            cx.guest.processes.add(&process.id, process.keep_awake);
            // The guest may have hibernated before the service had opened its port.
            if process.is_service {
                cx.guest.processes.note_service_start();
            }
        }
    }
    Ok(())
}

async fn restart_service(cx: &JobContext<'_>, id: &ProcessId) -> Result<()> {
    let _writer = cx.guest.saves.writer();
    let is_wanted = fenced!(cx.db, |db, sandbox| {
        sandboxes::mark_unsaved(db, sandbox).await?;
        services::claim(db, id).await?
    })?;
    if !is_wanted {
        return Ok(());
    }
    let started = catch_failure(Code::ExecFailed, start(cx, id).await)?;
    fenced!(cx.db, |db, _sandbox| match &started {
        Ok(pid) => processes::record_start(db, id, *pid).await?,
        Err(failure) => services::record_failed_start(db, id, failure).await?,
    })
}

/// Starts the process with the Environment's defaults as they are now. Returns the pid.
async fn start(cx: &JobContext<'_>, id: &ProcessId) -> Result<i32> {
    let (Inputs { spec, program, secret_env, keep_awake, restart }, defaults) =
        fenced!(cx.db, |db, sandbox| {
            let inputs = processes::inputs(db, &cx.host.key, id).await?;
            let mut defaults = environments::setup(db, sandbox).await?.defaults;
            let is_for_e2b = inputs.program.is_some() || inputs.spec.start_command.is_some();
            if is_for_e2b && e2b::is_e2b_sandbox(sandbox) {
                defaults.env.extend(e2b::variables(db, &cx.host.key, sandbox).await?);
            }
            (inputs, defaults)
        })?;
    let settings = defaults.overridden_by(spec.env, spec.user);
    let exec = Exec {
        script: spec.command,
        env: settings.env.into_iter().chain(secret_env.clone()).collect(),
        has_secrets: !secret_env.is_empty(),
        cwd: spec.cwd.unwrap_or_default(),
        user: settings.user,
        takes_input: spec.stdin,
        timeout: Duration::from_secs(spec.timeout_seconds.unwrap_or(0).into()),
        ..Exec::default()
    };
    let ready_command = spec.start_command.and_then(|start| start.ready_command);
    let readiness_check = ready_command.map(|script| readiness_check(&script, &exec));
    let terminal = spec.pty.then_some(TERMINAL_SIZE);
    let secrets = secret_env.into_iter().collect();
    let mut spawn = Spawn { id: id.to_string(), exec, terminal, secrets, program: None };
    if let Some(Launch { program, terminal, timeout }) = program {
        spawn.program = Some(program);
        spawn.terminal = terminal;
        spawn.exec.timeout = timeout.unwrap_or_default();
    }
    cx.guest.was_sent_secrets.fetch_or(spawn.exec.has_secrets, SeqCst);
    let pid = cx.guest.agent.spawn(spawn).await?;
    cx.guest.processes.add(id, keep_awake);
    if restart {
        cx.guest.processes.note_service_start();
    }
    if let Some(check) = readiness_check {
        let exit = cx.guest.agent.exec(check, None, cx.host.shutdown.cancelled(), |_, _| {}).await?;
        let message = format!(
            "The template's ready command did not succeed within {} s.",
            StartCommand::READY_LIMIT.as_secs()
        );
        ensure!(exit == Exit::Code(0, None), Failure::new(Code::StartFailed, message));
    }
    Ok(pid)
}

/// Repeats `script` until it succeeds, with the user, the folder and the variables of its service.
fn readiness_check(script: &str, service: &Exec) -> Exec {
    Exec {
        script: format!("until (\n{script}\n); do sleep 0.05; done"),
        env: service.env.clone(),
        cwd: service.cwd.clone(),
        user: service.user.clone(),
        timeout: StartCommand::READY_LIMIT,
        ..Exec::default()
    }
}

/// Records each process's exit, for as long as the guest runs.
pub async fn record_exits(cx: &JobContext<'_>) -> Result<Infallible> {
    let mut known = cx.guest.processes.subscribe();
    loop {
        let running = known.borrow_and_update().running_ids();
        let (id, exit) = tokio::select! {
            biased;
            _ = known.changed() => continue,
            ended = cx.guest.agent.await_exit(&running), if !running.is_empty() => ended?,
        };
        let (exit_code, error) = match exit {
            Some(Exit::Code(code, limit)) => {
                (Some(code.into()), limit.map(|limit| explain_limit(limit, cx.sandbox.spec.resources)))
            }
            Some(Exit::TimedOut) => {
                (None, Some(Failure::new(Code::TimedOut, "The process was killed at its timeout.")))
            }
            Some(Exit::Killed) => return Err(lost(anyhow!("the guest broke the protocol"))),
            None => (None, Some(Failure::new(Code::Interrupted, "The process's exit code is unknown."))),
        };
        fenced!(cx.db, |db, sandbox| {
            processes::record_exit(db, sandbox, &id, exit_code, error.as_ref()).await?
        })?;
        cx.guest.processes.remove(&id);
    }
}
