//! Commands and Runs.

use std::time::Duration;

use anyhow::Result;
use berm_core::checkpoints::{CheckpointKind, Label};
use berm_core::commands::{self, ExecStatus, Execution};
use berm_core::failure::{Code, Failure};
use berm_core::id::{CommandId, RunId};
use berm_core::jobs::{Job, Script};
use berm_core::{runs, sandboxes};
use berm_guest::protocol::{COMMAND_TASK_LIMIT, Exec, Exit, Limit};

use super::guest::{Busy, Guest};
use super::{Tenancy, is_fatal, profile};
use crate::agent::OUTPUT_WANTED;

impl Tenancy<'_> {
    pub(super) async fn command(
        &self,
        guest: &Guest,
        job: &Job,
        id: &CommandId,
        script: &Script,
    ) -> Result<()> {
        let execution = self.execute(guest, job, script).await?;
        fenced!(self.ledger, |db, _sandbox| commands::settle(db, job, id, &execution).await?)
    }

    /// The checkpoint is taken however the command and the diff went.
    pub(super) async fn run_and_save(
        &self,
        guest: &Guest,
        job: &Job,
        id: &RunId,
        script: &Script,
        busy: Option<Busy<'_>>,
    ) -> Result<()> {
        let dir = profile::workdir(self.sandbox.spec.profile);
        let base = as_failure(Code::DiffFailed, guest.agent.rebase(dir).await)?;
        let mut execution = self.execute(guest, job, script).await?;
        let diff = match base {
            Ok(()) => as_failure(Code::DiffFailed, guest.agent.diff(dir).await)?,
            Err(failure) => Err(failure),
        };
        execution.error = execution.error.or(diff.as_ref().err().cloned());
        drop(busy);

        let saved = as_failure(Code::CheckpointFailed, self.save(guest).await)?;
        if let Err(failure) = &saved {
            (execution.status, execution.exit_code) = (ExecStatus::Failed, None);
            execution.error = Some(failure.clone());
        }
        let label = Label { run_id: Some(id.clone()), ..Label::new(CheckpointKind::Run) };
        fenced!(self.ledger, |db, sandbox| {
            let checkpoint = match &saved {
                Ok(saved) => Some(saved.record(db, sandbox, &label).await?),
                Err(_) => sandboxes::raise_revision(db, sandbox).await.map(|()| None)?,
            };
            runs::settle(db, job, id, &execution, diff.as_ref().ok(), checkpoint.as_ref()).await?
        })?;
        saved.map(|saved| saved.committed()).ok();
        Ok(())
    }

    async fn execute(&self, guest: &Guest, job: &Job, script: &Script) -> Result<Execution> {
        let exec = Exec {
            script: script.command.clone(),
            env: script.env.clone().into_iter().collect(),
            cwd: script.cwd.clone().unwrap_or_default(),
            stdin: Vec::new(),
            timeout: Duration::from_secs(script.timeout_seconds.into()),
            output_limit: OUTPUT_WANTED,
            use_reserve: false,
        };
        let mut cancelled = self.cancelled.subscribe();
        let is_this_job = |id: &Option<_>| id.as_ref() == Some(&job.id);
        let kill = async {
            let drained = async {
                self.host.shutdown.cancelled().await;
                tokio::time::sleep(self.host.settings.drain()).await;
            };
            tokio::select! {
                _ = cancelled.wait_for(is_this_job) => {}
                () = drained => {}
            }
        };
        let (exit, output) = match as_failure(Code::ExecFailed, guest.agent.exec(exec, kill).await)? {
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
            Exit::Killed if is_this_job(&self.cancelled.borrow()) => {
                (ExecStatus::Cancelled, None, Some(Failure::new(Code::Cancelled, "The job was cancelled.")))
            }
            Exit::Killed => {
                let failure =
                    Failure::new(Code::Interrupted, "The worker shut down. What was written is saved.");
                (ExecStatus::Interrupted, None, Some(failure))
            }
        };
        Ok(Execution { status, exit_code, output, error })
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

/// Parts the errors that end the guest from those that a client is told of.
pub fn as_failure<T>(code: Code, result: Result<T>) -> Result<Result<T, Failure>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(error) if is_fatal(&error) => Err(error),
        Err(error) => Ok(Err(error.downcast().unwrap_or_else(|error| Failure::new(code, error)))),
    }
}
