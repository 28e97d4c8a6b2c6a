//! Running user code, and an App's commands.

use std::time::Duration;

use anyhow::Result;
use berm_core::apps::commands::{self, ExecStatus, Execution, OUTPUT_LIMIT, Output};
use berm_core::apps::secrets;
use berm_core::engine::events::Reason;
use berm_core::engine::jobs::{self, Job, JobStatus, Script, Work};
use berm_core::engine::sandboxes::Sandbox;
use berm_core::failure::{Code, Failure};
use berm_core::id::CommandId;
use berm_core::workflows::recovery;
use berm_protocol::agent::{Exec, Exit, Limit, TaskLimits};
use berm_protocol::masking::Masker;
use sqlx::PgConnection;

use super::guest::Guest;
use super::{Supervisor, as_failure};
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

impl Supervisor<'_> {
    /// The output is masked with the Secrets as they are when the command has ended.
    pub(super) async fn command(
        &self,
        guest: &Guest,
        job: &Job,
        id: &CommandId,
        script: &Script,
    ) -> Result<()> {
        *self.output.command() = Some(Vec::new());
        let take = |piece: &[u8]| self.output.command().get_or_insert_default().extend(piece);
        let ended = self.execute(guest, job, exec_of(script, RAW_LIMIT), None, take).await?;
        let raw = self.output.command().clone().unwrap_or_default();
        fenced!(self.fenced_db, |db, sandbox| {
            let output = self.masked_output(db, sandbox, &raw, raw.len() == RAW_LIMIT).await?;
            commands::settle(db, job, id, &Execution { output, ..ended.clone() }).await?
        })?;
        self.output.command().take();
        Ok(())
    }

    /// Ends the command that was running when its guest died, with what it had printed.
    pub(super) async fn interrupt_command(
        &self,
        db: &mut PgConnection,
        sandbox: &Sandbox,
        raw: &[u8],
        reason: Reason,
    ) -> Result<()> {
        for job in jobs::open(db, &sandbox.id).await? {
            if let (Work::Command { id, .. }, JobStatus::Running) = (&job.work, job.status) {
                let mut output = self.masked_output(db, sandbox, raw, true).await?;
                output.truncated = raw.len() > OUTPUT_LIMIT;
                let error = Some(recovery::interruption(recovery::cause_of(reason)));
                let execution = Execution { status: ExecStatus::Interrupted, exit_code: None, output, error };
                commands::settle(db, &job, id, &execution).await?;
            }
        }
        Ok(())
    }

    /// Output that `is_cut` may end within a Secret, whose start is then left out.
    async fn masked_output(
        &self,
        db: &mut PgConnection,
        sandbox: &Sandbox,
        raw: &[u8],
        is_cut: bool,
    ) -> Result<Output> {
        let secrets = secrets::values(db, &self.host.key, &sandbox.owner_id).await?;
        let mut output = Output { bytes: Vec::new(), truncated: is_cut };
        output.push(&Masker::new(&secrets).mask(raw, is_cut));
        Ok(output)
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
            Limit::Tasks => {
                let TaskLimits { command_processes, command_threads, .. } = self.prepare().task_limits;
                let message = format!(
                    "The command was killed: it had over {command_processes} processes or {command_threads} threads. \
                     A sandbox with more memory may have more."
                );
                Failure::new(Code::ProcessLimit, message)
            }
        }
    }
}
