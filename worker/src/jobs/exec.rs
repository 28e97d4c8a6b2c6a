//! Runs user code in the guest: a command, a Run, an install or a build.

use std::time::Duration;

use anyhow::Result;
use berm_core::engine::executions::Execution;
use berm_core::engine::jobs::Job;
use berm_core::workflows::work::Script;
use berm_protocol::agent::{Exec, Exit, Limit, TaskLimits};
use berm_types::failure::{Code, Failure};
use berm_types::processes::OutputStream;
use berm_types::runs::ExecStatus;
use berm_types::sandboxes::Resources;

use super::context::JobContext;
use crate::agent::Content;
use crate::errors::catch_failure;

pub fn from_script(script: &Script, output_limit: usize) -> Exec {
    Exec {
        script: script.command.clone(),
        env: script.env.clone().into_iter().collect(),
        cwd: script.cwd.clone().unwrap_or_default(),
        user: script.user.clone(),
        timeout: Duration::from_secs(script.timeout_seconds.into()),
        output_limit,
        ..Exec::default()
    }
}

/// Returns once the process has ended or was killed. The output goes to `on_output`, and is not in the
/// result.
pub async fn execute(
    cx: &JobContext<'_>,
    job: &Job,
    exec: Exec,
    input: Option<Content>,
    on_output: impl FnMut(OutputStream, &[u8]),
) -> Result<Execution> {
    let killed = cx.state.kill_switch.triggered(cx.host, job);
    describe_end(cx, job, cx.guest.agent.exec(exec, input, killed, on_output).await)
}

/// Returns only the errors that end the guest.
pub fn describe_end(cx: &JobContext<'_>, job: &Job, ended: Result<Exit>) -> Result<Execution> {
    let (status, exit_code, error) = match catch_failure(Code::ExecFailed, ended)? {
        Ok(Exit::Code(code, limit)) => {
            let error = limit.map(|limit| explain_limit(limit, cx.sandbox.spec.resources));
            (ExecStatus::Completed, Some(code.into()), error)
        }
        Ok(Exit::TimedOut) => (ExecStatus::TimedOut, None, None),
        Ok(Exit::Killed) => {
            let cause = cx.state.kill_switch.cause(job);
            let status =
                if cause.code == Code::Cancelled { ExecStatus::Cancelled } else { ExecStatus::Interrupted };
            (status, None, Some(cause))
        }
        Err(failure) => (ExecStatus::Failed, None, Some(failure)),
    };
    Ok(Execution { status, exit_code, error, ..Execution::default() })
}

pub fn explain_limit(limit: Limit, resources: Resources) -> Failure {
    let mib = resources.memory_mib;
    match limit {
        Limit::Memory => {
            let message = format!("A process was killed: the sandbox ran out of its {mib} MiB of memory.");
            Failure::new(Code::OutOfMemory, message)
        }
        Limit::Docker => Failure::new(
            Code::NeedsMicrovm,
            "Docker cannot run here: it needs a MicroVM, and this sandbox is a container.",
        ),
        Limit::Tasks => {
            let TaskLimits { command_processes, command_threads, .. } = TaskLimits::for_memory(mib as usize);
            let message = format!(
                "The command was killed: it had over {command_processes} processes or {command_threads} threads. \
                 A sandbox with more memory may have more."
            );
            Failure::new(Code::ProcessLimit, message)
        }
    }
}
