//! Running user code, and an App's commands.

use std::time::Duration;

use anyhow::Result;
use berm_core::commands::{self, ExecStatus, Execution, OUTPUT_LIMIT, Output};
use berm_core::failure::{Code, Failure};
use berm_core::id::CommandId;
use berm_core::jobs::{Job, Script};
use berm_core::secrets;
use berm_guest::masking::Masker;
use berm_guest::protocol::{COMMAND_TASK_LIMIT, Exec, Exit, Limit};

use super::guest::Guest;
use super::{Tenancy, as_failure};
use crate::agent::Content;

/// Masking comes before the cut, and may shorten the output, so more is taken than is kept.
const RAW_LIMIT: usize = 4 * OUTPUT_LIMIT;

pub fn exec_of(script: &Script, output_limit: usize) -> Exec {
    Exec {
        script: script.command.clone(),
        env: script.env.clone().into_iter().collect(),
        cwd: script.cwd.clone().unwrap_or_default(),
        timeout: Duration::from_secs(script.timeout_seconds.into()),
        output_limit,
        ..Exec::default()
    }
}

impl Tenancy<'_> {
    /// The output is masked with the Secrets as they are when the command has ended.
    pub(super) async fn command(
        &self,
        guest: &Guest,
        job: &Job,
        id: &CommandId,
        script: &Script,
    ) -> Result<()> {
        let mut raw = Vec::new();
        let ended =
            self.execute(guest, job, exec_of(script, RAW_LIMIT), None, |piece| raw.extend(piece)).await?;
        fenced!(self.ledger, |db, sandbox| {
            let mut output = Output { bytes: Vec::new(), truncated: raw.len() == RAW_LIMIT };
            output.push(
                &Masker::new(&secrets::values(db, &self.host.key, &sandbox.owner_id).await?)
                    .mask(&raw, output.truncated),
            );
            commands::settle(db, job, id, &Execution { output, ..ended.clone() }).await?
        })
    }

    /// The output goes to `take`, and is not in the result.
    pub(super) async fn execute(
        &self,
        guest: &Guest,
        job: &Job,
        exec: Exec,
        input: Option<Content>,
        take: impl FnMut(&[u8]),
    ) -> Result<Execution> {
        let kill = self.killed(job);
        let exit = match as_failure(Code::ExecFailed, guest.agent.exec(exec, input, kill, take).await)? {
            Ok(ended) => ended,
            Err(failure) => {
                return Ok(Execution {
                    status: ExecStatus::Failed,
                    error: Some(failure),
                    ..Execution::default()
                });
            }
        };
        let (status, exit_code, error) = match exit {
            Exit::Code(code, limit) => {
                (ExecStatus::Completed, Some(code.into()), limit.map(|it| self.past(it)))
            }
            Exit::TimedOut => (ExecStatus::TimedOut, None, None),
            Exit::Killed => match self.killing(job) {
                failure @ Failure { code: Code::Cancelled, .. } => {
                    (ExecStatus::Cancelled, None, Some(failure))
                }
                failure => (ExecStatus::Interrupted, None, Some(failure)),
            },
        };
        Ok(Execution { status, exit_code, error, ..Execution::default() })
    }

    /// Resolves once the job is cancelled, or its worker will wait for it no longer.
    pub(super) async fn killed(&self, job: &Job) {
        let mut cancelled = self.cancelled.subscribe();
        let drained = async {
            self.host.shutdown.cancelled().await;
            tokio::time::sleep(self.host.settings.drain()).await;
        };
        tokio::select! {
            _ = cancelled.wait_for(|(id, _)| id.as_ref() == Some(&job.id)) => {}
            () = drained => {}
        }
    }

    /// Which of the two it was.
    pub(super) fn killing(&self, job: &Job) -> Failure {
        match &*self.cancelled.borrow() {
            (Some(id), false) if *id == job.id => Failure::new(Code::Cancelled, "The job was cancelled."),
            _ => Failure::new(
                Code::Interrupted,
                "The worker was drained or shut down. What was written is saved.",
            ),
        }
    }

    fn past(&self, limit: Limit) -> Failure {
        match limit {
            Limit::Memory => {
                let mib = self.sandbox.spec.resources.memory_mib;
                Failure::new(
                    Code::OutOfMemory,
                    format!("A process was killed: the sandbox ran out of its {mib} MiB of memory."),
                )
            }
            Limit::Tasks => Failure::new(
                Code::ProcessLimit,
                format!("The command was killed: it had over {COMMAND_TASK_LIMIT} processes and threads."),
            ),
        }
    }
}
